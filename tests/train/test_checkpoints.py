import dataclasses
import errno
import fcntl
import os
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._core import storage
from tests.train.problems import assert_same_bits, regression, squared_error, untimed

X, Y = regression()


def noisy_loss(w, batch, *, key, state):
    value = squared_error(w + 0.01 * jax.random.normal(key, w.shape), batch)
    return value, (0.9 * state + 0.1 * value, {"mean": batch[1].mean()})


def run(folder, **changes):
    call = {"loss": squared_error, "x0": np.zeros(3), "data": (X, Y), "rule": optax.adam(0.1)}
    return jaxgd.train(**call | {"batch_size": 10, "steps": 20, "checkpoint": folder} | changes)


def full_run(folder, steps, **changes):
    """A run that uses every part of a checkpoint."""
    options = {
        "loss": noisy_loss,
        "keyed": True,
        "state": 0.0,
        "has_aux": True,
        "average": 4,
        "validation": regression(20, seed=1),
        "validation_loss": lambda w, batch, state: squared_error(w, batch),
        "patience": 50,
        "record_every": 4,
        "record_params": True,
    }
    return run(folder, steps=steps, **options | changes)


def files(folder):
    return sorted(path.name for path in folder.glob("step-*"))


def test_a_run_resumed_with_larger_budgets_equals_an_unbroken_one(tmp_path):
    for steps in (5, 11, 18, 18):
        full_run(tmp_path, steps)
    resumed, unbroken = full_run(tmp_path, 40), full_run(None, 40)
    for name in ("params", "state", "rule_state", "aux", "value", "steps", "status"):
        assert_same_bits(getattr(resumed, name), getattr(unbroken, name))
    assert resumed.train_loss == pytest.approx(unbroken.train_loss, rel=1e-12)
    histories = untimed(resumed.history), untimed(unbroken.history)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-12), *histories)
    assert_same_bits(full_run(tmp_path, 40), resumed)
    assert files(tmp_path) == ["step-0000000018.safetensors", "step-0000000040.safetensors"]


def stored(version, folder):
    shutil.copy(Path(__file__).parent / f"format-{version}/step-0000000018.safetensors", folder)
    return folder


def assert_resumed_from_step_18(resumed, **data):
    """These files hold no mean of the state, so its last value stands for 14 of the 36 terms."""
    unbroken, mean = full_run(None, 40, **data), full_run(None, 18, patience=None, **data).state
    last = full_run(None, 18, average=False, patience=None, **data).state
    expected = dataclasses.replace(unbroken, state=unbroken.state + (last - mean) * 14 / 36)
    assert_array_equal(np.isnan(resumed.history.seconds), resumed.history.step <= 18)
    untimed_runs = (dataclasses.replace(x, history=untimed(x.history)) for x in (resumed, expected))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9), *untimed_runs)


