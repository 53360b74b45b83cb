"""The problems whose steps take milliseconds."""

import json

import jax
import numpy as np
import pytest

from benchmarks import tuning
from jaxgd.problems import realistic


@pytest.fixture(scope="module")
def problems():
    return {problem.name: problem for problem in realistic()}


def test_each_target_is_the_loss_that_tuning_adamw_gave(problems):
    tuned = json.loads(tuning.TUNED.read_text())
    assert {name: (x.budget, x.target) for name, x in problems.items()} == {
        name: (x["AdamW"]["steps"], x["AdamW"]["loss"]) for name, x in tuned.items()
    }


def test_each_start_is_well_above_its_target(problems):
    for problem in problems.values():
        rows = tuple(x[:64] for x in problem.options["validation"])
        value = jax.jit(problem.objective)(problem.start(jax.random.key(0)), rows)
        assert value.dtype == np.float32
        assert 1.2 * problem.target < value < 10, problem.name


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="must be one of 'char-transformer'"):
        realistic("transformer")
