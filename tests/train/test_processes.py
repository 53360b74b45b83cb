"""Kills, Ctrl-C, several devices and several processes."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from tests.train import job, terminated_job
from tests.train.problems import assert_same_bits, squared_error


@contextlib.contextmanager
def started(*arguments, module="job"):
    with subprocess.Popen(
        [sys.executable, "-m", f"tests.train.{module}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def answer(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def newest(folder):
    return max(folder.glob("step-*"), default=None)


def test_a_run_killed_at_any_moment_resumes_to_the_same_bits(tmp_path):
    # A save flushes its file and then the folder, so these die before and after the rename.
    for flush, partial_files in ((5, 1), (8, 0)):
        with started("killable", tmp_path, flush) as process:
            assert process.wait(300) == -signal.SIGKILL
        assert len(list(tmp_path.glob(".*.partial"))) == partial_files
    for seed in range(2):
        before = newest(tmp_path)
        with started("killable", tmp_path, 0) as process:
            while newest(tmp_path) == before and process.poll() is None:
                time.sleep(0.001)
            time.sleep(random.Random(seed).uniform(0, 0.03))
    assert newest(tmp_path).name < "step-0000003000"
    with jax.default_device(jax.devices("cpu")[0]):
        assert job.long_fit(tmp_path) == job.long_fit(None)


def test_sigterm_saves_and_then_ends_the_process(tmp_path):
    with started(tmp_path, "plain", module="terminated_job") as process:
        assert process.communicate(timeout=300)[0] == b"started\n"
    assert process.returncode == -signal.SIGTERM
    assert newest(tmp_path).name == "step-0000000030.safetensors"
    # As in the other process, whose rounding the bits depend on.
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision(None):
        assert_same_bits(terminated_job.fit(tmp_path).params, terminated_job.fit(None).params)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_handler_of_sigterm_runs_after_the_save(tmp_path):
    with started(tmp_path, "handler", module="terminated_job") as process:
        found = answer(process)
    (files,) = found["handled"]
    assert found["steps"] == 30 and "step-0000000030.safetensors" in files


def test_sigterm_to_one_process_saves_and_ends_them_all(tmp_path):
    port = free_port()
    with (
        started(tmp_path, port, 0, module="terminated_job") as first,
        started(tmp_path, port, 1, module="terminated_job") as second,
    ):
        assert first.wait(300) == second.wait(300) == -signal.SIGTERM
    assert jaxgd.restore(tmp_path, np.zeros(3)).steps == 30
    assert_allclose(terminated_job.fit(tmp_path).params, terminated_job.fit(None).params)


def test_ctrl_c_saves_and_the_run_resumes(tmp_path):
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    options = {"validate_every": 10**6, "checkpoint": tmp_path}
    with pytest.raises(jaxgd.Interrupted) as caught:
        job.fit(steps=10**9, callback=lambda _: timer.ident or timer.start(), **options)
    result = caught.value.result
    assert result.status == jaxgd.Status.INTERRUPTED
    assert newest(tmp_path).name == f"step-{result.steps:010d}.safetensors"
    steps = result.steps + 5
    assert job.fit(steps=steps, **options) == job.fit(steps=steps, validate_every=10**6)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    return job.several_fits(tmp_path_factory.mktemp("one"))


def test_four_devices_agree_with_one(on_one_device, tmp_path):
    with started("simulated_devices", tmp_path) as process:
        found = answer(process)
    for name, expected in on_one_device.items():
        assert_allclose(found[name], expected, rtol=1e-10)
    alone = jaxgd.train(squared_error, jnp.zeros(3), job.DATA, optax.sgd(0.1))
    assert_allclose(found["float32"], alone.params, rtol=1e-5)
    assert_allclose(found["on a mesh"], alone.params, rtol=1e-5)
    assert_allclose(job.fit(epochs=4, checkpoint=tmp_path), job.fit(epochs=4), rtol=1e-10)


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("two"), free_port()
    with (
        started("one_of_two", folder, port, 0) as a,
        started("one_of_two", folder, port, 1) as b,
    ):
        fits, failures = zip(answer(a), answer(b), strict=True)
    return fits, failures, folder


def test_two_processes_agree_with_one_and_stop_together(on_one_device, two_processes):
    first, second = two_processes[0]
    assert first == second and first["interrupted at"] >= 5
    whole = job.fit(tuple(array[:100] for array in job.DATA), sampling="sequential")
    for name, expected in (on_one_device | {"own rows": whole}).items():
        assert_allclose(first[name], expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("case", "rank", "kind", "cause", "steps"),
    [
        ("row", 1, "ValueError", "(NaN) in row 57", 4),  # the fifth shares the bad row's block
        ("validation", 1, "ValueError", "(NaN) in row 57", None),
        ("callback", 1, "ZeroDivisionError", "by zero", 3),
        ("source", 1, "OSError", "the share is gone", 5),
        ("resume", 1, "ValueError", "belongs to another run", None),
        ("disk", 0, "OSError", "No space left", 8),  # the step after the save that failed
        ("amid a save", 1, "ZeroDivisionError", "by zero", 3),
        ("lock", 0, "ValueError", "in use by another run", None),
    ],
)
def test_an_error_in_one_process_ends_both(two_processes, case, rank, kind, cause, steps):
    own, other = (two_processes[1][i][case] for i in (rank, 1 - rank))
    assert own[0] == kind and cause in own[1]
    assert other[0] == "RuntimeError" and f"error in process {rank}" in other[1]
    assert own[2] == other[2] == steps


def test_the_first_process_saves_when_the_second_fails(two_processes):
    assert newest(two_processes[2] / "row").name == "step-0000000004.safetensors"
    assert [x.name[-13] for x in sorted(two_processes[2].glob("amid/step-*"))] == ["2", "3"]


@pytest.mark.parametrize(
    ("case", "taken"),
    [("length", 3), ("columns", None), ("loaders", None), ("later", 4), ("parts", None)],
)
def test_processes_with_different_batches_are_told_so(two_processes, case, taken):
    for failures in two_processes[1]:
        kind, message, steps = failures[case]
        assert (kind, steps) == ("ValueError", taken) and "the processes' data differ" in message


@pytest.mark.parametrize("name", ["seed", "x0", "checkpoint"])
def test_processes_that_make_different_calls_are_told_so(two_processes, name):
    for failures in two_processes[1]:
        kind, message, _ = failures[name]
        assert kind == "ValueError" and "the processes differ in" in message and name in message
