"""A benchmark's cost is that of the shortest schedule that reaches the target."""

import functools
import math

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._studies import tuning
from jaxgd._studies.lengths import LengthSearch
from jaxgd.problems import Problem
from tests.studies.problems import CURVATURES, bowl, random_start, rates

TARGET = 1e-3


def ramp(learning_rate=1.0, steps=1000):
    """Its rate rises over the whole run, so the longer the run, the later it arrives."""
    if steps < 20:
        raise ValueError("too short for me")
    slope = 1 / steps
    return optax.sgd(lambda t: learning_rate * (t + 1.0) * slope)


def cost(x0, rate, steps):
    factors = 1 - np.outer(rate * np.arange(1, steps + 1) / steps, CURVATURES)
    values = np.sum(CURVATURES * (x0 * np.cumprod(factors, 0)) ** 2, 1) / 2
    return np.where(values <= TARGET, np.arange(steps) + 2, np.inf).min()


@pytest.fixture(scope="module")
def race(tmp_path_factory):
    rules = {"tuned": (ramp, rates(0.5, 1, 1.5)), "pinned": functools.partial(ramp, steps=600)}
    problem = Problem(bowl, random_start, budget=600, target=TARGET)
    return functools.partial(
        jaxgd.benchmark, rules, [problem], checkpoint=tmp_path_factory.mktemp("race")
    )


@pytest.fixture(scope="module")
def report(race):
    return race()


def test_the_cost_is_that_of_about_the_shortest_length_that_is_enough(report):
    starts = [random_start(jax.random.key(seed)) for seed in range(3, 13)]

    def median(rate, steps):
        return np.median([cost(x0, rate, steps) for x0 in starts])

    study, costs = report.studies["bowl"], report.costs()
    settings = study.leaders["tuned"].settings
    assert costs["tuned"]["bowl"] == median(*settings.values())
    tuning_starts = [random_start(jax.random.key(seed)) for seed in range(3)]
    enough = (x for x in range(20, 601) if max(cost(x0, 1.5, x) for x0 in tuning_starts) < np.inf)
    assert 1 <= settings["steps"] / next(enough) <= 1.25
    assert costs["tuned"]["bowl"] < median(1.5, 600) / 3
    assert costs["pinned"]["bowl"] == median(1, 600)
    assert study.trials == {"tuned": 3, "pinned": 1}
    assert set(study.table(test=True)["steps"]) == {settings["steps"], 600}


def test_the_shorter_runs_resume_and_are_saved(race, report, monkeypatch, tmp_path):
    def no_group(*inputs, run=tuning.run_groups):
        assert not list(run(*inputs))
        return iter(())

    monkeypatch.setattr(tuning, "run_groups", no_group)
    race().save(tmp_path / "report")
    assert jaxgd.load(tmp_path / "report").costs("seconds") == report.costs("seconds")


def test_summaries_have_a_row_for_each_rule(report):
    summary = pd.DataFrame(report.summary()).set_index("name")
    assert summary["score"].to_dict() == report.scores
    assert summary["bowl"].to_dict() == {name: x["bowl"] for name, x in report.costs().items()}
    assert tuple(summary.loc["pinned", ["score_low", "score_high"]]) == report.intervals["pinned"]
    assert summary[["best", "trials", "reached"]].values.tolist() == [[1, 3, 1], [0, 1, 1]]

    study = report.studies["bowl"]
    summary, table = study.summary(), pd.DataFrame(study.table(test=True))
    assert list(summary["name"]) == ["tuned", "pinned"]
    costs = table.groupby("name")["evaluations_to_target"].apply(sorted)[summary["name"]]
    assert_allclose(summary["score"], [np.median(x) for x in costs])
    assert_allclose(summary["score_low"], [x[1] for x in costs])
    assert_allclose(summary["score_high"], [x[-2] for x in costs])
    assert_array_equal(summary["learning_rate"], [1.5, np.nan])
    assert_array_equal(summary["steps"], [summary["setting_steps"][0], 600])
    assert not any(map(len, jaxgd.Report({}).summary().values()))


def test_a_length_that_won_by_luck_gives_way_for_a_function_with_no_settings():
    def start(key):  # the test seeds start further off
        return np.full(3, 0.3 if jax.random.key_data(key)[-1] < 3 else 0.7)

    report = jaxgd.benchmark({"ramp": ramp}, [Problem(bowl, start, budget=60, target=TARGET)])
    steps = report.studies["bowl"].best.settings["steps"]
    assert cost(0.3, 1, 20) < cost(0.7, 1, steps) == report.costs()["ramp"]["bowl"] < np.inf


@pytest.mark.parametrize("seed", range(5))
def test_the_search_brackets_the_shortest_length_in_a_few_tries(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        budget, stride = int(10 ** rng.uniform(1, 5)), int(rng.choice([1, 7, 50]))
        shortest, share = rng.integers(1, budget + 1), rng.uniform(0.5, 1)
        search, tries = LengthSearch(stride=stride, reached=budget, needed=share * budget), 0
        while length := search.next_length():
            assert length % stride == 0 and length < budget
            search.note(length, share * length if length >= shortest else math.inf)
            tries += 1
        assert shortest <= search.reached <= max(1.25 * shortest + stride, stride / share)
        assert tries <= 6 + 2 * math.log(budget / shortest)
