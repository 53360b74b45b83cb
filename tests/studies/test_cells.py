"""Each cell of a study is the run made alone, however it was mapped."""

import dataclasses
from collections import Counter

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._core import hardware
from tests.studies.problems import (
    MINIBATCHES,
    X,
    Y,
    any_winner,
    assert_same_run,
    bowl,
    descended,
    fixed,
    on_arrays,
    random_start,
    rates,
    squared_error,
)

pytestmark = any_winner


def test_batch_cells_equal_minimize_in_groups_that_do_not_divide_the_grid(compilations):
    grid = {"learning_rate": [0.01, 0.1, 1], "b1": [0.5, 0.9, 0.8]}
    options = {"steps": 20, "seeds": [7, 3, 5], "record_params": True, "runs_at_once": 7}
    random_start(jax.random.key(0))
    with compilations() as seen:
        study = jaxgd.sweep(bowl, random_start, optax.adam, grid, **options)
    assert len(seen) == 1
    assert len(study.candidates) == 9
    for candidate in study.candidates:
        assert [run.seed for run in candidate.runs] == [7, 3, 5]
        for run in candidate.runs:
            x0 = random_start(jax.random.key(run.seed))
            rule = on_arrays(optax.adam, *candidate.settings.values())
            alone = jaxgd.minimize(bowl, x0, rule, max_steps=20, tol=0, record_params=True)
            assert_same_run(run.result, alone)


def test_stochastic_cells_equal_train_and_are_scored_on_all_rows():
    options = {"batch_size": 10, "epochs": 2}
    study = jaxgd.sweep(
        squared_error, random_start, optax.sgd, rates(0.01, 0.1), seeds=3, **MINIBATCHES
    )
    for candidate in study.candidates:
        for run in candidate.runs:
            x0, rule = random_start(jax.random.key(run.seed)), fixed(*candidate.settings.values())
            alone = jaxgd.train(squared_error, x0, (X, Y), rule, seed=run.seed, **options)
            on_all_rows = np.mean((X @ alone.params - Y) ** 2)
            assert_same_run(run.result, dataclasses.replace(alone, value=on_all_rows))

    curves = [run.result.history.value for each in study.candidates for run in each.runs]
    trends = [scipy.optimize.isotonic_regression(x, increasing=False).x for x in curves]
    for target in (0.7, 2, 4):
        expected = [np.where(x <= target, np.arange(len(x)), np.inf).min() for x in trends]
        assert_array_equal(study.table(target)["steps_to_target"], expected)


def test_validation_scores_a_keyed_stateful_partly_frozen_model_in_inference_mode():
    def loss(p, batch, scale, key, state):
        noisy = p | {"w": p["w"] + jax.random.normal(key, (3,))}
        return held_out(noisy, batch, scale, 0), state + 1

    def held_out(p, batch, scale, state):
        return scale * squared_error(p["w"], (p["embedding"][batch[0]], batch[1])) + state

    options = {"keyed": True, "state": 0.0, "args": (2.0,), "batch_size": 8, "steps": 5}
    options |= {"data": (np.arange(40), Y[:40]), "validation": (np.arange(40, 53), Y[40:])}
    options |= {"trainable": {"embedding": False, "w": True}, "validation_loss": held_out}
    x0 = {"embedding": X, "w": np.zeros(3)}
    study = jaxgd.compare(loss, x0, {"sgd": optax.sgd(0.05)}, **options)
    errors = X[40:] @ study.best.result.params["w"] - Y[40:]
    assert study.best.result.value == pytest.approx(2 * np.mean(errors**2) + 5)
    assert "Ranked by validation loss" in str(study)


def test_whole_numbers_act_as_in_python_and_untraceable_settings_are_looped_over(compilations):
    def repeated(power, times, halve):
        rate = 2**-power / 2 if halve else 2**-power
        return optax.chain(*[optax.scale(1.1)] * times, optax.sgd(rate))

    grid = {"power": [1, 2, 3], "times": [1, 2], "halve": [False, True]}
    with compilations() as seen:
        table = jaxgd.sweep(bowl, np.ones(3), repeated, grid, steps=1).table()
    assert len(seen) == 4
    rate = 0.5 ** table["power"] * 1.1 ** table["times"] / (1 + table["halve"])
    assert_allclose(table["value"], [descended(1, each, 1) for each in rate], rtol=1e-12)


def test_numbers_and_schedules_may_share_a_grid():
    first, second = (on_arrays(optax.constant_schedule, rate) for rate in (0.5, 0.75))
    grid = rates(0.25, first, 1, second, 1.5)
    study = jaxgd.sweep(bowl, np.ones(3), optax.sgd, grid, steps=30)
    table = study.table()
    assert_allclose(table["value"], [descended(1, each, 30) for each in (0.25, 0.5, 1, 0.75, 1.5)])
    assert len(set(table["learning_rate"])) == 5
    assert all(f"learning_rate={text} " in str(study) for text in table["learning_rate"])


