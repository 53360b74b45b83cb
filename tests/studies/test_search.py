"""Which settings a study tries, and how few compilations they take."""

import functools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgd
from jaxgd._studies.search import searches_of
from jaxgd._studies.settings import labels
from tests.studies.problems import (
    CURVATURES,
    SHARED,
    X,
    Y,
    any_winner,
    bowl,
    descended,
    random_start,
    rates,
)


def points(settings, trials):
    (search,) = searches_of({"rule": (lambda **_: None, settings)}, trials, seeds=1)
    return search.points


def test_draws_cover_each_distribution_evenly_and_more_trials_extend_them():
    rate = stats.loguniform(1e-4, 1)
    space = {"rate": rate, "fixed": 7, "times": stats.randint(1, 4), "kind": list("abcde")}
    drawn = points(space, 240)
    # Independent draws would miss these counts by about 4, 7 and 6.
    assert_array_equal(np.histogram(rate.cdf([x["rate"] for x in drawn]), 16, (0, 1))[0], 15)
    assert_array_equal(np.bincount([x["times"] for x in drawn]), [0, 80, 80, 80])
    assert_array_equal(np.unique([x["kind"] for x in drawn], return_counts=True)[1], 48)
    assert {x["fixed"] for x in drawn} == {7}
    assert points(space, None) == drawn[:20]


@pytest.mark.parametrize(
    ("space", "trials", "expected"),
    [
        ({"k": stats.randint(1, 4)}, 10, 3),
        ({"k": stats.randint(0, 300)}, 400, 300),
        ({"k": stats.randint(1, 4), "flag": stats.bernoulli(0.1), "kind": ["a", "b"]}, None, 12),
        ({"k": stats.binom(40, 0.5)}, 12, 12),
        ({"k": stats.geom(0.5)}, 6, 6),
    ],
)
def test_discrete_distributions_give_each_setting_once(space, trials, expected):
    drawn = points(space, trials)
    assert len(drawn) == len({tuple(x.values()) for x in drawn}) == expected


def test_trials_bound_grids_and_lists_without_repeating_a_setting():
    grid = {"a": range(5), "b": range(4)}
    assert len({tuple(x.values()) for x in points(grid, 19)}) == 19
    assert points(grid, 50) == points(grid, None)
    assert [x["a"] for x in points([{"a": a} for a in range(9)], 3)] == [0, 4, 8]
    mixed = points([{"a": 1, "pair": (2, 3)}, {"a": [4, 5]}, {"b": stats.uniform()}], 6)
    assert {"a": 1, "pair": (2, 3)} in mixed and {"a": 4} in mixed and {"a": 5} in mixed
    assert sum("b" in x for x in mixed) == 3


@any_winner
def test_every_rule_gets_the_same_trials_in_one_compilation_each(compilations):
    def halved(rate, unused):
        return optax.scale(-rate / 2)

    rules = {
        "drawn": (optax.sgd, {"learning_rate": stats.loguniform(0.01, 1.9)}),
        "listed": (halved, [{"rate": k / 10, "unused": (0, 1)} for k in range(1, 22)]),
    }
    random_start(jax.random.key(0))
    with compilations() as seen:
        study = jaxgd.compare(bowl, random_start, rules, steps=11, seeds=2, trials=7)
    assert len(seen) == 2  # the test seeds take none
    assert study.trials == {"drawn": 7, "listed": 7} and len(study.tests) == 2
    assert [line.split()[1] for line in str(study).splitlines()[1:4]] == ["trials", "7", "7"]
    assert "budgets differ" not in str(study)
    for table in (study.table(), study.table(test=True)):
        rate = np.fmax(table["learning_rate"], table["rate"] / 2)
        starts = [random_start(jax.random.key(seed)) for seed in table["seed"]]
        expected = [descended(x0, each, 11) for x0, each in zip(starts, rate, strict=True)]
        assert_allclose(table["value"], expected, rtol=1e-9)


