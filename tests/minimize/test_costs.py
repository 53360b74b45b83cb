"""What a call compiles and keeps, and what the host can do while it runs."""

import itertools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, minimize
from jaxgd._core.driver import Driver
from jaxgd._jax import columns, host_program, launch
from jaxgd._jax.staging import stage
from jaxgd._minimize import chunks, tester
from jaxgd._minimize.flow import StraightFlow

pytestmark = pytest.mark.usefixtures("unoptimised")

# The identity, which notes each copy of itself that is handed to XLA.
copies = []
counted_p = Primitive("counted")
counted_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(counted_p, lambda _, x: copies.append(1) or [x], cacheable=False)
ad.defjvp(counted_p, lambda tangent, _: tangent)
batching.defvectorized(counted_p)


def valleys(x, depth=100):
    x = counted_p.bind(x)
    return jnp.sum(depth * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2)


@pytest.mark.parametrize(
    ("size", "options"),
    [(2, {}), (2, {"bounds": (-5, 5)}), (300, {}), (2, {"rule": optax.sgd(0.1), "args": (1,)})],
)
def test_the_objective_is_compiled_at_most_four_times(size, options, monkeypatch):
    monkeypatch.setattr(launch, "_executables", type(launch._executables)())
    copies.clear()
    result = minimize(lambda *x: (valleys(*x), x[0]), np.zeros(size), has_aux=True, **options)
    assert result.converged and len(copies) == 4
    assert_allclose([result.params, result.aux], 1, 1e-7)


def test_a_second_problem_compiles_only_what_holds_its_objective(compilations, monkeypatch):
    monkeypatch.setattr(host_program, "LARGEST_IN_NUMPY", 2 * 302)  # as for a large problem
    with compilations() as first:
        assert minimize(valleys, np.zeros(302)).converged
    with compilations() as second:
        assert_allclose(minimize(lambda x: valleys(x - 1, 3), np.zeros(302)).params, 2, 1e-7)
    # The loop; the value; the gradient; and the two halves of a Hessian product.
    assert len(second) <= 5 < len(first)


def test_the_close_look_is_compiled_by_the_first_run_that_needs_it(compilations):
    def run(weight):
        result = minimize(lambda p, w: (p[0] - 3) ** 2 + w * p[1] ** 2, [1, 1], args=(weight,))
        assert result.converged

    run(1.0)
    with compilations() as strict:
        run(2.0)
    with compilations() as flat:
        run(0.0)
    assert flat and not strict


def test_ctrl_c_ends_a_test_at_once_and_the_bar_shows_it(monkeypatch, capsys):
    end_chunk, seen = Driver.end_chunk, []

    def watched(driver, step, **figures):
        end_chunk(driver, step, **figures)
        if "testing" in figures:
            seen.append(step)
            driver._bar.mininterval = 0
            if len(seen) == 10:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Driver, "end_chunk", watched)
    with pytest.raises(jaxgd.Interrupted) as caught:
        minimize(lambda x: (valleys(x), x), np.zeros(300), has_aux=True, progress=True)
    result = caught.value.result
    assert len(seen) == 10 and "testing=5" in capsys.readouterr().err and result.steps == seen[0]
    assert result.status == Status.INTERRUPTED and result.history.step[-1] == result.steps > 0
    assert result.value == result.history.value[-1] < 1e-6


def test_hosted_and_whole_tests_agree(monkeypatch):
    def run():
        return minimize(lambda p: (p[0] * p[1] - 2) ** 2 + 1, [0.0, 0.0])  # a saddle, then flat

    hosted = run()
    monkeypatch.setattr(tester, "HOSTED_CALLS", 0)
    whole = run()
    assert hosted.converged and whole.converged
    assert_allclose([hosted.params.prod(), whole.params.prod()], 2)


def test_the_loop_reuses_its_buffers_but_none_that_the_caller_holds(monkeypatch):
    given, seen = [], []
    monkeypatch.setattr(
        chunks, "launch", lambda *a, **k: given.append(a[2]) or launch.launch(*a, **k)
    )
    start, rule = jnp.zeros(2), optax.adam(0.1)
    options = {"tol": 0, "max_steps": 3, "record_every": 1, "callback": seen.append}
    result = minimize(valleys, start, rule, **options)
    assert given[-1].iterate.state.rule[0].mu.is_deleted()
    assert_array_equal(start, 0)
    assert [int(x.rule_state[0].count) for x in seen] == [1, 2, 3]
    assert_allclose(seen[0].params, [0.1, 0], atol=1e-5)
    minimize(valleys, result.params, rule, rule_state=result.rule_state, **options)
    assert result.rule_state[0].count == 3 and isinstance(result.params, jax.Array)


def test_an_accelerator_takes_a_rules_steps_in_groups(in_groups):
    def run():
        return minimize(lambda p: (p - 3) ** 2, 0.0, optax.sgd(0.1), tol=1e-3, record_every=3)

    grouped, _ = in_groups(run, 14)
    assert grouped.converged and grouped.steps == 39


@pytest.mark.parametrize(("size", "options"), [(2, {"tol": 0, "max_steps": 70}), (300, {})])
def test_an_accelerator_takes_a_line_search_in_groups(size, options, in_groups):
    def run():
        return minimize(lambda x: (valleys(x), x), np.zeros(size), has_aux=True, **options)

    result, evaluations = in_groups(run, 12)
    assert evaluations.max() > 1
    assert_allclose(result.params, 1)


def test_passes_of_a_straight_flow_end_where_its_loops_would():
    def step(flow, first, second, wanted):
        def count(start, end):
            return flow.while_loop(lambda x: x[0] < end, lambda x: (x[0] + 1, sum(x)), (0, start))

        total = count(1, first)[1]
        return flow.when(wanted, lambda: count(total, second)[1], -total)

    for first, second, wanted in itertools.product([0, 1, 3], [0, 1, 4], [True, False]):
        flow, passes = StraightFlow(None), 1
        total = step(flow, first, second, wanted)
        while not flow.finished:
            flow, passes = StraightFlow(flow.progress), passes + 1
            total = step(flow, first, second, wanted)
        assert total == (1 + sum(range(first)) + wanted * sum(range(second))) * (2 * wanted - 1)
        assert passes == max(first, 1) + wanted * max(second - 1, 0)
        assert not any(under_way for under_way, _ in flow.progress)


def test_a_tall_matrix_is_stored_by_columns_if_it_is_only_multiplied():
    first, second, summed = jnp.asarray(np.random.default_rng(0).normal(size=(3, 20, 2)))

    def objective(w):
        by_rows = jnp.dot(first, w) + jnp.dot(summed, w) + jnp.sum(summed)
        return jnp.dot(by_rows, second) + jnp.einsum("ij,ik->jk", first, second)[0]

    w = jnp.array([1.0, -2.0])
    turned = columns.by_columns(stage(objective, w))
    assert [x.shape for x in turned.constants] == [(2, 20), (20, 2), (2, 20)]
    assert_allclose(turned(w), objective(w), 1e-5)
    assert_allclose(jax.jacrev(turned)(w), jax.jacrev(objective)(w), 1e-5)