def test_a_repeated_study_compiles_nothing_and_is_never_stale(compilations):
    centre = np.zeros(3)

    def values(*grid):
        study = jaxgd.sweep(
            lambda x: bowl(x - centre), np.ones(3), optax.sgd, rates(*grid), steps=1
        )
        return study.table()["value"]

    assert_allclose(values(0.1, 0.2), [descended(1, 0.1, 1), descended(1, 0.2, 1)], rtol=1e-12)
    centre += 5
    with compilations() as seen:
        found = values(0.3, 0.4)
    assert not seen
    assert_allclose(found, [descended(-4, 0.3, 1), descended(-4, 0.4, 1)], rtol=1e-12)


def test_float64_holds_after_the_callers_float32_jit_and_leaves_it_working():
    centre = np.array([1 / 3, 1 / 7, 1 / 11])

    def fun(x):
        return jnp.sum((x - jnp.asarray(centre)) ** 2)

    own = jax.jit(fun)
    before = own(jnp.zeros(3))
    study = jaxgd.sweep(fun, np.zeros(3), optax.sgd, rates(0.4, 0.5), steps=1)
    assert_allclose(study.best.result.params, centre, rtol=1e-15)
    assert jax.jit(lambda x: fun(x))(jnp.zeros(3)) == before


def test_a_model_is_a_start_and_a_function_of_a_key_makes_one():
    def make(key):
        return eqx.nn.Sequential([eqx.nn.Linear(3, "scalar", key=key), eqx.nn.Lambda(jnp.tanh)])

    def loss(model):
        return jnp.mean((jax.vmap(model)(X) - Y) ** 2)

    grid, options = rates(0.01, 0.05), {"steps": 5, "seeds": 2, "runs_at_once": 2}
    drawn = jaxgd.sweep(loss, make, optax.sgd, grid, **options).candidates[1].runs[1]
    given = jaxgd.sweep(loss, make(jax.random.key(1)), optax.sgd, grid, **options)
    assert [run.value for run in given.candidates[1].runs] == [pytest.approx(drawn.value)] * 2
    assert isinstance(drawn.result.params.layers[0].weight, jax.Array)
    assert eqx.filter_jit(loss)(drawn.result.params) == pytest.approx(drawn.value, rel=1e-5)


def test_leaves_that_pass_through_may_differ_between_seeds():
    def start(key):
        return {"x": np.zeros(2), "goal": np.int32(jax.random.key_data(key)) + 1}

    def fun(p):
        return jnp.sum((p["x"] - p["goal"]) ** 2)

    rules = {"exact": optax.sgd(0.5)}
    study = jaxgd.compare(fun, start, rules, steps=1, seeds=2, test_seeds=6)
    goals = [start(jax.random.key(seed))["goal"] for seed in range(2)]
    for name in ("x", "goal"):
        assert_array_equal([run.result.params[name] for run in study.best.runs], goals)


def test_a_mapped_setting_widens_no_parameter():
    def make(learning_rate):
        def scale(grad, _):
            assert (learning_rate * grad).dtype == jnp.bfloat16
            return -learning_rate * grad

        return optax.stateless_with_tree_map(scale)

    x0 = jnp.ones(2, jnp.bfloat16)
    study = jaxgd.sweep(lambda x: jnp.sum(x**2), x0, make, rates(0.25, 0.125), steps=2)
    assert_array_equal(study.table()["value"], [2 * 0.5**4, np.float32(jnp.bfloat16(2 * 0.75**4))])


def test_groups_are_sized_by_what_each_run_needs_for_itself(monkeypatch, on_the_cpu):
    monkeypatch.setattr(hardware, "CPU", dataclasses.replace(hardware.CPU, mapped_bytes=2**21))

    def group_sizes(fun, size):
        study = jaxgd.sweep(fun, np.ones(size), optax.sgd, rates(*np.arange(1, 9) / 99), steps=1)
        return list(Counter(id(each.runs[0]._results) for each in study.candidates).values())

    shared = np.ones((1000, 1000))
    assert group_sizes(lambda x: (2 * shared).mean() * jnp.sum(x**2), 3) == [8]
    assert group_sizes(lambda x: jnp.sum(x**2), 100_000) == [1] * 8


@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
def test_a_setting_that_the_rule_takes_only_as_a_plain_number_is_looped_over():
    def rule(rate, decay):
        weight = decay if isinstance(decay, float) else 0.0
        return optax.chain(optax.add_decayed_weights(weight), optax.sgd(rate))

    grid = {"rate": [0.1, 0.2], "decay": [0.5, 1.0]}
    with pytest.warns(RuntimeWarning, match=r"each of 2 values of decay.*decay \* schedule"):
        study = jaxgd.sweep(lambda x: x**2 / 2, jnp.ones(()), rule, grid, steps=1)
    for candidate in study.candidates:
        rate, decay = candidate.settings["rate"], candidate.settings["decay"]
        assert candidate.result.params == pytest.approx(1 - rate * (1 + decay), rel=1e-5)
