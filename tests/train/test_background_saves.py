"""Saves that go on beside the steps, and how many checkpoints stay."""

import errno
import os
import stat
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd._core import storage
from jaxgd._train import stepper
from jaxgd._train.checkpoint import copier, saving
from tests.train.problems import assert_same_bits, regression, squared_error

DATA = regression()
EVERY_TEN = {"checkpoint_every": 10, "record_every": 5}


def run(folder, **changes):
    call = {"loss": squared_error, "x0": np.zeros(3), "data": DATA, "rule": optax.adam(0.1)}
    return jaxgd.train(**call | {"batch_size": 10, "steps": 20, "checkpoint": folder} | changes)


def saved_steps(folder):
    return sorted(int(file.stem.removeprefix("step-")) for file in folder.glob("step-*"))


def before_each_flush(monkeypatch, action):
    flush = os.fsync

    def fsync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            action()
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("has_room", [True, False])
def test_steps_go_on_while_the_disk_is_busy_and_do_not_reach_the_file(
    tmp_path, monkeypatch, has_room
):
    disk_is_free, on_disk = threading.Event(), {}

    def watch(result):
        on_disk[result.steps] = saved_steps(tmp_path)
        if result.steps == 20:
            disk_is_free.set()

    def wait_for_the_disk():
        assert disk_is_free.wait(60)

    monkeypatch.setattr(stepper, "_REPLAYED_BYTES", 0)  # so that steps reuse the state's buffers
    monkeypatch.setattr(copier, "_SMALL_BYTES", 0)
    monkeypatch.setattr(copier, "_free_bytes", lambda: has_room * 2**40)
    before_each_flush(monkeypatch, wait_for_the_disk)
    if has_room:  # the copy is not even read until then
        write_to = storage._write_to
        monkeypatch.setattr(storage, "_write_to", lambda *x: wait_for_the_disk() or write_to(*x))
    result = run(tmp_path, steps=30, keep_checkpoints="all", callback=watch, **EVERY_TEN)
    assert on_disk[15] == on_disk[20] == [] and saved_steps(tmp_path) == [10, 20, 30]
    for step in (10, 20):
        restored = jaxgd.restore(tmp_path, np.zeros(3), which=step)
        assert_same_bits(restored.params, run(None, steps=step).params)
    for later in (20, 30):
        (tmp_path / f"step-{later:010d}.safetensors").unlink()
    resumed = run(tmp_path, steps=30, **EVERY_TEN)
    assert_same_bits((resumed.params, resumed.rule_state), (result.params, result.rule_state))
    np.testing.assert_allclose(resumed.history.value, result.history.value, rtol=1e-12)


def test_a_lazy_run_saves_without_a_copy_of_its_table(tmp_path):
    x0, rule = jnp.zeros((2**18, 64)), jaxgd.rules.lazy(optax.sgd(1.0))
    options = {"steps": 2, "checkpoint_every": 1, "checkpoint": tmp_path}
    tracemalloc.start()
    try:
        jaxgd.train(lambda table, ids: table[ids].sum(), x0, np.arange(64), rule, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x0.nbytes / 2 or jax.default_backend() != "cpu"
    assert np.asarray(jaxgd.restore(tmp_path, x0, which=1).params).sum() == -32 * 64


@pytest.mark.parametrize("failures, saved", [(1, True), (9, False)])
def test_a_disk_error_in_the_background_reaches_the_caller(tmp_path, monkeypatch, failures, saved):
    left = [None] + [OSError(errno.EIO, "Input/output error")] * failures

    def fail():
        if left and (error := left.pop(0)):
            raise error

    before_each_flush(monkeypatch, fail)
    with pytest.raises(OSError, match="Input/output error.*step-0000000020") as caught:
        run(tmp_path, steps=100, **EVERY_TEN)
    steps = caught.value.result.steps
    assert 20 < steps <= 30
    assert saved_steps(tmp_path) == ([10, steps] if saved else [10])
    assert not list(tmp_path.glob(".*.partial"))


@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
def test_a_run_that_diverges_waits_for_its_last_save_and_reports_its_error(tmp_path, monkeypatch):
    def fail_late():
        threading.Event().wait(0.2)
        raise OSError(errno.ENOSPC, "No space left on device")

    before_each_flush(monkeypatch, fail_late)
    rule = optax.sgd(lambda step: jnp.where(step < 25, 0.05, 1e200))
    with pytest.raises(OSError, match="No space left"):
        run(tmp_path, rule=rule, steps=50, checkpoint_every=20)


def test_an_error_of_the_callers_leaves_the_save_under_way_whole_and_no_thread(
    tmp_path, monkeypatch
):
    before_each_flush(monkeypatch, lambda: threading.Event().wait(0.1))
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, callback=lambda result: 1 / (result.steps - 15), **EVERY_TEN)
    assert saved_steps(tmp_path) == [10, 15]
    assert not [x for x in threading.enumerate() if x.name.startswith("jaxgd-save")]


