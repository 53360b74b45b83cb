"""`constraints=`, against closed forms and SciPy's SLSQP."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import Constraint, ConvergenceWarning, Status, minimize, penalties

pytestmark = pytest.mark.usefixtures("unoptimised")


def nearest_in_a_shell(target, inner, outer, start, units=1.0, factor=1.0, size=1.0, **options):
    """The point nearest to `target` whose squared length lies between the two limits."""
    shell = Constraint(
        lambda p, _, units, __, size: size * jnp.sum((p / units) ** 2), size * inner, size * outer
    )
    return minimize(
        lambda p, target, units, factor, _: factor * jnp.sum((p / units - target) ** 2),
        start * units,
        args=(target, units, factor, size),
        constraints=shell,
        **options,
    )


@pytest.mark.parametrize(
    ("dtype", "decades", "rtol"), [(np.float64, 8, 1e-7), (np.float32, 2, 3e-4)]
)
def test_each_side_and_an_equality_at_any_scale_from_an_infeasible_start(dtype, decades, rtol):
    random, target = np.random.default_rng(0), dtype([2, -1, 2])
    for inner, outer, radius in [(0, 4, 2), (16, 25, 4), (1, 1, 1), (49, 49, 7), (1, 16, 3)] * 3:
        factor, size, *units = dtype(10 ** random.uniform(-decades, decades, 5))
        start = dtype(random.normal(size=3) * 10 ** random.uniform(-1, 2))
        result = nearest_in_a_shell(target, inner, outer, start, dtype(units), factor, size)
        assert result.converged and result.violation <= rtol * size * outer
        assert_allclose(result.params / dtype(units), target * radius / 3, rtol)
        assert_allclose(result.value / factor, (radius - 3) ** 2, 10 * rtol, rtol**2)
        assert_allclose(result.multipliers[0] * size / factor, 1 - 3 / radius, 100 * rtol)


@pytest.mark.parametrize("size", np.float32([1e-28, 1e-19, 1e19, 1e28]))
def test_a_constraint_whose_square_leaves_the_range_of_float32(size):
    target, start, units = np.float32([[2, -1, 2], [1, 0.5, 0.7], [1, 1, 1]])
    result = nearest_in_a_shell(target, 16, 25, start, units, units[0], size)
    assert result.converged
    assert_allclose(result.params, target * 4 / 3, 3e-4)
    assert_allclose(result.multipliers[0] * size, 1 / 4, 1e-2)


def from_near_the_origin(target, inner, outer, **options):
    start, units = np.array([[1, 0.5, 0.7], [1, 1, 1]], target.dtype)
    return nearest_in_a_shell(target, inner, outer, start, units, *units[:2], **options)


@pytest.mark.parametrize(
    ("dtype", "radius", "rtol"),
    [(np.float64, 1e5, 1e-7), (np.float64, 1e15, 1e-7), (np.float32, 1e6, 3e-4)],
)
def test_a_feasible_set_far_beyond_the_start_is_reached(dtype, radius, rtol):
    target = dtype([2, -1, 2]) * radius / 6
    for outer in (radius**2, np.inf):
        result = from_near_the_origin(target, radius**2, outer)
        assert result.converged
        assert_allclose(result.params, 2 * target, rtol)
        assert_allclose(result.multipliers[0], 0.5, 100 * rtol)


def test_float32_multipliers_keep_their_digits_however_far_the_start_was():
    for radius in np.float32(10 ** np.arange(1, 9, 0.5)):
        result = from_near_the_origin(np.float32([2, -1, 2]) * radius / 6, radius**2, np.inf)
        assert result.converged
        assert_allclose(result.multipliers[0], 0.5, 1e-3)


def test_a_round_that_ends_a_long_journey_does_not_give_the_multipliers():
    for side in np.float32([1e13, 1e14]):
        plane = Constraint(lambda p: p[0] + p[1], side)
        result = minimize(lambda p: jnp.sum((p - 1) ** 2), jnp.zeros(2), constraints=plane)
        assert result.converged
        assert_allclose(result.multipliers[0], side, 1e-3)


def test_a_value_that_must_rise_to_meet_a_constraint_has_not_diverged():
    for steps in range(1, 16):
        with pytest.warns(ConvergenceWarning, match="No minimum was reached"):
            from_near_the_origin(np.array([2.0, -1, 2]), 1e18, np.inf, max_steps=steps)


def test_a_run_that_ends_early_names_its_violation_and_only_remedies_that_it_can_take():
    with pytest.warns(ConvergenceWarning, match=r"infeasible: it misses constraints\[0\]"):
        result = from_near_the_origin(np.array([2.0, -1, 2]), 1e18, np.inf, max_steps=2)
    assert result.status == Status.MAX_STEPS and "rule" not in result.message
    assert "infeasible" not in from_near_the_origin(np.array([2.0, -1, 2]), 16, 25).message


def test_an_accelerator_takes_each_rounds_steps_in_groups(in_groups):
    result, _ = in_groups(lambda: from_near_the_origin(np.array([2.0, -1, 2]), 16, 25), 6)
    assert result.converged


def test_equalities_inequalities_and_bounds_together_match_slsqp():
    def cost(x):
        return x[0] * x[3] * x[:3].sum() + x[2]

    product, length = (lambda x: x[0] * x[1] * x[2] * x[3]), (lambda x: x @ x)
    constraints = [Constraint(product, lower=25), Constraint(length, 40, 40)]
    result = minimize(cost, [1, 5, 5, 1], bounds=(1, 5), constraints=constraints)
    limits = [
        scipy.optimize.NonlinearConstraint(*x) for x in [(product, 25, np.inf), (length, 40, 40)]
    ]
    exact = scipy.optimize.minimize(
        cost, [1, 5, 5, 1], bounds=[(1, 5)] * 4, constraints=limits, tol=1e-12
    )
    assert result.converged and result.history.value[-1] == result.value
    assert_allclose([*result.params, result.value], [*exact.x, exact.fun], 1e-6)


def test_constraints_that_cost_nothing_converge_with_no_multiplier():
    random, A = np.random.default_rng(0), np.array([[1, 3, 0, 0], [0, 1, 1, -2.0]])
    met_anyway = Constraint(lambda x: A @ x - A.sum(1), 0, 0)
    for start in 3 * random.normal(size=(25, 4)):
        result = minimize(
            lambda x: jnp.sum(jnp.diff(x) ** 2) + (x[0] - 1) ** 2, start, constraints=met_anyway
        )
        assert result.converged
        assert_allclose([*result.params - 1, *result.multipliers[0]], 0, atol=1e-8)


@pytest.mark.parametrize(
    ("dtype", "offset"), [(np.float64, 1.7e9), (np.float32, 3e3), (np.float32, 1e4)]
)
def test_a_large_offset_loosens_no_constraint(dtype, offset):
    def run(start, lower, upper):
        apart = Constraint(lambda p, _: jnp.full(2, p[1] - p[0]), lower, upper)
        x0, args = np.full(2, start, dtype), (dtype(offset),)
        return minimize(lambda p, c: jnp.sum((p - c) ** 2), x0, args=args, constraints=apart)

    rounding = 30 * np.spacing(dtype(offset))
    for start in (0, offset):
        for upper in (1, np.inf):
            result = run(start, [1, None], [upper, None])
            assert result.converged
            assert_allclose(result.params - offset, [-0.5, 0.5], atol=rounding)
            # A multiplier is a weight times a gap, so it magnifies that rounding.
            assert_allclose(result.multipliers[0], [1, 0], atol=max(3 * rounding, 1e-3))
        with pytest.warns(ConvergenceWarning, match="infeasible"):
            run(start, [1, None], [None, 0.8])


def test_a_run_that_slides_into_an_infeasible_pocket_tries_again():
    def cost(x):
        return (x[0] - 1) * (x[0] - 2) * (x[0] - 3) + x[2]

    cone = Constraint(lambda x: jnp.array([x[2] ** 2 - x[1] ** 2 - x[0] ** 2, x @ x - 4]), 0)
    result = minimize(cost, [0, 0, 3], bounds=(0, 5), constraints=cone)
    assert result.converged
    assert_allclose(result.params, [0, 2**0.5, 2**0.5], 1e-7)


def test_a_large_linear_programme_matches_scipy():
    random = np.random.default_rng(0)
    A, cost = random.uniform(size=(20, 300)), -random.uniform(size=300)
    limit = Constraint(lambda x: A @ x, upper=np.full(20, 10))
    result = minimize(lambda x: cost @ x, np.zeros(300), bounds=(0, 1), constraints=limit)
    exact = scipy.optimize.linprog(cost, A, np.full(20, 10), bounds=(0, 1))
    assert result.converged
    assert_allclose(result.value, exact.fun, 1e-7)
    assert_allclose(result.multipliers[0], exact.ineqlin.marginals, atol=1e-5)


def test_a_lasso_whose_slopes_sum_to_zero():
    target, balanced = np.array([3, -1.5, 0.2]), Constraint(jnp.sum, 0, 0)
    result = minimize(
        lambda p: jnp.sum((p - target) ** 2) / 2,
        np.zeros(3),
        penalty=penalties.l1(1.0),
        constraints=balanced,
    )
    assert result.converged and result.params[2] == 0
    assert_allclose([*result.params[:2], result.multipliers[0]], [1.25, -1.25, -0.75], 1e-6)


def test_an_objective_that_outruns_its_weights_is_brought_back_and_no_minimum_is_named():
    def box(lower, upper):
        limits = Constraint(lambda p: p, lower, upper)
        return minimize(lambda p: -(jnp.prod(p) ** 3), np.full(3, 10.0), constraints=limits)

    result = box(0, np.array([1, 20, 30]))
    assert result.converged
    assert_allclose(result.params, [1, 20, 30], 1e-7)
    with pytest.warns(ConvergenceWarning):
        assert not box(0, np.array([1, 2, np.inf])).converged


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_fall_without_limit_along_a_constraint_diverges(dtype):
    def run(cost, row, lower, upper):
        limit = Constraint(lambda p, _, row: row @ p, lower, upper)
        args = dtype(cost), dtype(row)
        return minimize(
            lambda p, cost, _: cost @ p, np.zeros(2, dtype), args=args, constraints=limit
        )

    for case in ([-1, 0], [1, -1], None, 1), ([-1, 0], [1, -1], 1, 1), ([-1, -1], [1, -1e3], -2, 2):
        with pytest.warns(ConvergenceWarning, match="no minimum"):
            result = run(*case)
        assert result.status == Status.DIVERGED and result.steps < 1000
    far_but_limited = run([-1, -1], [1, 1], None, 1e9)
    assert far_but_limited.converged
    assert_allclose(far_but_limited.value, -1e9, 1e-5)


def test_an_infeasible_problem_names_its_worst_constraint():
    constraints = [
        Constraint(lambda p: p[0] - p[1], upper=9),
        Constraint(lambda p: jnp.array([p[0], p.sum()]), lower=[0, 5]),
    ]
    with pytest.warns(ConvergenceWarning, match=r"infeasible.*constraints\[1\], entry 1, by 3"):
        result = minimize(lambda p: p @ p, np.zeros(2), bounds=(0, 1), constraints=constraints)
    assert (result.status, result.violation) == (Status.STALLED, 3)


def test_each_lane_has_its_own_status_and_the_gradients_of_its_closed_form(jit):
    def found(target, limit, floor):
        result = nearest_in_a_shell(target, floor, limit, jnp.ones(3), bounds=(-9, 9))
        return (result.params, result.value, result.multipliers[0]), result

    def exact(target, limit):
        length = jnp.linalg.norm(target)
        radius = jnp.minimum(jnp.sqrt(limit), length)
        return target * radius / length, (length - radius) ** 2, 1 - length / radius

    target, (limits, floors) = (
        np.float32([2, -1, 2]),
        np.float32([[1, 4, 25, 999], [-1, -1, -1, 900]]),
    )
    slopes = jax.jacrev(found, (0, 1), has_aux=True)
    ours, lanes = jax.device_get(jit(jax.vmap(slopes, (None, 0, 0)))(target, limits, floors))
    theirs = jit(jax.vmap(jax.jacrev(exact, (0, 1)), (None, 0)))(target, limits[:3])
    jax.tree.map(lambda a, b: assert_allclose(a[:3], b, atol=2e-3), ours, theirs)
    assert_array_equal(lanes.status, [Status.CONVERGED] * 3 + [Status.STALLED])
    assert_allclose(lanes.multipliers[0][:3], [-2, -0.5, 0], atol=1e-3)
    assert "constraints[0]" in lanes.message[3]


@pytest.mark.parametrize(
    ("constraints", "error", "words"),
    [
        ({"type": "eq", "fun": jnp.sum}, TypeError, "jaxgd.Constraint"),
        (
            Constraint(lambda p: jnp.log(p - 1), 0),
            ValueError,
            r"constraints\[0\] at x0 is not finite",
        ),
        (Constraint(lambda p: p[:0], 0), ValueError, "empty"),
        (Constraint(lambda p: p > 0, 0), TypeError, "dtype bool"),
        (Constraint(lambda p: (p, p[0]), 0), TypeError, "one array"),
        (
            Constraint(lambda p: p, np.zeros(3)),
            ValueError,
            r"lower side .* shape \(2,\), got \(3,\)",
        ),
        ([Constraint(jnp.sum, 0), Constraint(jnp.sum, 2, 1)], ValueError, r"\[1\] leave no room"),
        (Constraint(lambda p: p, np.ma.masked_equal([0, -99], -99)), ValueError, "mask"),
        (Constraint(jnp.sum, np.nan), ValueError, "lower nan"),
    ],
)
def test_bad_constraints_are_named(constraints, error, words):
    with pytest.raises(error, match=words):
        minimize(lambda p: p @ p, np.zeros(2), constraints=constraints)


def test_what_constraints_cannot_go_with_is_refused():
    with pytest.raises(ValueError, match="needs lower, upper or both"):
        Constraint(jnp.sum)
    with pytest.raises(TypeError, match="sides must be numbers"):
        Constraint(jnp.sum, jnp.prod)
    for options in ({"rule": optax.sgd(0.1)}, {"tol": 0}):
        with pytest.raises(ValueError, match="cannot be used with"):
            minimize(lambda p: p @ p, np.zeros(2), constraints=Constraint(jnp.sum, 1), **options)
