"""An error at a trial point is a bad point, and any other error keeps the run so far."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, least_squares, minimize, penalties

pytestmark = pytest.mark.usefixtures("unoptimised")


class Guard:
    """Raises from compiled code if `wrong` is true, and counts how often."""

    def __init__(self):
        self.raised, self.broken = 0, False

    def __call__(self, x, wrong):
        return x + jax.pure_callback(self._check, jax.ShapeDtypeStruct((), np.int8), wrong)

    def _check(self, wrong):
        if wrong or self.broken:
            self.raised += 1
            raise ArithmeticError("outside the model's range")
        return np.int8(0)


def barrier(guard):
    """Least at 0.01, and far from there so nearly straight that a search overshoots zero."""
    return lambda p: jnp.sum(p - 0.01 * jnp.log(guard(p, jnp.any(p <= 0))))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.01),
        ({"penalty": penalties.l1(1.0)}, 0.005),
        ({"constraints": jaxgd.Constraint(jnp.sum, upper=0.01)}, 0.005),
        ({"rule": optax.lbfgs(), "tol": 1e-9}, 0.01),
    ],
    ids=["bfgs", "fista", "constrained", "optax"],
)
def test_a_step_backs_away_from_a_point_that_raises(options, expected, caplog):
    guard = Guard()
    result = minimize(barrier(guard), np.array([3.0, 5.0]), **options)
    assert result.converged and guard.raised and not caplog.records
    assert_allclose(result.params, expected, 1e-6)
    assert_array_equal(result.history.step, np.arange(result.steps + 1))


def test_a_fit_that_raises_takes_the_steps_of_one_that_gives_nan():
    guard, y = Guard(), np.log([0.01, 0.02, 0.04])
    raising = least_squares(lambda p: jnp.log(guard(p, p <= 0)) - y, 5.0)
    quiet = least_squares(lambda p: jnp.log(p) - y, 5.0)
    assert raising.converged and guard.raised
    assert_allclose([raising.params, raising.standard_errors], [0.02, quiet.standard_errors])
    assert_allclose(raising.history.value[:5], quiet.history.value[:5])


def test_equinoxs_check_may_fail_in_float32_and_with_aux():
    equinox = pytest.importorskip("equinox")

    def fun(p):
        p = equinox.error_if(p, p <= 0, "p must be positive")
        return jnp.sum(p - 0.01 * jnp.log(p)), {"large": jnp.sum(p > 1)}

    result = minimize(fun, jnp.array([3.0, 5.0]), has_aux=True)
    assert result.converged and result.history.metrics["large"][0] == 2
    assert_allclose(result.params, 0.01, 1e-4)


def test_a_probe_that_raises_hides_no_way_down_from_the_others():
    guard = Guard()

    def inflection(p):  # no derivative at the start shows that it falls for p[1] > 0
        p = guard(p, p[1] < -1e-6)
        return (p[0] - 1) ** 2 - p[1] ** 3 + p[1] ** 4

    result = minimize(inflection, np.array([1.0, 0.0]))
    assert result.converged and guard.raised
    assert_allclose(result.params, [1, 0.75])


def test_a_run_that_errors_block_quotes_them():
    guard = Guard()
    with pytest.warns(jaxgd.ConvergenceWarning, match="ArithmeticError: outside the model's range"):
        result = minimize(lambda p: (guard(p, p < 1) + 1) ** 2, 3.0)
    assert result.status == Status.STALLED
    assert_allclose(result.params, 1, 1e-3)


def test_an_error_at_the_start_is_raised():
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside the model's range"):
        minimize(barrier(Guard()), np.array([3.0, -5.0]))


def test_an_error_where_a_rule_has_stepped_keeps_every_step_before_it():
    guard = Guard()
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside the model's range") as caught:
        minimize(lambda p: guard(p, p < 0), 20.5, optax.sgd(1.0), tol=0)
    result = caught.value.result
    assert (result.status, result.steps, result.params) == (Status.INTERRUPTED, 20, 0.5)
    assert_array_equal(result.history.value, 20.5 - np.arange(21))


def test_an_objective_that_breaks_for_good_raises_with_the_run_so_far():
    guard = Guard()

    def callback(so_far):
        guard.broken = so_far.steps == 2

    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        minimize(barrier(guard), np.array([3.0, 5.0]), callback=callback, record_every=1)
    result = caught.value.result
    assert result.steps == 2 and result.value < result.history.value[0]


def test_an_error_in_the_callback_keeps_the_fit_so_far():
    def callback(so_far):
        if so_far.steps == 2:
            raise OSError("the disk is full")

    y = np.log([0.01, 0.02, 0.04])
    with pytest.raises(OSError, match="the disk is full") as caught:
        least_squares(lambda p: jnp.log(p) - y, 5.0, callback=callback, record_every=1)
    assert caught.value.result.steps == 2 and np.isfinite(caught.value.result.standard_errors)
    assert "first 2 steps" in caught.value.__notes__[0]
