"""Who wins, what it cost, and how that is told."""

import signal
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import jaxgd
from jaxgd._studies import groups, tuning
from tests.studies.problems import (
    SHARED,
    X,
    Y,
    any_winner,
    bowl,
    descended,
    fixed,
    random_start,
    rates,
    squared_error,
)

SEARCHING = optax.chain(optax.sgd(64.0), optax.scale_by_backtracking_linesearch(30))


def sweep(*grid, **options):
    return jaxgd.sweep(bowl, np.ones(3), optax.sgd, rates(*grid), **{"steps": 30, **options})


@pytest.fixture(scope="module")
def study():
    rules = {"sgd": (optax.sgd, rates(0.5, 1, 1.5, 1e12)), "searching": SEARCHING}
    return jaxgd.compare(bowl, random_start, rules, seeds=3, **SHARED)


def test_the_winner_has_the_lowest_median_and_its_result_is_the_median_run(study):
    finals = [descended(random_start(jax.random.key(seed)), 1.5, 30) for seed in range(3)]
    best = study.leaders["sgd"]
    assert (best.name, best.settings) == ("sgd", {"learning_rate": 1.5})
    assert best.seed == np.argsort(finals)[1]
    assert best.result.value == best.value == pytest.approx(np.median(finals))
    assert study.best.value == min(candidate.value for candidate in study.candidates)
    assert study.ranking[-1].settings == {"learning_rate": 1e12}


def test_the_table_suits_pandas_and_polars(study):
    table = study.table(target=1e-3)
    for frame in (pd.DataFrame(table), pl.DataFrame(table)):
        assert frame.shape == (15, 12)
        assert list(frame["status"][6:12]) == ["MAX_STEPS"] * 3 + ["DIVERGED"] * 3
    assert_array_equal(table["learning_rate"][::3], [0.5, 1, 1.5, 1e12, np.nan])
    assert_array_equal(table["seed"], [0, 1, 2] * 5)
    x0 = random_start(jax.random.key(0))
    first = next(step for step in range(30) if descended(x0, 1.5, step) <= 1e-3)
    assert (table["steps_to_target"][6], table["evaluations_to_target"][6]) == (first, first + 1)
    assert table["steps_to_target"][9] == np.inf