@any_winner
def test_unequal_budgets_are_told():
    rules = {
        "many": (optax.sgd, rates(*np.arange(1, 7) / 9)),
        "few": (optax.sgd, rates(0.1, 0.2, 0.3)),
    }
    study = jaxgd.compare(bowl, np.ones(3), rules, **SHARED)
    assert "The budgets differ: many had 6 trials and few 3. Pass trials=3" in str(study)


def test_draws_are_at_an_edge_only_if_the_runner_up_agrees():
    def sweep(rule, **space):
        return jaxgd.sweep(bowl, np.ones(3), rule, space, trials=12, **SHARED)

    with pytest.warns(jaxgd.ConvergenceWarning, match="learning_rate=.* is the highest"):
        sweep(optax.sgd, learning_rate=stats.uniform(0, 0.5))
    # The best has the highest `label` by chance, and the second best has the lowest.
    listed = [{"rate": 1.5 - k / 10, "label": (k - 1) % 11} for k in range(11)]
    listed.append({"rate": 1.99, "label": 5})

    def labelled(rate, label):
        return optax.sgd(rate + 0 * label)

    assert jaxgd.sweep(bowl, np.ones(3), labelled, listed, steps=30).best.settings["label"] == 10


@any_winner
def test_a_warm_up_schedule_compiles_once_and_is_told_the_budget(compilations):
    def warmed(peak, warm_up, steps):
        return optax.sgd(optax.warmup_cosine_decay_schedule(0, peak, warm_up, steps, peak / 10))

    with compilations() as seen:
        grid = {"peak": [0.5, 1, 1.5], "warm_up": [2, 5]}
        study = jaxgd.sweep(bowl, np.ones(3), warmed, grid, steps=12)
    assert len(seen) == 1
    for candidate in study.candidates:
        (peak, warm_up), t = candidate.settings.values(), np.arange(12)
        cosine = 0.1 + 0.45 * (1 + np.cos(np.pi * (t - warm_up) / (12 - warm_up)))
        schedule = peak * np.where(t < warm_up, t / warm_up, cosine)
        expected = np.prod(1 - np.outer(schedule, CURVATURES), axis=0)
        assert_allclose(candidate.result.params, expected, rtol=1e-5, atol=1e-7)


@any_winner
def test_settings_on_both_sides_of_a_rules_branch_each_take_their_own():
    def capped(rate):
        return optax.sgd(rate if 2 * rate < 2 else 0.25)

    with pytest.warns(RuntimeWarning, match="compiled for each of 2 values of rate"):
        table = jaxgd.sweep(bowl, np.ones(3), capped, {"rate": [0.5, 1.5]}, steps=30).table()
    assert_allclose(table["value"], [descended(1, 0.5, 30), descended(1, 0.25, 30)])


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 12), (True, 10)])
def test_a_budget_in_epochs_reaches_the_rule_as_steps(drop_last, steps):
    def make(steps):
        raise LookupError(steps)

    options = {"data": (X, Y), "batch_size": 10, "epochs": 2, "drop_last": drop_last}
    with pytest.raises(LookupError, match=f"^{steps}"):
        jaxgd.compare(bowl, np.ones(3), {"a": make}, **options)


def test_a_rule_is_given_the_budget_unless_the_caller_has_set_its_steps():
    def make(rate=1, steps=1000):
        raise LookupError(steps)

    for rule, expected in (
        (make, 200),
        (functools.partial(make, rate=2), 200),
        (functools.partial(make, steps=50), 50),
        ((make, {"steps": 70}), 70),
    ):
        with pytest.raises(LookupError) as raised:
            jaxgd.compare(bowl, np.ones(3), {"a": rule}, steps=200)
        assert raised.value.args == (expected,)


def test_settings_are_rounded_only_as_far_as_they_stay_apart():
    assert labels([0.0123456, 0.99951, 12345, 1e-7]) == ["0.0123", "0.99951", "12345", "1e-07"]
    assert labels([0.5, 0.50001, 0.5, 0.7123]) == ["0.5", "0.50001", "0.5", "0.712"]
