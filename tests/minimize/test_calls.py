"""What surrounds the steps: input, history, callbacks, continuing and the compile cache."""

import gc
import signal
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tqdm
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, minimize, penalties, stop


def q(p):
    return jnp.sum((p - 3) ** 2)


def rosenbrock(p):
    return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2


def descend(steps, x0=0.0, fun=q, **options):
    return minimize(fun, x0, optax.sgd(0.25), tol=0, max_steps=steps, **options)


@pytest.mark.parametrize("x0", [0, 0.0, np.int64(0), jnp.int32(0), jnp.float32(0)])
def test_the_value_is_that_of_the_params_returned(x0):
    result = descend(2, x0)
    assert (result.params, result.value, result.grad_norm) == (2.25, 0.5625, 1.5)
    assert (result.status, result.steps, result.evaluations) == (Status.MAX_STEPS, 2, 3)
    assert isinstance(result.params, jax.Array) == isinstance(x0, jax.Array)
    assert descend(0, x0).history.value.tolist() == [9]


@pytest.mark.parametrize(
    ("steps", "every", "stride"),
    [(10_000, None, 1), (10_001, None, 2), (70_001, None, 8), (25, 7, 7)],
)
def test_records_are_evenly_strided_from_the_start_to_the_end(steps, every, stride):
    options = {"max_steps": steps, "record_every": every, "record_params": True}
    history = minimize(lambda p: -p, 0.0, optax.sgd(1.0), tol=0, **options).history
    assert_array_equal(history.step, [*range(0, steps, stride), steps])
    assert_array_equal(
        [history.params, -history.value, history.evaluations - 1], [history.step] * 3
    )


def test_stop_rules_join():
    assert descend(50, stop=stop.value_below(0.1) | stop.param_change(1e-9)).steps == 4
    assert descend(50, stop=stop.value_below(-1) | stop.param_change(0.5)).steps == 3
    with pytest.warns(jaxgd.ConvergenceWarning):
        descend(2, stop=stop.value_below(0.1) | stop.param_change(1e-9))
    with pytest.raises(TypeError, match=r"with \|"):
        stop.value_below(1) or stop.value_change(1)
    with pytest.raises(ValueError, match="positive"):
        stop.value_change(0)


def test_a_callback_sees_each_record_and_can_stop_the_run():
    seen = []

    def callback(result):
        seen.append((result.steps, result.status, result.history.step[-1]))
        return result.steps >= 6

    result = descend(100, record_every=3, callback=callback)
    assert seen == [(3, None, 3), (6, None, 6)]
    assert (result.status, result.steps) == (Status.STOPPED, 6)
    for number in (17, np.float32(1), jnp.float32(1)):
        assert descend(9, record_every=3, callback=lambda _, x=number: x).steps == 9


def test_ctrl_c_hands_back_the_run_so_far():
    with pytest.raises(jaxgd.Interrupted) as caught:
        descend(100, record_every=2, callback=lambda _: signal.raise_signal(signal.SIGINT))
    result = caught.value.result
    assert (result.status, result.steps, result.params) == (Status.INTERRUPTED, 2, 2.25)


@pytest.mark.parametrize(
    ("solve", "options", "style"),
    [
        (minimize, {}, "success"),
        (minimize, {"max_steps": 2}, "danger"),
        (minimize, {"max_steps": 2, "tol": 0}, "success"),
        (minimize, {"callback": lambda _: True, "record_every": 1}, "success"),
        (jaxgd.least_squares, {}, "success"),
        (jaxgd.least_squares, {"max_steps": 2}, "danger"),
    ],
)
def test_a_notebooks_bar_is_green_unless_the_run_falls_short(
    solve, options, style, monkeypatch, unoptimised
):
    widget = types.SimpleNamespace(bar_style="")

    class NotebookBar(tqdm.tqdm):
        container = types.SimpleNamespace(children=["the label", widget, "the figures"])

    monkeypatch.setattr("tqdm.auto.tqdm", NotebookBar)
    fun = rosenbrock if solve is minimize else lambda p: (10 * (p[1] - p[0] ** 2), 1 - p[0])
    with warnings.catch_warnings(action="ignore", category=jaxgd.ConvergenceWarning):
        solve(fun, [-1.2, 1.0], progress=True, **options)
    assert widget.bar_style == style


@pytest.mark.parametrize("rule", [optax.adam(0.1), optax.contrib.schedule_free_adamw(0.1), None])
def test_a_run_continues_from_its_result(rule, unoptimised):
    def run(x0, steps, state=None):
        return minimize(rosenbrock, x0, rule, tol=0, max_steps=steps, rule_state=state)

    first = run([-1.2, 1.0], 6)
    assert_allclose(run(first.params, 6, first.rule_state).params, run([-1.2, 1.0], 12).params)


def test_tol_zero_takes_every_step_without_more_evaluations(unoptimised):
    result = minimize(rosenbrock, [-1.2, 1.0], tol=0, max_steps=500)
    assert (result.status, result.steps) == (Status.MAX_STEPS, 500)
    assert abs(result.params - 1).max() < 1e-9 and result.evaluations < 100


