"""`rule=None`: it finds minima without tuning, and claims nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from jaxgd import ConvergenceWarning, Status, minimize
from jaxgd._minimize.methods.inverse_hessian import RecentSteps

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning"),
    pytest.mark.usefixtures("unoptimised"),
]

# One program holds all of these, since compiling takes far longer than solving.
SURFACES = {
    "bowl": lambda x, y: (x - 3) ** 2 + (y + 1) ** 2,
    "cancelling bowl": lambda x, y: x**2 - 6 * x + 9 + y**2 + 2 * y + 1,
    "quartic": lambda x, y: (x - 3) ** 4 + (y + 1) ** 4,
    "quartic at zero": lambda x, y: x**4 + (x + y) ** 2,
    "unused": lambda x, y: (x - 3) ** 2,
    "product": lambda x, y: (x * y - 2) ** 2 + 1,
    "double well": lambda x, y: x**2 + (y**2 - 1) ** 2,
    "flat saddle": lambda x, y: x**2 + y**6 - y**4,
    "inflection": lambda x, y: x**2 + y**3 + y**4,
    "narrow well": lambda x, y: x**2 - jnp.exp(-(y**2)),
    "steps": lambda x, y: jnp.sign(x - 100),
    "kink": lambda x, y: 10 * abs(x - y**2) + (y - 1) ** 2,
    "cliff": lambda x, y: (x - 3) ** 2 + (y - 2) ** 2 + jnp.where(y > 1, 100, 0),
    "slope": lambda x, y: x + y**2,
    "dome": lambda x, y: -(x**2) - y**2,
    "asymptote": lambda x, y: jnp.exp(-x) + jnp.exp(-y),
    "barrier": lambda x, y: x - 3 * jnp.log(x) + (y + 1) ** 2,
    "rosenbrock": lambda x, y: 100 * (y - x**2) ** 2 + (1 - x) ** 2,
    "beale": lambda x, y: sum((3 - 3 / 2**i - x * (1 - y**i)) ** 2 for i in (1, 2, 3)),
    "brown": lambda x, y: (x - 1e6) ** 2 + (y - 2e-6) ** 2 + (x * y - 2) ** 2,
}


@jax.jit  # so that it is traced once
def any_surface(p, which, units, factor, offset):
    return offset + factor * sum(
        jnp.where(which == i, surface(*jnp.where(which == i, p / units, 1)), 0)
        for i, surface in enumerate(SURFACES.values())
    )


def solve(name, start, dtype=np.float64, units=(1, 1), factor=1.0, offset=0.0):
    units = np.array(units, dtype)
    args = np.int32(list(SURFACES).index(name)), units, dtype(factor), dtype(offset)
    result = minimize(any_surface, np.array(start, dtype) * units, args=args)
    return result, result.params / units


MINIMA = [
    ("bowl", [0, 0], [3, -1]),
    ("bowl", [1e9, 1e-9], [3, -1]),
    ("cancelling bowl", [0, 0], [3, -1]),
    ("quartic", [0, 0], [3, -1]),
    ("quartic at zero", [1, 2], [0, 0]),
    ("unused", [0, 5], [3, 5]),
    ("barrier", [50, 0], [3, -1]),
    ("rosenbrock", [-1.2, 1], [1, 1]),
    ("rosenbrock", [-120, 100], [1, 1]),
    ("beale", [1, 1], [3, 0.5]),
    ("brown", [1, 1], [1e6, 2e-6]),
]


@pytest.mark.parametrize(("name", "start", "answer"), MINIMA)
@pytest.mark.parametrize(
    ("dtype", "rtol", "decades"), [(np.float64, 1e-7, 9), (np.float32, 1e-4, 2)]
)
def test_a_minimum_is_found_in_any_units(name, start, answer, dtype, rtol, decades):
    random = np.random.default_rng(0)
    for spread in (0, *[decades] * 5):
        factor, *units = 10 ** random.uniform(-spread, spread, 3)
        result, found = solve(name, start, dtype, units, factor)
        assert result.converged, (result, units, factor)
        assert_allclose(found, answer, rtol=rtol, atol=0 if any(answer) else rtol)


def test_the_gradient_leads_on_where_the_value_is_only_noise():
    result, found = solve("bowl", [0, 0], offset=1e12)
    assert result.converged
    assert_allclose(found, [3, -1], rtol=1e-9)


@pytest.mark.parametrize("start", [[-1.2, 1], [-12, 10], [3, -3]])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-7), (np.float32, 3e-4)])
def test_a_large_constant_does_not_end_a_run_in_a_curved_valley(start, dtype, rtol):
    for size in (0.01, 0.1, 1, 10, 1e5, 1e9, 1e14):
        result, found = solve("rosenbrock", start, dtype, offset=size / np.finfo(dtype).eps)
        assert result.converged
        assert_allclose(found, 1, rtol=rtol)


def test_a_minimum_far_smaller_than_the_start_is_not_taken_for_zero():
    assert_allclose(solve("quartic", [1e20, 1e20])[1], [3, -1], rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("name", "start", "lowest"),
    [
        ("product", [0, 0], 1),
        ("product", [5, 3], 1),
        ("double well", [0, 0], 0),
        ("double well", [1, 0], 0),
        ("flat saddle", [1, 0], -4 / 27),
        ("inflection", [0, 0], -27 / 256),
        ("inflection", [1, 0.1], -27 / 256),
        ("narrow well", [1, 5], -1),
        ("narrow well", [1, 100], -1),
    ],
)
def test_saddles_inflections_and_plateaus_are_left_behind(name, start, lowest, dtype):
    result, _ = solve(name, start, dtype)
    assert result.converged
    assert_allclose(result.value, lowest, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("name", "words"),
    [("slope", "no minimum"), ("dome", "no minimum"), ("asymptote", "no minimum"), ("steps", "x0")],
)
def test_where_there_is_no_minimum_to_find_none_is_claimed(name, words, dtype):
    with pytest.warns(ConvergenceWarning, match=words):
        result, found = solve(name, [1, 2], dtype)
    assert not result.converged
    assert np.all(np.isfinite(found))


@pytest.mark.parametrize("start", [[0, 0], [4, 2], [-3, 5], [0.25, 0.5]])
def test_a_kink_is_followed_and_never_taken_for_a_minimum_too_soon(start):
    result, _ = solve("kink", start)
    assert result.value < 1e-6 or result.status == Status.STALLED
    assert result.evaluations < 10_000


def test_the_foot_of_a_cliff_is_followed():
    result, found = solve("cliff", [0, 0])
    assert result.status == Status.STALLED
    assert_allclose(found, [3, 1], rtol=1e-4)


def test_least_absolute_deviations_end_promptly_at_the_answer():
    random = np.random.default_rng(0)
    for _ in range(5):
        X = random.normal(size=(100, 5))
        y = X.sum(1) + random.normal(size=100)
        result = minimize(lambda b, X, y: jnp.sum(abs(X @ b - y)), np.zeros(5), args=(X, y))
        dual = scipy.optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(5), bounds=(-1, 1))
        assert_allclose(result.value, -dual.fun, rtol=1e-6)
        assert result.status == Status.STALLED and result.steps < 1000


def test_a_run_stays_among_the_nearby_minima_as_often_as_scipys_bfgs():
    def ripples(p):
        return jnp.sin(p[0] ** 2 / 2 - p[1] ** 2 / 4 + 3) * jnp.cos(2 * p[0] + 1 - jnp.exp(p[1]))

    on_a_terrace = minimize(ripples, [-0.0962205196, -0.9669023997])
    assert on_a_terrace.converged and abs(on_a_terrace.params).max() < 5
    starts = np.random.default_rng(0).uniform(-2, 2, (200, 2))
    ours = [minimize(ripples, start).params for start in starts]
    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(ripples))
        theirs = [
            scipy.optimize.minimize(lambda p: jax.device_get(both(p)), start, jac=True).x
            for start in starts
        ]
    assert np.sum(np.abs(ours).max(axis=1) > 5) <= np.sum(np.abs(theirs).max(axis=1) > 5)


def test_a_start_at_the_minimum_takes_no_step():
    assert solve("bowl", [3, -1])[0].steps == 0
    again, _ = solve("barrier", solve("barrier", [50, 0])[1])
    assert (again.converged, again.steps) == (True, 0)


def test_a_numeric_tol_bounds_the_gradient():
    def run(tol):
        return minimize(lambda x: jnp.exp(x) - 0.7 * x + x**2, 5.0, tol=tol)

    assert run(1e-3).converged and 1e-12 < run(1e-3).grad_norm <= 1e-3
    assert run(1e-300).grad_norm == 0 or "above tol" in run(1e-300).message


def bowl(x, weights, centre):
    return jnp.sum(weights * (x - centre) ** 2)


@pytest.mark.parametrize(
    ("decades", "centre", "most"), [(0, 0.5, 25), (0, 3.0, 35), (2, 0.5, 120), (6, 0.5, 200)]
)
def test_an_easy_large_problem_takes_few_evaluations(decades, centre, most):
    weights = np.logspace(0, decades, 300)
    result = minimize(bowl, np.zeros(300), args=(weights, centre), bounds=(-1, 1))
    assert result.converged and result.evaluations <= most
    assert_allclose(result.params, min(centre, 1), rtol=1e-7)


def test_l_bfgs_starts_from_the_diagonal_of_the_hessian_that_bfgs_would_give():
    random = np.random.default_rng(0)
    diagonal, step, weights = np.float32(random.uniform(0.5, 2, (3, 6)))
    step[0], diagonal[0] = 0, 1e6  # a parameter at rest
    change, empty = weights * step / 10, jnp.zeros((10, 6))
    estimate = RecentSteps(empty, empty, jnp.int32(0), diagonal, jnp.array(False))
    B = np.diag(change @ (diagonal * change) / (step @ change) / diagonal)
    B += np.outer(change, change) / (step @ change) - np.outer(B @ step, B @ step) / (
        step @ B @ step
    )
    assert_allclose(
        jax.jit(RecentSteps.updated)(estimate, step, change).diagonal,
        [1e6, *1 / np.diag(B)[1:]],
        1e-5,
    )


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-7), (np.float32, 2e-3)])
def test_large_problems_use_hessian_products(dtype, rtol):
    random = np.random.default_rng(1)
    X, y = random.normal(size=(500, 300)), random.normal(size=500)
    units = 10 ** random.uniform(-3, 3, 300)

    def run(X, y, bend=0.0):
        def fun(b, X, y, bend):
            return jnp.mean((X @ b - y) ** 2) + bend * (b[0] ** 2 - 1) ** 2

        result = minimize(fun, np.zeros(300, dtype), args=(X.astype(dtype), y.astype(dtype), bend))
        assert result.converged
        return result

    exact = np.linalg.lstsq(X, y)[0]
    assert_allclose(run(X * units, y).params * units, exact, atol=rtol * abs(exact).max())
    flat = np.hstack([X[:, :150], X[:, :150] @ random.normal(size=(150, 150)) / 12])
    assert_allclose(run(flat, y).value, np.linalg.lstsq(X[:, :150], y)[1] / 500, rtol=rtol)
    saddle = run(X * (np.arange(300) > 0), y, bend=0.01)
    assert_allclose(abs(saddle.params[0]), 1, rtol=rtol)


def mean_square(b, X, y):
    return jnp.mean((X @ b - y) ** 2)


def assert_at_the_minimum(result, X, y, redundant=0):
    X, y = X.astype(float), y.astype(float)
    lowest = np.linalg.lstsq(X[:, int(redundant) :], y, rcond=0)[1]
    # Huge slopes cancel each other, so their last bits show in the value.
    last_bits = np.sum((X * np.spacing(result.params)) ** 2)
    assert_allclose(np.sum((X @ result.params - y) ** 2), lowest, 1e-4, last_bits)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_valley_too_shallow_for_the_hessian_is_followed_and_a_flat_one_passes(dtype):
    random = np.random.default_rng(0)
    for gap in (*np.finfo(dtype).eps ** np.array([0.5, 0.6, 0.7]), 0):
        for effect in (0.1, 1):
            X = random.normal(size=(200, 9))
            y = X.sum(1) + effect * X[:, 0] + random.normal(size=200)
            X[:, 0] = X[:, 1] + X[:, 2] + gap * X[:, 0]
            X, y = dtype(X), dtype(y)
            result = minimize(mean_square, np.zeros(9, dtype), args=(X, y))
            assert result.converged
            assert_at_the_minimum(result, X, y, redundant=gap == 0)


def test_a_polynomial_fit_in_float32_is_claimed_only_at_its_minimum():
    random = np.random.default_rng(0)
    for noise in (1, 1, 0.1, 0.1, 0.03):
        t = random.uniform(size=200)
        X, y = (
            np.float32(np.vander(t, 9)),
            np.float32(np.sin(9 * t) + noise * random.normal(size=200)),
        )
        result = minimize(mean_square, np.zeros(9, np.float32), args=(X, y))
        X, y = X.astype(float), y.astype(float)
        assert result.converged
        assert_allclose(np.sum((X @ result.params - y) ** 2), np.linalg.lstsq(X, y)[1], rtol=1e-4)


def test_a_well_conditioned_fit_converges_however_small_its_residuals_are():
    random = np.random.default_rng(0)
    for noise in (0, *np.geomspace(1e-7, 1e-3, 17)):
        X = random.normal(size=(200, 9))
        y = X.sum(1) + noise * random.normal(size=200)
        result = minimize(mean_square, np.zeros(9, np.float32), args=(np.float32(X), np.float32(y)))
        assert result.converged
        assert_allclose(result.params, np.linalg.lstsq(X, y)[0], rtol=1e-5)


@jax.custom_vjp
def by_callback(b, X, y):
    return mean_square(b, X, y)


def gradient_on_host(b, X, y):
    return 2 * X.T @ (X @ b - y) / len(y)


by_callback.defvjp(
    lambda *inputs: (by_callback(*inputs), inputs),
    lambda inputs, g: (g * jax.pure_callback(gradient_on_host, inputs[0], *inputs), None, None),
)


@pytest.mark.parametrize(
    ("fun", "rows", "columns"), [(mean_square, 600, 260), (by_callback, 200, 8)]
)
def test_a_shallow_valley_is_no_minimum_without_the_whole_hessian_either(
    fun, rows, columns, compilations
):
    for seed in range(3):
        random = np.random.default_rng(seed)
        X, t = random.normal(size=(rows, columns)), random.uniform(size=rows)
        X[:, :8] = np.vander(t, 8)
        X, y = np.float32(X), np.float32(np.sin(12 * t) + 0.05 * random.normal(size=rows))
        result = minimize(fun, np.zeros(columns, np.float32), args=(X, y))
        if result.converged:
            assert_at_the_minimum(result, X, y)
        else:
            assert "too shallow" in result.message
    with compilations() as again:
        minimize(fun, np.zeros(columns, np.float32), args=(X, y))
    assert not again


def test_an_exact_fit_by_an_overparametrised_network_is_a_minimum():
    def fun(p, X, y):
        return jnp.mean((jnp.tanh(X @ p[0]) @ p[1] - y) ** 2)

    random = np.random.default_rng(0)
    for _ in range(12):
        inner, outer, X, y = (np.float32(random.normal(size=s)) for s in ((3, 12), 12, (10, 3), 10))
        result = minimize(fun, (inner, outer / 12), args=(X, y))
        assert result.converged and result.value < 1e-10


def test_an_objective_with_no_second_derivative():
    def on_host(function, x, shape):
        return jax.pure_callback(function, jax.ShapeDtypeStruct(shape, x.dtype), x)

    @jax.custom_vjp
    def fun(x):
        return on_host(lambda x: np.float32(scipy.optimize.rosen(np.array(x))), x, ())

    fun.defvjp(
        lambda x: (fun(x), x),
        lambda x, g: (g * on_host(lambda x: scipy.optimize.rosen_der(np.array(x)), x, x.shape),),
    )
    result = minimize(fun, jnp.array([-1.2, 1.0]))
    assert result.converged
    assert_allclose(result.params, 1, rtol=1e-4)


def test_a_tree_of_complex_real_and_other_leaves():
    def fun(p):
        return abs(p["z"] - (1 + 2j)) ** 2 + jnp.sum((p["w"] - len(p["name"])) ** 2)

    result = minimize(fun, {"z": 0j, "w": np.zeros((2, 2)), "name": "abc", "none": np.zeros(0)})
    assert result.converged and result.params["name"] == "abc"
    assert_allclose([result.params["z"], *result.params["w"].flat], [1 + 2j, 3, 3, 3, 3])


def test_half_precision_reaches_the_nearest_number():
    result = minimize(lambda p: (p - 300) ** 2, jnp.bfloat16(256))
    assert (result.converged, result.params, result.params.dtype) == (True, 300, jnp.bfloat16)
