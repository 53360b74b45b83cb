"""A run with a validation function is killed on two devices, and resumed in two processes."""

import signal

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.train import split_job
from tests.train.test_processes import answer, free_port, started


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with started("killed", folder, module="split_job") as process:
        assert process.wait(300) == -signal.SIGKILL
    call = "one_of_two", folder, free_port()
    with started(*call, 0, module="split_job") as a, started(*call, 1, module="split_job") as b:
        return answer(a), answer(b)


@pytest.mark.parametrize(
    ("name", "rule"), [("resumed", split_job.lookahead), ("sam", split_job.opaque_sam)]
)
def test_both_processes_end_as_an_unbroken_run_on_one_device(answers, name, rule):
    expected = split_job.fit(jnp.zeros(4), rule)
    assert expected["steps"] < 50  # patience has ended it
    for found in answers:
        for key in ("steps", "score", "validation", "metric"):
            assert_allclose(found[name][key], expected[key], rtol=1e-4, atol=1e-5)


def test_an_error_in_one_process_stops_both_and_saves_the_run(answers):
    first, second = (x["error"] for x in answers)
    assert (first[0], second[0]) == ("RuntimeError", "KeyError")
    assert first[1] == first[2] == second[1] == second[2] >= 8


def test_the_seconds_go_on_through_every_resume(answers):
    first = answers[0]["resumed"]
    assert len(first["seconds"]) == first["steps"] + 1
    assert np.all(np.diff(first["seconds"]) > 0)
    assert first["rates"] and min(first["rates"]) > 0