def test_a_repeated_call_compiles_nothing_and_is_never_stale(compilations):
    target = np.array([3.0])

    def run(steps):
        return minimize(lambda p: jnp.sum((p - target) ** 2), 0.0, optax.adam(0.1), max_steps=steps)

    assert_allclose(run(1000).params, 3)
    target[0] = 7
    gc.collect()
    arrays = len(jax.live_arrays())
    with compilations() as seen:
        assert_allclose(run(10**7).params, 7)
    gc.collect()
    assert not seen and len(jax.live_arrays()) == arrays


def test_edited_args_and_jitted_losses_are_read_afresh():
    data, copies = np.array([3.0]), []
    for value in (3, 7):
        data[0] = value
        assert descend(60, fun=lambda p, t: jnp.sum((p - t) ** 2), args=(data,)).params == value
        copies.append(data.copy())
        jitted = jax.jit(lambda p: jnp.sum((p - copies[-1]) ** 2))
        assert descend(60, fun=jitted).params == value


@pytest.mark.parametrize("product", [lambda X, b: X @ b, lambda X, b: b @ X.T, jax.jit(jnp.dot)])
@pytest.mark.parametrize("rows", [40, 3000])
def test_a_tall_matrix_gives_the_steps_of_a_numpy_loop(product, rows):
    random = np.random.default_rng(0)
    X, y, b = random.normal(size=(rows, 3)), random.normal(size=rows), np.zeros(3)

    def fun(b, X):
        return jnp.mean((product(X, b) - y) ** 2) + (y @ X) @ b / rows

    result = descend(5, b, fun, args=(X,))
    for _ in range(5):
        b = b - 0.25 * (2 * (X @ b - y) + y) @ X / rows
    assert_allclose(result.params, b)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"fun": lambda p: p}, ValueError, r"scalar, got an array of shape \(2,\)"),
        ({"fun": lambda p: (q(p), 1)}, TypeError, "has_aux=True"),
        ({"has_aux": True}, TypeError, r"\(value, aux\)"),
        ({"x0": [0.0, np.nan]}, ValueError, "x0 is not finite"),
        ({"x0": [0.0, np.inf], "bounds": (0, 1)}, ValueError, "x0 is not finite"),
        ({"x0": []}, ValueError, "no numbers"),
        ({"fun": lambda p: jnp.log(p[0])}, ValueError, "value at x0 is not finite"),
        ({"fun": lambda p: jnp.linalg.norm(p) + q(p)}, ValueError, "gradient at x0 is not finite"),
        ({"rule": optax.adam}, TypeError, "call it first"),
        ({"rule": jaxgd.rules.kl_shampoo}, TypeError, "Only train and studies supply the steps"),
        ({"args": np.ones(2)}, TypeError, "args must be a tuple"),
        ({"max_steps": -1}, ValueError, "max_steps"),
        ({"tol": -1}, ValueError, "tol must be finite"),
        ({"tol": "1e-3"}, TypeError, "tol must be a number"),
        ({"stop": 1e-3}, TypeError, "jaxgd.stop"),
        ({"stop": stop.Stop(lambda _, after: after.params > 1)}, TypeError, "one boolean"),
        ({"adjoint": "forward"}, ValueError, "'implicit'"),
        ({"record_every": 0}, ValueError, "record_every"),
        ({"penalty": 0.1}, TypeError, "jaxgd.penalties"),
        ({"bounds": (1, 0)}, ValueError, "lower 1 and upper 0"),
        ({"bounds": (np.ma.masked_equal([0, -99], -99), 1)}, ValueError, "masked"),
        ({"bounds": (np.nan, 0)}, ValueError, "lower nan"),
        ({"bounds": (np.zeros(3), None)}, ValueError, r"bounds\[0\] must fit"),
        ({"bounds": [(0, 1), (2, 3)]}, TypeError, "SciPy's list of pairs"),
        ({"bounds": (0, 1), "penalty": penalties.group_l1(1, 0)}, ValueError, "bounds go only"),
        ({"penalty": (q, lambda p, t: p[0])}, ValueError, "prox must return a tree like x0"),
        ({"rule_state": optax.adam(1).init(np.zeros(2))}, ValueError, "does not belong"),
        (
            {"x0": np.zeros(10**6), "max_steps": 10**6, "record_every": 1, "record_params": True},
            ValueError,
            r"record_params would take 8,000\.\d GB",
        ),
    ],
)
def test_bad_input_is_named_before_any_step(changes, error, words):
    call = {"fun": q, "x0": np.zeros(2), "rule": optax.sgd(0.1), "tol": 0} | changes
    with pytest.raises(error, match=words):
        minimize(**call)


@pytest.mark.parametrize("tol", [1e-4, None])
def test_a_nan_gradient_is_seen_among_many_parameters(tol):
    with pytest.raises(ValueError, match="gradient at x0 is not finite"):
        minimize(lambda p: jnp.linalg.norm(p) + q(p), jnp.zeros(5000), optax.sgd(0.1), tol=tol)


def test_a_nan_gradient_is_seen_among_many_runs():
    def status(x0):
        return minimize(lambda p: jnp.linalg.norm(p) + q(p), x0, optax.sgd(0.1), tol=1e-3).status

    found = jax.jit(jax.vmap(status))(jnp.ones((100, 50)).at[7].set(0))
    assert_array_equal(found, np.where(np.arange(100) == 7, Status.DIVERGED, Status.CONVERGED))
