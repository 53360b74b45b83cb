"""`least_squares`, against SciPy's `curve_fit` and `least_squares`, and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import ConvergenceWarning, Status, least_squares

pytestmark = pytest.mark.usefixtures("unoptimised")

T = np.linspace(0, 4, 40)


def curve(t, a, b, c, xp=np):
    return a * xp.exp(-b * t) + c


def misfit(p, y, units=1.0):
    return curve(T, *(p / units), xp=jnp) - y


def observed(seed):
    random = np.random.default_rng(seed)
    return curve(T, *random.uniform(0.5, 2, 3)) + 0.05 * random.normal(size=T.size)


def by_scipy(y, **options):
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "jac": "3-point", "method": "trf"}
    return scipy.optimize.curve_fit(curve, T, y, np.ones(3), **tight, **options)


@pytest.mark.parametrize(
    ("dtype", "decades", "rtol"), [(np.float64, 9, 1e-6), (np.float32, 3, 1e-3)]
)
def test_a_fit_and_its_covariance_match_curve_fit_in_any_units(dtype, decades, rtol):
    for seed in range(6):
        y, units = observed(seed), 10 ** np.random.default_rng(seed).uniform(-decades, decades, 3)
        params, covariance = by_scipy(y)
        result = least_squares(misfit, dtype(units), args=(dtype(y), dtype(units)))
        assert result.converged and result.steps < 30
        assert_allclose(result.value, np.sum((curve(T, *params) - y) ** 2), rtol)
        assert_allclose(result.params / units, params, rtol)
        assert_allclose(result.covariance / np.outer(units, units), covariance, 10 * rtol, 1e-9)
        assert_allclose(result.standard_errors**2, np.diag(result.covariance), 1e-6)


def test_an_accelerator_damps_in_groups(in_groups):
    args = observed(0), np.ones(3)
    result, evaluations = in_groups(lambda: least_squares(misfit, [1.0, 9, 0], args=args), 6)
    assert result.converged and evaluations.max() > 3 + 1


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
def test_a_robust_loss_within_bounds_matches_scipy(loss):
    for seed, upper in enumerate([np.inf, 0.4, 1.0]):
        y, start = observed(seed) + 3 * (np.arange(T.size) % 9 == 4), np.full(3, 0.3)
        options = {"loss": loss, "bounds": (0, np.array([9, 9, upper]))}
        result = least_squares(misfit, start, args=(y,), scale=0.1, **options)
        exact = scipy.optimize.least_squares(
            lambda p, y=y: curve(T, *p) - y, start, f_scale=0.1, xtol=1e-15, ftol=None, **options
        )
        assert result.converged
        assert_allclose([*result.params, result.value], [*exact.x, 2 * exact.cost], 1e-5)


def test_what_the_data_do_not_determine_has_an_infinite_error_and_what_is_fixed_has_none():
    y = observed(0)

    def residuals(p, rows):
        fitted = (p["a"] * p["twin"]) * jnp.exp(-p["b"] * T) + p["c"] + p["fixed"]
        return {"early": (fitted - y)[:2], "late": (fitted - y)[2:rows]}

    start = {"a": 1.0, "twin": 2.0, "b": 1.0, "c": 1.0, "unused": 1.0, "fixed": 0.0}
    low, high = (dict.fromkeys(start, side) | {"fixed": 0.0} for side in (-9.0, 9.0))
    result = least_squares(residuals, start, args=(40,), bounds=(low, high))
    errors, exact = result.standard_errors, np.sqrt(np.diag(by_scipy(y)[1]))
    assert result.converged and errors["fixed"] == 0
    assert errors["a"] == errors["twin"] == errors["unused"] == np.inf
    assert_allclose([errors["b"], errors["c"]], exact[1:], 1e-5)


@pytest.mark.parametrize("kept", [4, 9, 30])
def test_masked_residuals_are_no_observations(kept):
    y, mask = observed(1), np.isin(np.arange(T.size), np.linspace(0, T.size - 1, kept).round())
    y[~mask] = np.nan
    result = least_squares(
        lambda p, y, m: jnp.where(m, misfit(p, y), 0), np.ones(3), args=(y, mask)
    )
    exact = scipy.optimize.curve_fit(curve, T[mask], y[mask], result.params)[1]
    assert_allclose(result.covariance, exact, 1e-4)


def test_a_residual_counts_if_it_is_not_zero_or_if_a_parameter_moves_it():
    # The first is met exactly, and nothing moves the second. So three degrees of freedom are left.
    result = least_squares(lambda p: jnp.array([p[0] - 1, 2, p[1] - 1, p[1], p[1] + 1, 0]), [1, 1])
    assert_allclose(result.standard_errors, np.sqrt(6 / 3 * np.array([1, 1 / 3])))


@pytest.mark.parametrize("offset", [None, 0.7])
@pytest.mark.parametrize("absolute", [True, False])
def test_known_sigmas_give_the_errors_of_curve_fit(offset, absolute):
    y, sigma = observed(2), np.linspace(0.02, 0.3, T.size)
    lower, upper, free = np.full(3, -np.inf), np.full(3, np.inf), 3
    if offset is not None:
        lower[2], upper[2], free = offset, offset, 2
    result = least_squares(
        lambda p, y: misfit(p, y) / sigma,
        np.ones(3),
        args=(y,),
        bounds=(lower, upper),
        absolute_sigma=absolute,
    )
    exact = scipy.optimize.curve_fit(
        lambda t, a, b, c=offset: curve(t, a, b, c), T, y, result.params[:free], sigma, absolute
    )[1]
    assert_allclose(result.covariance, np.pad(exact, (0, 3 - free)), 1e-4)
    assert_allclose(result.standard_errors**2, np.diag(result.covariance))


def test_known_sigmas_need_no_residual_to_spare():
    result = least_squares(lambda p: (p - 3) / np.array([0.5, 2]), [0, 0], absolute_sigma=True)
    assert_allclose(result.standard_errors, [0.5, 2])


@pytest.mark.parametrize("units", [[1, 1e22, 1], [1e-24, 1, 1], [1e25, 1e-22, 1e-25]])
def test_float32_holds_an_error_whose_square_it_cannot_hold(units):
    y, units = observed(0), np.float32(units)
    result = least_squares(misfit, units, args=(np.float32(y), units))
    assert result.converged and result.standard_errors.dtype == np.float32
    assert_allclose(result.standard_errors / units, np.diag(by_scipy(y)[1]) ** 0.5, 1e-3)


def test_with_no_residual_to_spare_every_error_is_infinite():
    result = least_squares(lambda p: p[0] + p[1:].sum(keepdims=True) - 3, np.zeros(3))
    assert result.converged and result.value < 1e-25
    assert_array_equal(result.standard_errors, np.inf)


def test_complex_residuals_with_aux():
    z = np.exp(1j * T)
    result = least_squares(lambda w: (w * z - (2 - 1j) * z, {"size": abs(w)}), 0j, has_aux=True)
    assert_allclose([result.params, result.aux["size"]], [2 - 1j, 5**0.5])
    assert result.history.metrics["size"][0] == 0


def by_odeint(p):
    return odeint(lambda u, _, rate: -rate * u, p[0], jnp.asarray(T), p[1]) + p[2]


@jax.custom_vjp
def by_callback(p):
    shape = jax.ShapeDtypeStruct(T.shape, p.dtype)
    return jax.pure_callback(lambda p: np.float32(curve(T, *np.array(p))), shape, p)


def pull_on_host(p, weights):
    decay = np.exp(-float(p[1]) * T)
    return np.float32([decay, -float(p[0]) * T * decay, np.ones_like(T)] @ np.array(weights))


by_callback.defvjp(
    lambda p: (by_callback(p), p),
    lambda p, weights: (jax.pure_callback(pull_on_host, p, p, weights),),
)


@pytest.mark.parametrize(("model", "dtype"), [(by_odeint, np.float64), (by_callback, np.float32)])
def test_residuals_with_a_reverse_rule_of_their_own(model, dtype):
    y = observed(0)
    result, (params, covariance) = (
        least_squares(lambda p: model(p) - y, np.ones(3, dtype)),
        by_scipy(y),
    )
    assert result.converged
    assert_allclose(
        [result.params, result.standard_errors], [params, np.diag(covariance) ** 0.5], 2e-3
    )


@pytest.mark.parametrize("size", [8, 300])
def test_more_parameters_are_solved_by_qr_and_many_by_products(size):
    random, units = np.random.default_rng(0), np.geomspace(1e-4, 1e4, size)
    X, y = random.normal(size=(900, size)), random.normal(size=900)
    result = least_squares(lambda b, X: X @ b - y, np.zeros(size), args=(X * units,))
    exact, squares = np.linalg.lstsq(X, y)[:2]
    assert result.converged and result.steps < 30
    assert_allclose(result.params * units, exact, atol=1e-8)
    errors = np.sqrt(np.diag(np.linalg.inv(X.T @ X)) * squares / (900 - size))
    assert_allclose(result.standard_errors * units, errors)


def test_a_rise_within_the_rounding_of_the_data_does_not_reject_a_step():
    for seed in range(20):
        result = least_squares(misfit, [1, 1, 1e3], args=(observed(seed) + 1e3, np.ones(3)))
        # A step costs a product for each parameter, and then its trials.
        assert result.converged and np.diff(result.history.evaluations)[-3:].max() <= 3 + 5


def test_fits_under_jit_vmap_and_grad(jit):
    def fit(y):
        result = least_squares(misfit, jnp.ones(3), args=(y,))
        return result.params, (result.status, result.standard_errors)

    ys = np.stack([observed(0), observed(1), np.full(T.size, np.nan)])
    slopes, (status, errors) = jit(jax.vmap(jax.jacrev(fit, has_aux=True)))(ys)
    assert_array_equal(status, [Status.CONVERGED, Status.CONVERGED, Status.DIVERGED])
    for y, slope, error in zip(ys[:2], slopes, errors, strict=False):
        assert_allclose(error, np.sqrt(np.diag(by_scipy(y)[1])), 1e-3)
        nudge = 1e-3 * np.cos(3 * T)
        assert_allclose(slope @ nudge, (by_scipy(y + nudge)[0] - by_scipy(y - nudge)[0]) / 2, 1e-2)


def test_residuals_that_are_split_along_an_explicit_axis():
    y = observed(0)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        t, split = jax.device_put((np.float32(T), np.float32(y)), jax.P("rows"))
        result = least_squares(lambda p: curve(t, *p, xp=jnp) - split, jnp.ones(3))
    assert_allclose(result.standard_errors, np.diag(by_scipy(y)[1]) ** 0.5, 1e-3)


def test_a_far_start_is_fitted_or_not_claimed():
    with pytest.warns(ConvergenceWarning, match="plateau"):
        least_squares(lambda p: jnp.exp(-((T + 70 - p[0]) ** 2) - p[1] ** 2) - 0.5, [-1e4, 1e3])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (
            {"residuals": lambda p: {"y": jnp.log(p - 1)}},
            ValueError,
            r"\(x0\)\['y'\] is not finite",
        ),
        ({"residuals": lambda p: p[:0]}, ValueError, "empty"),
        ({"residuals": lambda p: None}, ValueError, "empty"),
        ({"residuals": lambda p: p > 0}, TypeError, "floating array, got bool"),
        ({"loss": "soft_l1"}, ValueError, "'huber'"),
        ({"absolute_sigma": np.ones(2)}, TypeError, "divide the residuals"),
        ({"scale": 0}, ValueError, "scale must be above 0"),
        ({"bounds": (1, 0)}, ValueError, "lower 1 and upper 0"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=words):
        least_squares(**{"residuals": lambda p: p - 3, "x0": np.zeros(2)} | changes)
