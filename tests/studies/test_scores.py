"""The winners on seeds that did not choose them, and the time to a target."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgd
from jaxgd import plot
from jaxgd._studies.scores import HeldOutScore
from tests.studies.problems import (
    MINIBATCHES,
    SHARED,
    X,
    Y,
    any_winner,
    assert_same_run,
    bowl,
    descended,
    fixed,
    random_start,
    rates,
    squared_error,
)

pytestmark = any_winner


def score_of(values):
    runs = [types.SimpleNamespace(score=lambda _, x=x: x, rounding=0.0) for x in values]
    return HeldOutScore(runs, None)


@pytest.mark.parametrize("seeds", [6, 9, 10, 25, 200])
def test_the_interval_is_scipys_for_a_median(seeds):
    values = np.random.default_rng(seeds).lognormal(size=seeds)
    assert score_of(values).interval == tuple(stats.quantile_test(values).confidence_interval())


def test_noise_seldom_beats_noise_and_a_real_lead_does():
    rng = np.random.default_rng(0)

    def share_beaten(lead, shared):
        draws = rng.normal(size=(300, 2, 10)) + shared * rng.normal(size=(300, 1, 10))
        return np.mean([score_of(a).beats(score_of(b + lead)) for a, b in draws])

    assert share_beaten(0, shared=0) < 0.025
    assert share_beaten(4, shared=0) > 0.95
    assert share_beaten(4, shared=1000) < 0.025  # on every seed, but by far less than they vary
    assert score_of([5] * 8 + [np.inf] * 2).beats(score_of([np.inf] * 10))
    assert not score_of([np.inf] * 10).beats(score_of([np.inf] * 10))


def test_a_rule_ties_with_itself_and_beats_a_slow_one():
    tuned = optax.sgd, rates(1, 1.5, 1.99)
    rules = {"one": tuned, "slow": (optax.sgd, rates(0.01, 0.02, 0.03)), "twin": tuned}
    study = jaxgd.compare(bowl, random_start, rules, seeds=[0, 2, 3], **SHARED)
    fresh = [1, *range(4, 13)]
    assert [run.seed for run in study.tests["one"].runs] == fresh
    finals = [descended(random_start(jax.random.key(seed)), 1.5, 30) for seed in fresh]
    assert study.tests["one"].median == pytest.approx(np.median(finals))
    assert study.tests["one"].interval == pytest.approx(np.sort(finals)[[1, 8]])
    assert study.ties == ["one", "twin"]
    assert [line.split()[-1] for line in str(study).splitlines()[8:11]] == ["tie", "tie", "behind"]


def test_a_setting_that_won_by_luck_is_scored_without_it():
    def jump(to):
        return optax.stateless_with_tree_map(lambda _, x: jnp.array([to - x[0], 0]))

    def luck(x):  # a setting is good for a seed only if it hits that seed's own number
        return jnp.abs(x[0] - x[1])

    def start(key):
        return np.array([0, jax.random.uniform(key)], float)

    study = jaxgd.sweep(luck, start, jump, {"to": stats.uniform()}, steps=1, trials=128)
    assert study.best.value < 0.01
    assert study.tests["jump"].interval[0] > 0.01 and study.tests["jump"].median > 0.1


def test_without_test_seeds_no_lead_is_claimed():
    rules = {"a": fixed(0.5), "b": fixed(1.0)}
    assert "may be noise" in str(jaxgd.compare(bowl, random_start, rules, steps=30))
    rules = {"a": fixed(0.5), "b": fixed(0.5)}
    assert jaxgd.compare(bowl, np.ones(3), rules, steps=30, seeds=3).ties == ["a", "b"]


def test_a_rule_that_lands_on_zero_ties_with_one_that_stops_a_rounding_error_away():
    centre = np.float32([0.1, 0.7, 1.3])
    steps = {"exact": 1.0, "near": 0.3, "far": 0.01}
    rules = {name: optax.sgd(jnp.float32(rate)) for name, rate in steps.items()}
    call = lambda x: jnp.sum((x - centre) ** 2) / 2, lambda key: jax.random.normal(key, (3,)), rules
    study = jaxgd.compare(*call, steps=200, seeds=2)
    assert study.tests["exact"].median == 0 < study.tests["near"].interval[0]
    assert study.ties == dataclasses.replace(study, tests={}).ties == ["exact", "near"]


def test_a_target_is_named_truly_and_missing_it_is_no_tie():
    rules = {"a": (optax.sgd, rates(0.1, 0.2)), "b": (optax.sgd, rates(0.01, 0.02))}
    options = {"seeds": 3, "test_seeds": 0, "target": -1, **MINIBATCHES}
    text = str(jaxgd.compare(squared_error, np.zeros(3), rules, **options))
    assert text.startswith("Ranked by evaluations to a minibatch loss of -1, median of 3 seeds.")
    assert "No setting reached the target on most of its seeds." in text and "A tie" not in text


def test_validation_curves_are_trains_and_decide_the_time_to_a_target():
    data, validation = (X[:40], Y[:40]), (X[40:], Y[40:])
    options = {"batch_size": 10, "steps": 14, "validation": validation, "validate_every": 4}
    grid = rates(0.002, 0.1, 0.3, 1e30)
    call = squared_error, random_start, optax.sgd, grid
    study = jaxgd.sweep(*call, data=data, seeds=2, target=1.7, **options)
    table, expected = study.table(), []
    for candidate in study.candidates[:3]:
        rule = fixed(candidate.settings["learning_rate"])
        for run in candidate.runs:
            x0 = random_start(jax.random.key(run.seed))
            alone = jaxgd.train(squared_error, x0, data, rule, seed=run.seed, **options)
            assert_same_run(run.result, alone)
            history = alone.history
            assert_array_equal(history.validation_step, [0, 4, 8, 12, 14])
            expected.append(np.where(history.validation <= 1.7, [0, 4, 8, 12, 14], np.inf).min())
    assert len(set(expected)) >= 3
    for cost in ("steps", "evaluations"):
        assert_array_equal(table[f"{cost}_to_target"], [*expected, np.inf, np.inf])
    assert_allclose(table["seconds_to_target"][:6], table["seconds"][:6] * expected / 14)
    assert study.best is study.candidates[np.reshape(expected, (3, 2)).mean(1).argmin()]

    ax = plot.study(study)
    assert ax.get_ylabel() == "validation loss"
    curves = [run.result.history.validation for run in study.candidates[1].runs]
    assert_allclose(ax.lines[1].get_xydata().T, [[0, 4, 8, 12, 14], np.median(curves, axis=0)])
    last = plot.study(study, "seconds").lines[1].get_xdata()[-1]
    assert last == pytest.approx(table["seconds"][2:4].max(), rel=1e-12)
    assert "evaluations to a validation loss" in plot.study(study, "learning_rate").get_ylabel()
