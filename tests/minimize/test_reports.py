"""What a fit tells its caller: errors when they are read, a table, a printed result and a log."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import least_squares, minimize
from jaxgd._minimize import covariance

pytestmark = pytest.mark.usefixtures("unoptimised")

T = np.linspace(0, 4, 9)
Y = 1 + 2 * T + np.random.default_rng(0).normal(size=9)
LINE = scipy.stats.linregress(T, Y)
ERRORS = [LINE.intercept_stderr, LINE.stderr]


def line(p):
    return p["a"] + p["b"] * T - Y


def test_errors_are_computed_once_and_only_when_read(monkeypatch):
    calls, launch = [], covariance.launch_hosted
    monkeypatch.setattr(
        covariance, "launch_hosted", lambda *a, **k: calls.append(1) or launch(*a, **k)
    )
    fit = least_squares(line, {"a": 0.0, "b": 0.0}, callback=lambda _: None)
    assert f"b = {LINE.slope:.7g}" in repr(fit) and not calls
    read_inside = jax.jit(lambda x: x * fit.standard_errors["b"])(1.0)
    assert_allclose(read_inside, LINE.stderr, 1e-6)
    assert fit.covariance.dtype == np.float64 and calls == [1]
    assert_allclose(np.diag(fit.covariance) ** 0.5, ERRORS)


def saved(fit, folder):
    fit.save(folder / "fit.safetensors")
    return jaxgd.load(folder / "fit.safetensors")


@pytest.mark.parametrize(
    "carry",
    [
        lambda fit, _: pickle.loads(pickle.dumps(fit)),
        lambda fit, _: copy.deepcopy(fit),
        lambda fit, _: jax.tree.map(np.array, fit),
        saved,
    ],
)
def test_unread_errors_travel_with_a_result_and_give_students_intervals(carry, tmp_path):
    table = carry(least_squares(line, {"a": 0.0, "b": 0.0}), tmp_path).summary(level=0.9)
    assert "7 degrees of freedom" in table
    name, *numbers = table.splitlines()[3].split()
    interval = scipy.stats.t.interval(0.9, 7, LINE.slope, LINE.stderr)
    assert name == "b"
    assert_allclose(np.float64(numbers), [LINE.slope, LINE.stderr, *interval], 1e-3)


@pytest.mark.parametrize("reader", ["closure", "jit", "rule"])
def test_errors_are_those_of_the_data_as_they_were_at_the_fit(reader):
    t = T.copy()

    def residuals(p):
        return p[0] + p[1] * t - Y

    if reader == "rule":
        plain, residuals = residuals, jax.custom_jvp(residuals)
        residuals.defjvp(lambda p, dp: (plain(*p), dp[0][0] + dp[0][1] * t))
    fit = least_squares(jax.jit(residuals) if reader == "jit" else residuals, np.zeros(2))
    t *= 100
    fit.params[:] = 0
    assert_allclose(fit.standard_errors, ERRORS)


def test_many_parameters_are_not_printed():
    assert "params[" not in repr(minimize(lambda p: p @ p, np.ones(13), optax.sgd(0.5), tol=1e-9))


def test_the_log_has_each_record_and_the_last_step():
    def fun(p):
        return p @ p, {"loss": p[0], "first": p[0]}

    rule = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0.0, 10))
    rows, options = {}, {"has_aux": True, "tol": 0, "max_steps": 7, "record_every": 3}
    history = minimize(fun, np.ones(2), rule, log=rows.__setitem__, **options).history
    assert list(rows) == [3, 6, 7] and set(history.metrics) == {"first", "loss"}
    logged = {name: [row[name] for row in rows.values()] for name in rows[3]}
    assert_array_equal(
        [logged["loss"], logged["grad_norm"]], [history.value[1:], history.grad_norm[1:]]
    )
    assert_array_equal([logged["first"], logged["aux/loss"]], [history.metrics["first"][1:]] * 2)
    assert_allclose(logged["learning_rate"], [0.08, 0.05, 0.04], 1e-6)
    assert all(type(x) is float for x in rows[3].values()) and np.all(
        np.diff(logged["seconds"]) >= 0
    )


def test_a_fit_logs_too_and_an_error_in_the_log_keeps_it():
    def log(step, scalars):
        raise OSError(f"the disk is full at {scalars['loss']!r}")

    with pytest.raises(OSError, match="the disk is full") as caught:
        least_squares(line, {"a": 0.0, "b": 0.0}, log=log)
    assert repr(float(caught.value.result.history.value[1])) in str(caught.value)
    with pytest.raises(TypeError, match=r"log\(step, scalars\)"):
        least_squares(line, {"a": 0.0, "b": 0.0}, log=lambda step: None)
    with pytest.raises(ValueError, match="log needs the host"):
        jax.jit(lambda x: minimize(jnp.square, x, log=log))(1.0)
