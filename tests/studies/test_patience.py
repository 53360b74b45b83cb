"""A study's runs stop early as `train` does, each at its own step."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from tests.studies.problems import (
    X,
    Y,
    any_winner,
    assert_same_run,
    on_arrays,
    random_start,
    rates,
    squared_error,
)

pytestmark = any_winner

# The held-out rows want a third of the weights, so a run passes their best point on its way.
HELD_OUT = X[40:], Y[40:] / 3


def heavy(rate):
    return optax.sgd(rate, momentum=0.5)


def accumulating(rate):
    return optax.MultiSteps(optax.sgd(rate), 8).gradient_transformation()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (heavy, {"steps": 50}),  # by epochs, the last of which is not finished
        (accumulating, {"steps": 60, "validate_every": 3, "average": 0.5}),
    ],
)
def test_each_run_equals_train_with_patience(make, options):
    data = X[:40], Y[:40]
    options = options | {"validation": HELD_OUT, "patience": 2, "batch_size": 10}
    grid = {"rate": [0.0005, 0.01, 0.04, 0.2]}
    study = jaxgd.sweep(squared_error, random_start, make, grid, data=data, seeds=2, **options)
    table = study.table()
    assert set(table["status"]) == {"STOPPED", "MAX_STEPS"} and len(set(table["steps"])) >= 3
    for candidate in study.candidates:
        for run in candidate.runs:
            x0, rule = (
                random_start(jax.random.key(run.seed)),
                on_arrays(make, *candidate.settings.values()),
            )
            alone = jaxgd.train(squared_error, x0, data, rule, seed=run.seed, **options)
            assert (run.status, run.steps) == (alone.status, alone.steps)
            assert_same_run(run.result, alone)
            assert_allclose(run.curve("steps").values, alone.history.validation)
    assert len(jaxgd.plot.study(study).lines) == 4


def test_a_group_ends_with_its_last_run_and_shares_its_count_of_steps():
    refreshes = []

    def counting(learning_rate):
        def refresh(count):
            jax.debug.callback(lambda x: refreshes.append(int(x)), count)

        def update(grad, count, params=None):
            jax.lax.cond(count % 5 == 0, refresh, lambda _: None, count)
            return -learning_rate * grad, count + 1

        return optax.GradientTransformation(lambda _: np.int32(0), update)

    options = {"data": (X[:40], Y[:40]), "validation": HELD_OUT, "batch_size": 10, "patience": 2}
    grid = rates(0.01, 0.1, 1e200)
    study = jaxgd.sweep(
        squared_error, np.zeros(3), counting, grid, steps=400, runs_at_once=3, **options
    )
    table = study.table()
    assert_array_equal(table["status"], ["STOPPED", "STOPPED", "DIVERGED"])
    assert table["steps"][1] < table["steps"][0] < 100
    jax.effects_barrier()
    assert refreshes == list(range(0, table["steps"][0], 5))
    assert_array_equal(study.candidates[2].result.params, 0)  # the best point that it validated
