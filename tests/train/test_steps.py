"""What `train` computes, against a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._core import hardware
from jaxgd._train.data import arrays, block, resident
from tests.train.problems import assert_same_bits, batches_of, plain_sgd, regression, squared_error

DATA = regression()


def run(rule=None, data=DATA, **options):
    options = {"batch_size": 10, **options}
    return jaxgd.train(squared_error, np.zeros(3), data, rule or optax.sgd(0.05), **options)


def test_worked_example_5():
    x = np.random.default_rng(0).uniform(1, 100, 10**6)

    def loss(line, batch):
        x, y = batch
        return jnp.mean((line[0] + line[1] * x - y) ** 2) / 2

    options = {"batch_size": 1, "steps": 10**6, "sampling": "replace", "record_params": True}
    result = jaxgd.train(loss, [0.0, 0.0], (x, 5 + 4 * x), optax.sgd(5e-5), **options)
    assert_allclose(result.params, [4.99997, 4.0], atol=1e-5)
    assert result.status == jaxgd.Status.MAX_STEPS
    assert 5_000 < len(result.history.step) <= 10_001
    assert_array_equal(result.history.params[[0, -1]], [[0, 0], result.params])


@pytest.mark.parametrize("sampling", ["shuffle", "replace", "sequential", "blocks"])
def test_each_step_matches_a_plain_loop(sampling):
    result = run(steps=40, sampling=sampling, seed=3, record_params=True)
    path, losses, norms = plain_sgd(DATA, 0.05, batches_of(103, 10, 40, sampling, seed=3))
    assert_allclose(result.history.params, path, rtol=1e-12)
    assert_allclose(result.history.value, [losses[0], *losses], rtol=1e-12)
    assert_allclose(result.history.grad_norm, [norms[0], *norms], rtol=1e-12)
    assert_array_equal(result.history.step, np.arange(41))
    assert_array_equal(result.params, result.history.params[-1])
    assert (result.steps, result.evaluations, result.value) == (40, 40, None)


def test_the_short_last_batch_counts_by_its_rows():
    def loss(p, y, state):
        return jnp.mean((p - y) ** 2), state + jnp.array([y.size, y.sum()])

    y = np.array([0.0] * 8 + [5.0] * 2)
    result = jaxgd.train(loss, 0.0, y, optax.sgd(0.0), batch_size=4, epochs=3, state=np.zeros(2))
    assert result.steps == 9
    assert_array_equal(result.state, [30, 30])
    assert result.train_loss == pytest.approx(5.0, rel=1e-12)


def test_strided_records_and_train_loss_are_row_weighted_means():
    result = run(epochs=3, record_every=7)
    batches = list(batches_of(103, 10, 33))
    _, losses, norms = plain_sgd(DATA, 0.05, batches)
    sizes = np.array(list(map(len, batches)))
    assert_array_equal(result.history.step, [0, 7, 14, 21, 28, 33])
    means = [np.average(losses[i : i + 7], weights=sizes[i : i + 7]) for i in range(0, 33, 7)]
    assert_allclose(result.history.value[1:], means, rtol=1e-12)
    assert_allclose(result.history.grad_norm[1:], norms[[6, 13, 20, 27, 32]], rtol=1e-12)
    assert result.train_loss == pytest.approx(np.average(losses[22:], weights=sizes[22:]))


def test_a_thinned_history_equals_one_recorded_at_that_stride():
    thinned, strided = (
        run(steps=45_003, record_params=True, record_every=every).history for every in (None, 8)
    )
    assert_array_equal(thinned.step, strided.step)
    assert_array_equal(thinned.params, strided.params)
    assert_array_equal(thinned.grad_norm, strided.grad_norm)
    assert_allclose(thinned.value, strided.value, rtol=1e-12)


def test_neither_epochs_nor_steps_is_one_epoch_and_a_large_batch_is_all_rows():
    assert run().steps == 11
    path, _, _ = plain_sgd(DATA, 0.05, [np.arange(103)] * 2)
    assert_allclose(run(batch_size=500, epochs=2).params, path[-1], rtol=1e-12)


def test_the_kind_of_array_changes_no_bit(tmp_path):
    x, y = DATA
    np.save(tmp_path / "x.npy", x)
    expected = run(optax.adam(0.1), epochs=4)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for other in (mapped, np.asfortranarray(x), x.astype(">f8"), np.repeat(x, 2, axis=0)[::2]):
        assert_same_bits(run(optax.adam(0.1), (other, y), epochs=4).params, expected.params)


def test_a_frame_of_mixed_columns_equals_its_numbers():
    x, y = DATA
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1] > 0, "c": pd.array(x[:, 2], "Float64")})
    numbers = np.column_stack([x[:, 0], x[:, 1] > 0, x[:, 2]])
    assert_same_bits(run(data=(frame, pd.Series(y))).params, run(data=(numbers, y)).params)
    frame.loc[5, "c"] = pd.NA
    with pytest.raises(ValueError, match=r"1 missing values.*row 5"):
        run(data=(frame, y))


def test_a_mapping_is_read_as_a_dict(tmp_path):
    def fit(data):
        loss = lambda w, batch: squared_error(w, (batch["x"], batch["y"]))  # noqa: E731
        return jaxgd.train(loss, np.zeros(3), data, optax.sgd(0.05), batch_size=103).params

    np.savez(tmp_path / "rows.npz", x=DATA[0], y=DATA[1])
    expected = plain_sgd(DATA, 0.05, [np.arange(103)])[0][-1]
    with np.load(tmp_path / "rows.npz") as rows:
        assert_allclose(fit(rows), expected, rtol=1e-12)
        assert_allclose(fit(iter([rows])), expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_batches_give_the_same_bits_in_place_and_streamed(
    tmp_path, monkeypatch, dtype, on_the_cpu
):
    def loss(w, batch):
        x, y = batch
        return squared_error(w, (jnp.tanh(x) - x.mean(0), y)) + jnp.sum(x * w) / x.size

    def fit(x):
        return jaxgd.train(loss, np.zeros(70, dtype), (x, y), optax.adam(0.1), **options).params

    (x, y), options = regression(700, 70, dtype=dtype), {"batch_size": 64, "epochs": 2}
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    expected = fit(x)
    assert_same_bits(fit(mapped), expected)
    monkeypatch.setattr(resident, "MAPPED_BYTES", 0)
    assert_same_bits(fit(mapped), expected)
    path, _, _ = plain_sgd((x, y), 0.01, batches_of(700, 64, 22))
    plain = jaxgd.train(squared_error, np.zeros(70, dtype), (x, y), optax.sgd(0.01), **options)
    assert_allclose(plain.params, path[-1], atol=1e3 * np.finfo(dtype).eps)


def test_neither_the_container_nor_a_resumed_budget_changes_a_bit_of_a_small_step(tmp_path):
    def fit(data, **options):
        start, rule = np.zeros(10, np.float32), optax.adam(0.01)
        return jaxgd.train(squared_error, start, data, rule, batch_size=256, **options).params

    data = regression(120_000, 10, dtype=np.float32)
    assert_same_bits(fit(data, checkpoint=tmp_path), fit(jax.device_put(data)))
    assert_same_bits(fit(data, epochs=2, checkpoint=tmp_path), fit(data, epochs=2))


@pytest.mark.parametrize(("batch_size", "window"), [(1, 48), (3, 7), (64, 4)])
def test_rows_gathered_in_windows_give_the_same_bits_and_history(monkeypatch, batch_size, window):
    def fit():
        options = {"batch_size": batch_size, "epochs": 2, "record_every": 5, "record_params": True}
        return jaxgd.train(squared_error, np.zeros(70), data, optax.sgd(0.01), **options)

    data = regression(700, 70)
    monkeypatch.setattr(block, "MAX_BLOCK_STEPS", 4 * window - 1)
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "can_be_resident", lambda *_: False)
        streamed = fit()
    monkeypatch.setattr(block, "CACHED_BYTES", 0)
    monkeypatch.setattr(block, "_WINDOW_BYTES", window * batch_size * 71 * 8)
    result = fit()
    assert_same_bits(
        (result.params, result.history.params), (streamed.params, streamed.history.params)
    )
    path, _, norms = plain_sgd(data, 0.01, batches_of(700, batch_size, result.steps))
    assert_allclose(result.history.params, path[result.history.step], atol=1e-11)
    assert_allclose(result.history.grad_norm[1:], norms[result.history.step[1:] - 1], rtol=1e-8)
    assert_allclose(result.history.value, streamed.history.value, rtol=1e-12)


def test_the_gradient_norm_of_a_large_leaf_sees_every_entry():
    slopes = np.ones((3, 4099))
    slopes[[0, 1, 2], [0, 4095, 4098]] = [-5, -6, -7]
    options = {"batch_size": 1, "sampling": "sequential"}
    result = jaxgd.train(lambda w, x: x[0] @ w, np.zeros(4099), slopes, optax.sgd(1e-3), **options)
    assert result.history.grad_norm.tolist() == [5, 5, 6, 7]


def test_the_gradient_norm_spans_leaves_of_any_size_and_precision():
    def loss(p, x):
        return sum(jnp.sum(leaf * slope) for leaf, slope in zip(p, x[0], strict=True))

    x0 = [jnp.zeros((40, 30), jnp.bfloat16), jnp.zeros(()), jnp.zeros(2048)]
    slopes = np.float32([[-4, 1, 2], [1, -3, 2], [1, 2, -5]])
    result = jaxgd.train(loss, x0, slopes, optax.sgd(1.0), batch_size=1, sampling="sequential")
    assert result.history.grad_norm.tolist() == [4, 4, 3, 5]


def test_a_large_model_has_its_rows_gathered_on_the_host_to_the_same_bits(monkeypatch):
    def fit():
        loss = lambda w, batch: squared_error(w.mean(1), batch)  # noqa: E731
        return jaxgd.train(loss, np.zeros((70, 80)), data, optax.adam(0.1), **options).params

    data, options = regression(700, 70), {"batch_size": 64, "epochs": 2}
    moved, move = [], arrays.resident
    monkeypatch.setattr(arrays, "resident", lambda *args: moved.append(1) or move(*args))
    with jax.default_device(jax.devices("cpu")[0]):
        on_host = fit()
        assert not moved
        monkeypatch.setattr(arrays, "can_be_resident", lambda *_: True)
        assert_same_bits(fit(), on_host)
    assert moved


@pytest.mark.parametrize("block_steps", [3, 32, 43, 44])
def test_blocks_that_straddle_epochs_and_records_give_the_same_steps(monkeypatch, block_steps):
    monkeypatch.setattr(block, "MAX_BLOCK_STEPS", block_steps)
    result = run(epochs=4, record_every=4, record_params=True)
    path, _, _ = plain_sgd(DATA, 0.05, batches_of(103, 10, 44))
    assert_allclose(result.history.params, path[::4], rtol=1e-12)


@pytest.mark.parametrize("record_params", [False, True])
def test_the_accelerators_loop_and_gather_give_the_same_steps(monkeypatch, record_params):
    monkeypatch.setattr(hardware, "CPU", hardware.ACCELERATOR)
    monkeypatch.setattr(arrays, "can_be_resident", lambda *_: True)
    options = {"batch_size": 2, "record_every": 40, "record_params": record_params}
    result = run(steps=200, validation=DATA, **options)
    path, _, norms = plain_sgd(DATA, 0.05, batches_of(103, 2, 200))
    assert_allclose(result.params, path[-1], rtol=1e-12)
    assert_allclose(result.history.grad_norm[1:], norms[39::40], rtol=1e-9)
    assert result.value == pytest.approx(np.mean((DATA[0] @ path[-1] - DATA[1]) ** 2) / 2)


@pytest.mark.parametrize(
    "rule",
    [
        optax.adamw(optax.cosine_decay_schedule(0.1, 22)),
        optax.MultiSteps(optax.sgd(0.1, momentum=0.5), 3),
        optax.inject_hyperparams(optax.adam)(learning_rate=0.1),
        optax.chain(optax.clip_by_global_norm(1.0), optax.polyak_sgd()),
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=2)),
        optax.contrib.schedule_free_adamw(0.1),
    ],
    ids=["schedule", "multi-steps", "injected", "polyak", "plateau", "schedule-free"],
)
def test_rules_match_an_optax_loop(rule):
    @jax.jit
    def step(params, state, batch):
        value, grad = jax.value_and_grad(squared_error)(params, batch)
        extra = optax.with_extra_args_support(rule)
        updates, state = extra.update(grad, state, params, value=value)
        return optax.apply_updates(params, updates), state

    with jax.enable_x64(True):
        params = jnp.zeros(3)
        state = rule.init(params)
        for rows in batches_of(103, 103, 22):
            params, state = step(params, state, (DATA[0][rows], DATA[1][rows]))
        if hasattr(state, "z"):
            params = optax.contrib.schedule_free_eval_params(state, params)
    assert_allclose(run(rule, steps=22, batch_size=103).params, params, rtol=1e-7)


@pytest.mark.parametrize("rule", [optax.adam(0.1), optax.contrib.schedule_free_adamw(0.1)])
def test_a_run_continues_from_its_result(rule):
    options = {"sampling": "sequential", "batch_size": 10}
    first = run(rule, epochs=1, **options)
    second = jaxgd.train(
        squared_error, first.params, DATA, rule, rule_state=first.rule_state, **options
    )
    assert_allclose(second.params, run(rule, epochs=2, **options).params, rtol=1e-7)


@pytest.mark.parametrize("average, skipped", [(True, 0), (25, 25)])
def test_average_is_the_mean_of_the_iterates(average, skipped):
    path, _, _ = plain_sgd(DATA, 0.05, batches_of(103, 10, 44))
    assert_allclose(run(epochs=4, average=average).params, path[1 + skipped :].mean(0), rtol=1e-12)


def test_a_long_float32_average_keeps_moving():
    # The iterate is the last row seen: 1000 for the first half of the run, then 1001.
    y = np.repeat(np.float32([1000, 1001]), 200_000)
    options = {"batch_size": 1, "sampling": "sequential", "average": True}
    loss = lambda p, y: jnp.mean((p - y) ** 2) / 2  # noqa: E731
    result = jaxgd.train(loss, jnp.float32(1000), y, optax.sgd(1.0), **options)
    assert result.params == pytest.approx(1000.5, abs=1e-3)


def test_x0_decides_the_precision_and_the_kind_of_result():
    wide = run()
    narrow = jaxgd.train(squared_error, jnp.zeros(3), DATA, optax.sgd(0.05), batch_size=10)
    assert isinstance(wide.params, np.ndarray) and wide.params.dtype == np.float64
    assert isinstance(narrow.params, jax.Array) and narrow.params.dtype == np.float32
    assert_allclose(narrow.params, wide.params, rtol=1e-5)


def test_complex_parameters_descend():
    loss = lambda z, target: jnp.mean(jnp.abs(z - target) ** 2)  # noqa: E731
    result = jaxgd.train(loss, 0j, np.full(8, 1 + 2j), optax.sgd(0.25), steps=60)
    assert result.params == pytest.approx(1 + 2j)


def test_new_values_are_seen_and_compile_nothing(compilations):
    def fit(target, rows, scale):
        loss = lambda p, y, scale: jnp.mean((p - scale * y - target) ** 2)  # noqa: E731
        options = {"args": (scale,), "steps": 60 + int(scale), "seed": int(scale)}
        return jaxgd.train(loss, 0.0, rows, optax.sgd(0.25), **options).params

    target, rows = np.array([3.0]), np.zeros(8)
    assert fit(target, rows, 1.0) == pytest.approx(3)
    target[0], rows[:] = 7, 1
    with compilations() as seen:
        assert fit(target, rows, 2.0) == pytest.approx(9)
    assert not seen


def test_the_callers_arrays_survive():
    x0, state = jnp.ones(3), jnp.zeros(())
    data = jax.tree.map(jnp.float32, DATA)
    loss = lambda w, batch, state: (squared_error(w, batch), state + 1)  # noqa: E731
    first = jaxgd.train(loss, x0, data, optax.adam(0.1), state=state)
    jaxgd.train(loss, x0, data, optax.adam(0.1), state=state, rule_state=first.rule_state)
    assert not any(x.is_deleted() for x in jax.tree.leaves((x0, state, data, first.rule_state)))
    assert_array_equal(x0, 1)


def test_a_callback_sees_each_record_and_can_stop_the_run():
    seen = []
    result = run(steps=50, record_every=5, callback=lambda r: seen.append(r) or r.steps == 15)
    assert [r.steps for r in seen] == [5, 10, 15]
    assert (result.status, result.steps) == (jaxgd.Status.STOPPED, 15)
    assert_array_equal(seen[0].params, run(steps=5).params)
    assert run(callback=lambda r: r.params[0] > 0.1, record_every=1).steps < 11
    assert run(callback=lambda r: 17).steps == 11


def test_progress_shows_a_bar_only_when_asked_or_watched(capsys):
    run()
    assert capsys.readouterr().err == ""
    run(progress=True)
    assert "11/11" in capsys.readouterr().err


def test_the_trials_of_a_line_search_count_as_evaluations():
    calls = []

    def loss(w, batch):
        jax.debug.callback(lambda: calls.append(None))
        return squared_error(w, batch)

    rule = optax.chain(optax.sgd(50.0), optax.scale_by_backtracking_linesearch(20))
    result = jaxgd.train(loss, np.zeros(3), regression(), rule, epochs=3, record_every=5)
    jax.effects_barrier()
    assert result.evaluations == result.history.evaluations[-1] == len(calls) > 2 * result.steps
    assert result.history.evaluations[0] == 0 and result.history.metrics is None


@pytest.mark.parametrize("size", [0, 2])
def test_empty_and_unused_leaves_pass_through_a_tiny_loop(size):
    def loss(p, batch, unused, state):
        return squared_error(p["w"], batch[:2]), state

    spare, data = np.ones(size), (*DATA, np.ones((103, size)))
    options = {"args": (spare,), "state": spare, "batch_size": 10}
    result = jaxgd.train(loss, {"w": np.zeros(3), "u": spare}, data, optax.sgd(0.05), **options)
    assert_allclose(result.params["w"], plain_sgd(DATA, 0.05, batches_of(103, 10, 11))[0][-1])
    assert_same_bits((result.params["u"], result.state), (spare, spare))


@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
def test_a_traced_run_counts_no_trials_after_it_has_diverged():
    def fit(w):
        options = {"batch_size": 10, "steps": 9, "sampling": "sequential", "allow_nan": True}
        return jaxgd.train(squared_error, w, (x, y), rule, **options)

    x, y = regression(100, dtype=np.float32)
    y[45], rule = np.nan, optax.chain(optax.sgd(50.0), optax.scale_by_backtracking_linesearch(20))
    eager, traced = fit(jnp.zeros(3)), jax.jit(fit)(jnp.zeros(3))
    assert (traced.steps, traced.evaluations) == (5, eager.evaluations)


@pytest.mark.parametrize("wrap", [lambda fit: fit, jax.jit])
def test_the_gradient_norm_of_a_type_with_no_infinity(wrap):
    def norms(x0):
        loss = lambda w, x: jnp.sum(w.astype(jnp.float32) * x[0])  # noqa: E731
        rows = jnp.float32([1.5, 0.5])
        options = {"batch_size": 1, "sampling": "sequential"}
        return jaxgd.train(loss, x0, rows, optax.sgd(0.5), **options).history.grad_norm

    assert wrap(norms)(jnp.ones(1000, jnp.float8_e4m3fn)).tolist() == [1.5, 1.5, 0.5]
