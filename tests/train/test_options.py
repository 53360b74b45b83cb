"""Microbatches, the moving average, `drop_last`, `data=None` and the log, against plain loops."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._train import stepper
from tests.train.problems import (
    assert_same_bits,
    batches_of,
    plain_sgd,
    regression,
    squared_error,
    untimed,
)

X, Y = DATA = regression()


def run(loss=squared_error, data=DATA, rule=None, **options):
    rule = rule or optax.sgd(0.05)
    return jaxgd.train(loss, np.zeros(3), data, rule, **{"batch_size": 10} | options)


def resumed(folder, steps, **options):
    run(steps=steps // 3, checkpoint=folder, **options)
    return run(steps=steps, checkpoint=folder, **options)


@pytest.mark.parametrize("size", [1, 4, 5])
def test_microbatches_equal_the_whole_batch(size, tmp_path):
    def loss(w, batch):
        errors = batch[0] @ w - batch[1]
        aux = {"mae": abs(errors).mean(), "mean": batch[0].mean(0), "rows": jnp.squeeze(errors)}
        return squared_error(w, batch), aux | {"columns": batch[0].T}

    options = {"loss": loss, "has_aux": True, "steps": 21}
    pieces, whole = resumed(tmp_path, microbatch=size, **options), run(**options)
    pieces, whole = (dataclasses.replace(x, history=untimed(x.history)) for x in (pieces, whole))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-11), pieces, whole)


def test_each_microbatch_has_its_own_key_and_hands_on_the_state():
    def loss(w, batch, key, state):
        return squared_error(w, batch), (
            0.5 * state + len(batch[1]),
            jax.random.uniform(key, batch[1].shape),
        )

    result = run(loss, steps=1, microbatch=4, keyed=True, state=0, has_aux=True)
    assert result.state == (4 / 2 + 4) / 2 + 2 and len(set(result.aux.tolist())) == 10


def test_an_aux_that_microbatches_cannot_join_is_refused():
    with pytest.raises(ValueError, match=r"one axis of rows, got \(10, 10\)"):
        run(lambda w, batch: (w @ w, batch[0] @ batch[0].T), has_aux=True, microbatch=4)


def test_a_callback_keeps_the_key_of_a_state_whose_buffers_are_reused(monkeypatch):
    monkeypatch.setattr(stepper, "_REPLAYED_BYTES", 0)
    loss = lambda w, _, state: (w @ w, jax.random.fold_in(state, 1))  # noqa: E731
    key, seen = jax.random.key(0), []
    run(loss, state=key, steps=2, record_every=1, callback=seen.append)
    assert seen[0].state == jax.random.fold_in(key, 1)


def test_a_line_search_sees_the_whole_batch():
    rule = optax.chain(optax.sgd(50.0), optax.scale_by_backtracking_linesearch(20))
    pieces, whole = (run(rule=rule, steps=5, microbatch=size) for size in (5, None))
    assert pieces.evaluations == whole.evaluations
    assert_allclose(pieces.params, whole.params, rtol=1e-11)


@pytest.mark.parametrize("decay", [0.9, 0.99999])
def test_a_moving_average_owes_nothing_to_the_start_or_to_zero(decay, tmp_path):
    path, weights = plain_sgd(DATA, 0.05, batches_of(103, 10, 44))[0], decay ** np.arange(44)[::-1]
    result = resumed(tmp_path, 44, average=decay, validation=DATA)
    assert_allclose(result.params, np.average(path[1:], 0, weights), rtol=1e-10)
    assert result.value == pytest.approx(np.mean((X @ result.params - Y) ** 2) / 2)
    assert_allclose(run(steps=1, average=decay).params, path[1], rtol=1e-12)


class Loader:
    def __iter__(self):
        return ((X[i : i + 10], Y[i : i + 10]) for i in range(0, 103, 10))


@pytest.mark.parametrize("data", [DATA, Loader()])
def test_drop_last_leaves_out_each_epochs_short_batch(data, tmp_path):
    result = resumed(tmp_path, 25, data=data, drop_last=True, sampling="sequential")
    batches = np.split(np.arange(100), 10) * 3
    assert_allclose(result.params, plain_sgd(DATA, 0.05, batches[:25])[0][-1], rtol=1e-12)
    assert run(data=data, drop_last=True, epochs=3).steps == 30
    with pytest.raises(ValueError, match="drop_last is None, but was True"):
        run(data=data, steps=30, checkpoint=tmp_path, sampling="sequential")


def test_drop_last_drops_other_rows_each_epoch():
    loss = lambda w, rows, state: (w @ w, state.at[rows].add(1))  # noqa: E731
    seen = run(loss, np.arange(103), state=np.zeros(103), drop_last=True, epochs=20).state
    assert seen.sum() == 2000 and seen.max() == 20 and seen.min() > 14


def test_without_data_the_loss_samples_from_its_key(tmp_path):
    def loss(w, batch, key):
        assert batch is None
        return jnp.sum((w - jax.random.normal(key, (3,), jnp.float32)) ** 2) / 2

    w = np.zeros(3)
    for step in range(30):
        w -= 0.05 * (
            w - np.asarray(jax.random.normal(jax.random.fold_in(jax.random.key(0), step), (3,)))
        )
    assert_allclose(resumed(tmp_path, 30, loss=loss, data=None, keyed=True).params, w, rtol=1e-12)
    traced = jax.jit(lambda: run(loss, None, steps=30, keyed=True).params)()
    assert_allclose(traced, w, rtol=1e-4)


def logged(**options):
    lines = []
    return run(log=lambda *line: lines.append(line), **options), lines


def test_the_log_gets_each_record_and_each_validation_in_order():
    def loss(w, batch):
        return squared_error(w, batch), {"y": {"mean": batch[1].mean()}, "rows": batch[1]}

    rule = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0.0, 20))
    score = lambda w, batch: (squared_error(w, batch), {"top": w[2]})  # noqa: E731
    options = {"validation": DATA, "validation_loss": score, "validate_every": 6}
    result, lines = logged(
        loss=loss, rule=rule, has_aux=True, steps=14, record_every=4, record_params=True, **options
    )
    history = result.history
    assert [step for step, _ in lines] == [0, 0, 4, 6, 8, 12, 12, 14, 14]
    assert all(type(step) is int and {*map(type, x.values())} == {float} for step, x in lines)
    records, validations = ([x for _, x in lines if name in x] for name in ("loss", "validation"))
    times = ["seconds", "rows_per_second"]
    assert list(records[0]) == ["loss", "y/mean", "grad_l2", "learning_rate", *times]
    assert [x["loss"] for x in records] == history.value.tolist()
    assert [x["y/mean"] for x in records] == history.metrics["y"]["mean"].tolist()
    assert_allclose(
        [x["learning_rate"] for x in records], 0.1 - 0.005 * np.array([0, 3, 7, 11, 13]), rtol=1e-6
    )
    first = next(batches_of(103, 10, 1))
    assert records[0]["grad_l2"] == pytest.approx(np.linalg.norm(X[first].T @ Y[first] / 10))
    assert [x["validation"] for x in validations] == history.validation.tolist()
    assert validations[-1]["validation/top"] == pytest.approx(result.params[2])


def test_a_long_log_has_every_record_once_and_goes_on_after_a_resume(tmp_path):
    _, first = logged(steps=7, checkpoint=tmp_path)
    result, rest = logged(steps=20_003, checkpoint=tmp_path)
    steps = [step for step, _ in first + rest]
    assert steps == [*range(10_001), *range(10_002, 20_001, 2), 20_003]
    assert set(result.history.step) <= set(steps)
    assert_same_bits(result.params, run(steps=20_003, log=lambda *_: None).params)


def test_a_finished_run_that_is_repeated_logs_nothing_again(tmp_path):
    options = {"validation": DATA, "validate_every": 5, "checkpoint": tmp_path}
    lines = [logged(steps=steps, **options)[1] for steps in (7, 7, 11)]
    validated = [[step for step, x in each if "validation" in x] for each in lines]
    assert lines[1] == [] and validated == [[0, 5, 7], [], [10, 11]]


def test_hyperparameters_of_two_rules_keep_apart():
    rules = {
        name: optax.inject_hyperparams(optax.sgd)(rate) for name, rate in (("a", 1), ("b", 0.5))
    }
    lines = []
    jaxgd.train(
        lambda p, _: p["a"] + p["b"],
        {"a": 0.0, "b": 0.0},
        None,
        optax.partition(rules, {"a": "a", "b": "b"}),
        steps=1,
        log=lambda _, scalars: lines.append(scalars),
    )
    assert (lines[0]["a/learning_rate"], lines[0]["b/learning_rate"]) == (1, 0.5)


def test_an_error_in_the_logger_loses_no_work(tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        run(steps=200, checkpoint=tmp_path, log=lambda step, _: 1 / (step - 9))
    kept = caught.value.result
    assert kept.steps >= 9
    assert_array_equal(jaxgd.restore(tmp_path, np.zeros(3)).params, kept.params)
    assert_allclose(run(steps=200, checkpoint=tmp_path).params, run(steps=200).params, rtol=1e-12)