def test_a_stored_version_1_checkpoint_resumes_and_warns_of_what_is_unchecked(tmp_path):
    with pytest.warns(RuntimeWarning, match="able to check the loss, args, the rule"):
        resumed = full_run(stored(1, tmp_path), 40)
    assert files(tmp_path)[0] == "step-0000000018.safetensors"
    assert_resumed_from_step_18(resumed)
    with pytest.raises(ValueError, match="the rule or its learning rate"):
        full_run(tmp_path, 50, rule=optax.adam(0.1, eps=1e-7))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"data": (X, np.append(Y[:-1], 0))}, "the data has other values"),
        ({"x0": np.array([0, 0, 1e-3])}, "the start"),
        ({"seed": 1}, "seed is 1, but was 0"),
        ({"rule": optax.sgd(0.1)}, "the rule has a state of another structure"),
    ],
)
def test_a_version_1_checkpoint_is_checked_where_it_can_be(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        full_run(stored(1, tmp_path), 40, **changes)


def test_a_version_1_run_keeps_its_one_row_batch(tmp_path):
    def loss(p, y, state):
        return jnp.mean((p - y) ** 2), state + (len(y) == 1)

    shutil.copy(Path(__file__).parent / "format-1/one-row/step-0000000005.safetensors", tmp_path)
    options = {"loss": loss, "x0": 0.0, "data": np.arange(21.0), "state": 0}
    with pytest.warns(RuntimeWarning, match="format 1"):
        assert run(tmp_path, steps=6, **options).state == 2
    assert run(tmp_path, steps=9, **options).state == 3


def test_a_version_1_checkpoint_with_float8_state_resumes(tmp_path):
    def loss(p, y, state):
        return jnp.mean((p - y) ** 2), (state.astype(jnp.float32) + 1).astype(state.dtype)

    shutil.copy(Path(__file__).parent / "format-1/float8/step-0000000005.safetensors", tmp_path)
    options = {"x0": 0.0, "data": np.arange(20.0), "state": jnp.zeros(2, jnp.float8_e4m3fn)}
    with pytest.warns(RuntimeWarning, match="at step 5"):
        assert run(tmp_path, loss=loss, steps=7, **options).state.tolist() == [7, 7]


def test_a_stored_version_2_checkpoint_resumes(tmp_path):
    data = X.round(3), Y.round(3)  # so that no machine's rounding shows
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        resumed = stored_run(stored(2, tmp_path), 40, data)
    # Under the libraries that saved it, a change to jaxgd must leave the digests as they are.
    if (jax.__version__, optax.__version__) == ("0.12.2", "0.2.9"):
        assert not caught
    assert files(tmp_path)[0] == "step-0000000018.safetensors"
    assert_resumed_from_step_18(resumed, data=data, validation=(data[0][:20], data[1][:20]))


def stored_run(folder, steps, data):
    return full_run(folder, steps, data=data, validation=(data[0][:20], data[1][:20]))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4"])
def test_narrow_dtypes_resume(tmp_path, name):
    def loss(w, batch, state):
        new = ((state.astype(jnp.float32) + 1) % 3).astype(state.dtype)
        return squared_error(w, batch), (new, new)

    options = {"loss": loss, "state": np.arange(3).astype(jnp.dtype(name)), "has_aux": True}
    run(tmp_path, steps=7, **options)
    for result in (run(tmp_path, **options), run(tmp_path, **options)):
        assert result.state.dtype == result.aux.dtype == name
        assert result.state.tolist() == result.aux.tolist() == [2, 0, 1]


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_folder_without_flock_saves_and_says_how_to_free_it(tmp_path, monkeypatch, number):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    def intrude(_):
        with pytest.raises(ValueError, match=r"in use.*was killed, delete") as caught:
            run(tmp_path, steps=99)
        locks.append(Path(str(caught.value).split("delete ")[1].split(" to free")[0]))
        return True

    locks = []
    monkeypatch.setattr(fcntl, "flock", unsupported)
    run(tmp_path, callback=intrude)
    locks[0].write_text("1\nanother-host\n")  # as a killed run leaves it
    intrude(None)
    locks[1].unlink()
    assert_same_bits(run(tmp_path).params, run(None).params)


def test_resuming_takes_only_the_steps_that_are_left(tmp_path):
    run(tmp_path, record_every=1)
    seen = []
    run(tmp_path, steps=23, record_every=1, callback=lambda result: seen.append(result.steps))
    assert seen == [21, 22, 23]


def test_bfloat16_complex_and_key_leaves_are_kept_exactly(tmp_path):
    def loss(p, batch, state):
        key, use = jax.random.split(state)
        target = batch[1].mean() + jax.random.normal(use)
        return jnp.sum((p["half"] - target) ** 2) + jnp.abs(p["z"] - 1j) ** 2, key

    x0 = {"half": jnp.ones((2, 3), jnp.bfloat16).T, "z": jnp.complex64(1)}
    options = {"loss": loss, "x0": x0, "state": jax.random.key(0), "record_params": True}
    run(tmp_path, steps=7, **options)
    resumed, unbroken = run(tmp_path, **options), run(None, **options)
    assert_same_bits(resumed.history.params, unbroken.history.params)
    assert resumed.state == unbroken.state


def test_a_complex_leaf_keeps_the_signs_of_its_zeros(tmp_path):
    state = np.array([complex(-0.0, 1), complex(1, -0.0)])
    options = {"loss": lambda w, batch, state: (squared_error(w, batch), state), "state": state}
    run(tmp_path, steps=7, **options)
    assert run(tmp_path, **options).state.tobytes() == state.tobytes()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(folder, checkpoint_every=10)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rule": optax.adam(0.1001)}, "the rule or its learning rate"),
        ({"rule": optax.adam(0.1, b2=0.99)}, "the rule or its learning rate"),
        ({"rule": optax.adam(lambda step: jnp.where(step < 10, 0.1, 0.01))}, "learning rate"),
        ({"rule": optax.sgd(0.1)}, "the rule"),
        ({"x0": np.array([0, 0, 1e-3])}, "the start"),
        ({"x0": jnp.zeros(3)}, "layout is .*float32"),
        ({"loss": lambda w, batch: squared_error(w, batch) + 0.01 * w @ w}, "the loss"),
        ({"data": (X, np.append(Y[:-1], 0))}, "the data has other values"),
        ({"data": (X[::-1], Y[::-1])}, "the data has other values"),
        ({"data": (X[:100], Y[:100])}, "data's shape"),
        ({"batch_size": 5}, "batch_size is 5, but was 10"),
        ({"seed": 1}, "seed is 1, but was 0"),
        ({"sampling": "replace"}, "sampling is 'replace', but was 'shuffle'"),
        ({"average": True}, "average"),
        ({"steps": 15}, "is at step 20, past the steps or epochs"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(folder, changes, message):
    before = {path: path.read_bytes() for path in folder.glob("step-*")}
    with pytest.raises(ValueError, match=message):
        run(folder, **{"steps": 30} | changes)
    assert {path: path.read_bytes() for path in folder.glob("step-*")} == before


@pytest.mark.parametrize("rule, keeps_state", [(optax.adam(0.01), True), (optax.sgd(0.01), False)])
def test_force_continues_with_another_rule(folder, rule, keeps_state):
    first = run(None)
    forced = run(folder, rule=rule, steps=22, resume="force", record_params=True)
    assert forced.steps == 22
    assert_array_equal(forced.history.params[0], first.params)
    assert (optax.tree.get(forced.rule_state, "count") == 22) == keeps_state
    assert run(folder, rule=rule, steps=25, record_params=True).steps == 25


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[: len(x) // 2],
        lambda x: b"",
        lambda x: x[:-9] + b"\x55" + x[-8:],
        lambda x: x.replace(b'"version": "3"', b'"version": "7"'),
    ],
)
def test_a_damaged_newest_file_falls_back_to_the_one_before(folder, damage):
    newest = folder / "step-0000000020.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(RuntimeWarning, match="Resuming from step-0000000010"):
        assert_same_bits(run(folder, steps=30).params, run(None, steps=30).params)


def test_a_folder_of_only_damaged_files_is_not_started_over(folder):
    for path in folder.glob("step-*"):
        path.write_bytes(b"junk")
    with pytest.raises(ValueError, match="no earlier checkpoint is whole"):
        run(folder)


def test_a_newer_format_is_refused(folder):
    storage.write(folder / "step-0000000030.safetensors", "checkpoint", 7, {}, {})
    with pytest.raises(ValueError, match="format version 7"):
        run(folder, steps=40)


def test_a_full_disk_loses_neither_the_checkpoint_nor_the_run(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left") as caught:
        patch.setattr(os, "fsync", full)
        run(folder, steps=30)
    assert caught.value.result.steps == 30
    assert sorted(os.listdir(folder)) in (files(folder), [".lock", *files(folder)])
    assert_same_bits(run(folder, steps=30).params, caught.value.result.params)


def test_a_second_writer_is_turned_away(folder):
    def intrude(_):
        with pytest.raises(ValueError, match="in use by another run"):
            run(folder, steps=99)
        return True

    assert run(folder, steps=30, callback=intrude).status == jaxgd.Status.STOPPED


def test_a_diverged_point_is_never_saved(tmp_path):
    rule = optax.sgd(lambda step: jnp.where(step < 25, 0.05, 1e200))
    with pytest.warns(jaxgd.ConvergenceWarning):
        run(tmp_path, rule=rule, steps=50, checkpoint_every=10)
    assert files(tmp_path)[-1] == "step-0000000020.safetensors"


class Reshuffling:
    def __init__(self, fail_after=None):
        self.rng, self.left = np.random.default_rng(0), fail_after

    def __iter__(self):
        for rows in np.array_split(self.rng.permutation(103), 10):
            if self.left is not None and (left := self.left) == 0:
                raise OSError("connection lost")
            self.left = self.left and left - 1
            yield X[rows], Y[rows]


@pytest.mark.parametrize("fail_after", [20, 24])
def test_an_iterable_resumes_at_its_next_batch(tmp_path, fail_after):
    budget = {"steps": None, "epochs": 4, "batch_size": None}
    with pytest.raises(OSError, match="connection lost"):
        run(tmp_path, data=Reshuffling(fail_after), **budget)
    assert files(tmp_path) == [f"step-{fail_after:010d}.safetensors"]
    resumed, unbroken = (run(path, data=Reshuffling(), **budget) for path in (tmp_path, None))
    assert_same_bits(resumed.params, unbroken.params)
    assert resumed.train_loss == pytest.approx(unbroken.train_loss, rel=1e-12)


def test_an_iterator_that_ran_out_repeats_no_batch(tmp_path):
    batches = list(Reshuffling())
    for _ in range(2):
        with pytest.warns(jaxgd.ConvergenceWarning, match="ran out after 6 steps"):
            run(tmp_path, data=iter(batches[:6]), steps=9, batch_size=None)
    options = {"steps": 9, "batch_size": None}
    resumed, unbroken = (run(path, data=iter(batches), **options) for path in (tmp_path, None))
    assert_same_bits(resumed.params, unbroken.params)


def test_a_finite_blow_up_does_not_replace_good_checkpoints(tmp_path):
    rule = optax.sgd(lambda step: jnp.where(step < 20, 0.05, 100.0))
    with pytest.warns(jaxgd.ConvergenceWarning, match="out of control"):
        run(tmp_path, rule=rule, steps=50, checkpoint_every=10)
    assert files(tmp_path)[-1] == "step-0000000020.safetensors"


def test_a_blow_up_is_not_saved_when_the_run_is_stopped_in_it(tmp_path):
    rule = optax.sgd(lambda step: jnp.where(step < 20, 0.05, 100.0))
    stop = {"record_every": 5, "callback": lambda result: result.steps == 35}
    assert run(tmp_path, rule=rule, steps=50, checkpoint_every=10, **stop).steps == 35
    assert files(tmp_path)[-1] == "step-0000000020.safetensors"


def test_a_rule_that_moves_only_now_and_then_is_told_apart(tmp_path):
    def pausing(rate, k=8):
        return optax.chain(optax.sgd(jnp.float32(rate)), optax.apply_every(jnp.int32(k)))

    run(tmp_path, rule=pausing(0.01))
    for other in (pausing(0.02), pausing(0.01, 16)):
        with pytest.raises(ValueError, match="the rule or its learning rate"):
            run(tmp_path, rule=other, steps=40)
    assert run(tmp_path, rule=pausing(0.01), steps=40).steps == 40


def test_a_stalled_run_is_still_stalled_when_repeated(tmp_path):
    for _ in range(2):
        with pytest.warns(jaxgd.ConvergenceWarning, match="stopped changing"):
            run(tmp_path, x0=jnp.full(3, 256, jnp.bfloat16), rule=optax.sgd(1e-6))


def test_a_rule_behind_gradient_accumulation_is_told_apart(tmp_path):
    def accumulating(rate, k=16, later=0.1):
        return optax.MultiSteps(optax.adam(lambda update: jnp.where(update < 2, rate, later)), k)

    run(tmp_path, rule=accumulating(0.1))
    for other in (accumulating(0.2), accumulating(0.1, 17), accumulating(0.1, later=0.01)):
        with pytest.raises(ValueError, match="the rule or its learning rate"):
            run(tmp_path, rule=other, steps=40)
    assert run(tmp_path, rule=accumulating(0.1), steps=40).steps == 40


def test_force_uses_the_new_injected_rate(tmp_path):
    first = run(tmp_path, rule=optax.inject_hyperparams(optax.sgd)(0.1))
    forced = run(tmp_path, rule=optax.inject_hyperparams(optax.sgd)(0.0), steps=30, resume="force")
    assert_array_equal(forced.params, first.params)
    assert forced.rule_state.count == 30


def test_force_continues_with_a_guard_around_the_same_rule(folder):
    guarded = {"rule": optax.apply_if_finite(optax.adam(0.1), 3), "steps": 22}
    with pytest.raises(ValueError, match=r"the rule has a state of another structure.*force"):
        run(folder, **guarded)
    assert run(folder, resume="force", **guarded).steps == 22


def test_force_with_another_loss_forgets_the_old_validations(tmp_path):
    options = {"validation": (X, Y), "patience": 9}
    run(tmp_path, **options)
    shifted = lambda w, batch: squared_error(w, batch) + 100  # noqa: E731
    forced = run(tmp_path, loss=shifted, steps=30, resume="force", **options)
    assert forced.value == pytest.approx(100 + np.mean((X @ forced.params - Y) ** 2) / 2)


def test_a_key_in_aux_and_text_in_x0_survive_a_resume(tmp_path):
    options = {"x0": {"w": np.zeros(3), "names": np.array(["a"])}, "keyed": True, "has_aux": True}
    options["loss"] = lambda p, batch, key: (squared_error(p["w"], batch), key)
    assert run(tmp_path, **options).aux == run(tmp_path, **options).aux