def test_saves_by_the_clock_wait_for_no_earlier_one(tmp_path, monkeypatch):
    disk_is_free = threading.Event()
    monkeypatch.setattr(saving, "SAVE_SECONDS", 0.0)
    monkeypatch.setattr(saving, "_SAVING_SHARE", np.inf)
    before_each_flush(monkeypatch, lambda: disk_is_free.wait(60))
    options = {"record_every": 5, "keep_checkpoints": "all"}
    run(tmp_path, callback=lambda x: x.steps == 20 and disk_is_free.set(), **options)
    assert saved_steps(tmp_path) == [1, 20]


@pytest.mark.parametrize(
    "keep, kept", [(1, [45]), (3, [30, 40, 45]), (9, [10, 20, 25, 30, 40, 45]), ("all", None)]
)
def test_the_newest_checkpoints_are_kept_over_a_resume(tmp_path, keep, kept):
    for steps in (25, 45):
        run(tmp_path, steps=steps, keep_checkpoints=keep, **EVERY_TEN)
    assert saved_steps(tmp_path) == (kept or [10, 20, 25, 30, 40, 45])


@pytest.mark.parametrize(
    ("first", "later", "kept"),
    [
        ("all", {}, [10, 20, 30, 40, 50]),
        (3, {}, [30, 40, 50]),
        ("all", {"keep_checkpoints": 1}, [50]),
    ],
)
def test_resuming_deletes_kept_checkpoints_only_when_told_to(tmp_path, first, later, kept):
    run(tmp_path, steps=30, keep_checkpoints=first, **EVERY_TEN)
    run(tmp_path, steps=50, **later, **EVERY_TEN)
    assert saved_steps(tmp_path) == kept


@pytest.mark.parametrize("keep", [0, -1, 1.5, True, None, "best"])
def test_keep_checkpoints_is_a_count_or_all(tmp_path, keep):
    with pytest.raises((TypeError, ValueError), match="keep_checkpoints must be"):
        run(tmp_path, keep_checkpoints=keep)


def test_keep_checkpoints_needs_a_folder():
    with pytest.raises(ValueError, match="keep_checkpoints was given without checkpoint"):
        run(None, keep_checkpoints="all")


@pytest.mark.parametrize("options", [{}, {"average": True}, {"patience": 9}])
def test_a_step_restores_the_point_that_was_validated_there(tmp_path, options):
    x, y = DATA[0][:20], -DATA[1][:20]  # on which the best point is the start
    held_out = {"validation": (x, y), "validate_every": 10}
    history = run(
        tmp_path, steps=30, keep_checkpoints="all", **EVERY_TEN | held_out | options
    ).history
    for step, value in zip(history.validation_step[1:], history.validation[1:], strict=True):
        restored = jaxgd.restore(tmp_path, np.zeros(3), which=step)
        shorter = run(None, steps=step, average=options.get("average", False))
        assert_same_bits(restored.params, shorter.params)
        assert (restored.steps, restored.value, restored.history.step[-1]) == (step, value, step)
        assert value == pytest.approx(np.mean((x @ restored.params - y) ** 2) / 2)


def test_a_step_that_was_not_kept_is_refused_with_those_that_were(tmp_path):
    run(tmp_path, steps=30, **EVERY_TEN)
    with pytest.raises(ValueError, match="of step 10, only of 20, 30.*keep_checkpoints"):
        jaxgd.restore(tmp_path, np.zeros(3), which=10)
    with pytest.raises(ValueError, match="of step 30, only of 20\\."):
        jaxgd.restore(tmp_path / "step-0000000020.safetensors", np.zeros(3), which=30)
    for which in (True, 2.5, -1, "20"):
        with pytest.raises(ValueError, match="which must be"):
            jaxgd.restore(tmp_path, np.zeros(3), which=which)