def test_the_time_to_compile_is_kept_apart_from_the_time_to_run(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def taking(seconds, result):
        clock.now += seconds
        return result

    def prepare(*inputs, real=groups.prepare, **options):
        call = real(*inputs, **options)
        return taking(600, lambda: taking(6, call()))

    monkeypatch.setattr(groups, "prepare", prepare)
    for module in (groups, tuning):
        monkeypatch.setattr(module, "time", clock)
    table = sweep(1, 1.5, 1.99).table()
    assert (list(table["seconds"]), list(table["compile_seconds"])) == ([2] * 3, [200] * 3)


def test_line_searches_are_paid_for(study):
    assert study.leaders["sgd"].result.evaluations == 31
    assert study.leaders["searching"].result.evaluations > 60
    assert "at 31 evaluations" in str(study)
    assert "learning_rate=1.5" in str(study)


def test_line_searches_are_paid_for_in_stochastic_runs_too():
    options = {"data": (X, Y), "batch_size": 53, "steps": 1}
    result = jaxgd.compare(squared_error, np.zeros(3), {"rule": SEARCHING}, **options).best.result
    trials = result.rule_state[1].info.num_linesearch_steps
    assert trials > 5
    assert result.evaluations == result.history.evaluations[-1] == 1 + trials


@any_winner
def test_one_diverged_seed_rules_a_setting_out():
    starts = iter(np.eye(3)[[0, 0, 2]])  # only the last lies along the steep axis
    grid = rates(0.001, 15)
    study = jaxgd.sweep(bowl, lambda _: next(starts), optax.sgd, grid, seeds=3, **SHARED)
    slow, bold = study.candidates
    assert np.median([run.value for run in bold.runs]) < slow.value
    assert (bold.failures, study.best) == (1, slow)


def test_with_no_survivor_there_is_no_winner():
    with pytest.warns(jaxgd.ConvergenceWarning, match="Every setting of sgd diverged"):
        study = sweep(1e12, 1e13, 1e14)
    assert study.best is None
    assert "1 of 1 diverged" in str(study)


@pytest.mark.parametrize(
    ("grid", "side"), [((0.3, 0.5, 0.1), "highest"), ((2.1, 2, 1.9), "lowest")]
)
def test_a_winner_at_the_edge_warns_at_the_callers_line(grid, side):
    with pytest.warns(jaxgd.ConvergenceWarning, match=f"edge of its grid: .* {side}") as caught:
        sweep(*grid)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("noise", [1, 0])
def test_of_runs_that_all_converge_the_quickest_wins_whatever_the_rounding(noise):
    exact = X @ [0.3, 1.7, -5.1]
    targets = exact + noise * (Y - exact)

    def loss(w):
        return squared_error(w, (X, targets))

    curvatures = np.linalg.eigvalsh(2 * X.T @ X / len(X))
    ideal = 2 / (curvatures[0] + curvatures[-1])
    grid = rates(*ideal * np.array([0.1, 0.2, 0.3, 0.4, 1, 1.3]))
    study = jaxgd.sweep(loss, jnp.zeros(3), optax.sgd, grid, steps=500)
    assert_allclose(study.table()["value"], study.best.value, rtol=1e-6, atol=1e-11)
    assert study.best.settings == {"learning_rate": ideal}


@any_winner
def test_awkward_settings_are_kept_whole_and_named_truly():
    def make(value, inner, dtype):
        assert (inner, dtype) == (grid["inner"], np.float32)
        return optax.sgd(value)

    grid = {"value": [0.99999, 1, 1.5], "inner": optax.identity(), "dtype": np.float32}
    study = jaxgd.sweep(bowl, np.ones(3), make, grid, steps=30)
    assert_array_equal(study.table()["setting_value"], grid["value"])
    assert_allclose(study.table()["value"], [descended(1, rate, 30) for rate in grid["value"]])
    assert "value=0.99999, inner=GradientTransformation, dtype=float32" in str(study)


def test_none_is_the_default_method_and_takes_a_penalty(compilations, tmp_path):
    penalty = jaxgd.penalties.l1(1.0)

    def fun(x):
        return jnp.sum((x - jnp.array([3, 0.5])) ** 2) / 2

    call = fun, np.zeros(2), {"own": None}
    for folder in (None, tmp_path):
        with compilations() as seen:
            study = jaxgd.compare(*call, steps=30, penalty=penalty, checkpoint=folder)
    assert not seen
    assert_allclose(study.best.result.params, [2, 0], atol=1e-7)
    with pytest.raises(ValueError, match="another problem"):
        jaxgd.compare(*call, steps=30, penalty=jaxgd.penalties.l1(2.0), checkpoint=tmp_path)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_hands_back_the_finished_settings(monkeypatch, capsys, presses):
    def interrupting(*inputs, run=tuning.run_groups):
        for number, group in enumerate(run(*inputs)):
            for _ in range(presses * (number == 2)):
                signal.raise_signal(signal.SIGINT)
            yield group

    monkeypatch.setattr(tuning, "run_groups", interrupting)
    options = {"seeds": 6, "progress": True, **SHARED}
    with pytest.raises(jaxgd.Interrupted) as caught:
        jaxgd.sweep(bowl, random_start, optax.sgd, rates(0.1, 0.2, 0.3), **options)
    assert_array_equal(caught.value.result.table()["learning_rate"], [0.1] * 6)
    assert f"{3 * (4 - presses)}/18" in capsys.readouterr().err


SGD = {"sgd": optax.sgd(0.1)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rules": [optax.sgd(0.1)]}, "rules must be a dict"),
        ({"rules": {"a": 0.1}}, "'a' must be an optax rule or a pair"),
        ({"rules": {"a": (optax.sgd(0.1), rates(1))}}, "pass the function that makes the rule"),
        ({"rules": {"a": (optax.sgd, [0.1])}}, "settings of 'a' must be a dict"),
        ({"rules": {"a": (optax.sgd, {"lr": [0.1]})}}, "unexpected keyword argument 'lr'"),
        ({"rules": {"a": (optax.sgd, rates())}}, "'learning_rate' of 'a' is empty"),
        ({"rules": {"a": (optax.sgd, rates(np.nan))}}, "holds NaN"),
        ({"rules": {"a": (optax.sgd, rates(*range(400)))}, "seeds": 400}, "160,000 runs"),
        ({"rules": SGD | {"a": optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)}}, "not supported"),
        ({"rules": {"a": (optax.sgd, {})}}, "missing a required argument: 'learning_rate'"),
        ({"rules": {"a": (optax.sgd, {"learning_rate": stats.norm})}}, "a frozen distribution"),
        ({"rules": {"a": (optax.sgd, rates(stats.norm()))}}, "distribution inside a list"),
        ({"rules": {"a": (optax.sgd, {"learning_rate": stats.loguniform(1, 0.1)})}}, "is nan"),
        ({"trials": 0}, "trials must be a whole number from 1"),
        ({"test_seeds": 3}, "test_seeds must be 0, or from 6"),
        ({"target": np.nan}, "target must be finite"),
        ({"checkpoint": __file__}, "checkpoint must be a folder"),
        ({"validate_every": 5}, "validate_every was given without data"),
        ({"steps": None}, "give steps"),
        ({"seeds": 0}, "seeds must be a whole number from 1"),
        ({"seeds": [1, 1]}, "seeds must all differ"),
        ({"x0": lambda key: np.array([np.nan])}, r"x0\(key\(0\)\) is not finite"),
        (
            {"x0": np.full(3, 1e200), "rules": {"a": fixed(1)}, "steps": 30},
            "value or the gradient at x0 is not finite",
        ),
        ({"fun": lambda x: x}, "fun must return a scalar"),
        ({"batch_size": 8}, "batch_size was given without data"),
        ({"max_steps": 8}, "no option 'max_steps'"),
        ({"data": (X, Y), "bounds": (0, 1)}, "bounds is for batch runs"),
        ({"data": (X, Y), "keyed": True}, "validation_loss is required"),
        ({"data": iter([(X, Y)])}, "data must be a pytree of arrays"),
        ({"data": (sparse.csr_array(X), Y)}, "a study needs dense data"),
        ({"data": (X, Y[1:])}, "data is ragged"),
        ({"data": (X, Y), "validation": (X, Y * np.nan)}, r"validation\[1\] has 53 missing"),
        ({"steps": 10**9, "record_every": 1, "seeds": 999, "x0": random_start}, "would take"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgd.compare(**{"fun": bowl, "x0": np.ones(3), "rules": SGD, "steps": 3, **changes})


def test_a_study_cannot_be_traced():
    with pytest.raises(ValueError, match="a study needs the host"):
        jax.jit(lambda x0: jaxgd.compare(bowl, x0, SGD, steps=3))(jnp.ones(3))
