"""`CONVERGED` on the inputs that fool a test of the gradient: never falsely, and never withheld."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from jaxgd import ConvergenceWarning, Status, minimize

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning"),
    pytest.mark.usefixtures("unoptimised"),
]
both_precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def peak(p, x, y):
    return jnp.sum((p[0] * jnp.exp(-((x - p[1]) ** 2) / (2 * p[2] ** 2)) - y) ** 2)


def bell(x, height, centre, width):
    return height * np.exp(-((x - centre) ** 2) / (2 * width**2))


@both_precisions
def test_a_peak_is_fitted_from_a_far_start_or_nothing_is_claimed(dtype):
    x, random = np.arange(60.0), np.random.default_rng(0)
    centres, widths = [-1000, -100, -50, -20, 10.3, 80, 120], [0.05, 0.5, 2, 8]
    cases = [((4, 31, 8), start) for start in itertools.product([0.5, 4, 40], centres, widths)]
    for _ in range(60):
        truth = random.uniform([0.1, 15, 3], [50, 45, 10])
        sizes = 10 ** random.uniform([-2, 0, -1], [2, 3.5, 2])
        cases.append((truth, sizes * [1, random.choice([-1, 1]), 1]))
    found = 0
    for truth, start in cases:
        result = minimize(peak, dtype(start), args=(dtype(x), dtype(bell(x, *truth))))
        assert result.value <= result.history.value[0]
        if result.converged:
            found += 1
            assert_allclose(abs(result.params), truth, rtol=1e-4, err_msg=str(start))
    assert found > len(cases) / 4


def test_a_plateau_is_named_also_when_other_parameters_are_fitted():
    x = np.arange(60.0)

    def on_a_baseline(p):
        return jnp.sum(
            (p[0] + jnp.exp(-((x - p[1]) ** 2) - p[2] ** 2) - 3 - bell(x, 1, 31, 1)) ** 2
        )

    for rule in (None, optax.sgd(0.005)):
        with pytest.warns(ConvergenceWarning, match="plateau"):
            assert minimize(on_a_baseline, [0, -1e4, 1e3], rule).status == Status.STALLED


SURFACES = {
    "logarithm": lambda m, s: -jnp.log(1 + m**2) + (s - 1) ** 2,
    "collapsing variance": lambda m, s: jnp.log(s**2) + (m - 2) ** 2 / s**2,
    "collapsing log variance": lambda m, s: s + (m - 0.3) ** 2 * jnp.exp(-s),
    "reciprocal": lambda m, s: 1 + 1 / m**2 + (s - 3) ** 2,
    "tail": lambda m, s: 1 + jnp.exp(-m) + (s - 3) ** 2,
    "saturation": lambda m, s: (jnp.tanh(m) - 2) ** 2 + (s - 3) ** 2,
    "squared norm": lambda m, s: jnp.linalg.norm(jnp.array([m, s])) ** 2,
    "squared hinge": lambda m, s: jnp.maximum(9 - m, 0) ** 2 + jnp.maximum(9 - s, 0) ** 2,
    "raised quartic": lambda m, s: 1 + m**4 + (m + s - 1) ** 2,
    "raised quartic at zero": lambda m, s: 1 + m**4 + s**2,
    "snail": lambda m, s: snail(m**2 + s**2, jnp.arctan2(s, m)),
}


def snail(square, angle):
    """CUTEst's SNAIL, whose gradient is NaN at its minimum."""
    radius = jnp.sqrt(square)
    return square / (1 + square) * (1 + 1.5 * radius - radius * jnp.cos(radius - angle) / 2)


def on_surface(name, start, dtype):
    """One program for all, since compiling takes far longer than solving."""
    branches = [lambda p, surface=surface: surface(*p) for surface in SURFACES.values()]
    which = np.int32(list(SURFACES).index(name))
    return minimize(lambda p, i: jax.lax.switch(i, branches, p), dtype(start), args=(which,))


STARTS = [[1, 1], [10, 10], *np.random.default_rng(0).uniform(0.1, 5, (4, 2))]


@both_precisions
@pytest.mark.parametrize("name", list(SURFACES)[:6])
def test_with_no_lowest_point_none_is_claimed(name, dtype):
    for start in STARTS:
        with pytest.warns(ConvergenceWarning):
            result = on_surface(name, start, dtype)
        assert not result.converged and result.value <= result.history.value[0]


@both_precisions
def test_one_parameter_among_many_that_runs_off_is_noticed(dtype):
    def logistic(w, X, y, offset):
        return jnp.mean(jnp.logaddexp(0, -y * (X @ w))) + offset

    random = np.random.default_rng(0)
    X, y = random.normal(size=(1500, 260)) / 16, random.choice([-1, 1], 1500)
    X[:, 0], y[:4] = np.arange(1500) < 5, 1
    for fifth, offset in itertools.product([1, -1], [0, 1]):
        y[4] = fifth  # unless it differs, the first column separates its rows
        result = minimize(logistic, np.zeros(260, dtype), args=(dtype(X), dtype(y), dtype(offset)))
        assert result.converged if fifth < 0 else "plateau" in result.message


def test_a_power_that_falls_out_of_float32_has_no_minimum():
    def fun(p):
        return (p[0] - 1) ** 2 + 1 / (1 + p[1] ** 2) ** 4

    assert "plateau" in minimize(fun, np.float32([0, 1])).message


def test_a_power_whose_slope_is_lost_in_float64_has_no_minimum():
    def fun(p, power):
        return (p[0] - 1) ** 2 + 1 / (1 + p[1] ** 2) ** power

    for start, power in zip(STARTS, itertools.cycle([30.0, 4.0, 30.0])):
        assert "plateau" in minimize(fun, np.float64(start), args=(np.float64(power),)).message


def test_a_circle_that_grows_into_a_line_is_no_minimum():
    """CUTEst's LSC2LS. From the far side the radius runs off, and from the near side it fits."""
    x, y = np.array([[36.0, 36, 19, 18, 33, 26], [14, 10, 28, 31, 18, 26]])

    def misfit(p):
        return jnp.sum((jnp.sqrt((x - p[0]) ** 2 + (y - p[1]) ** 2) - p[2]) ** 2)

    for factors in [1, *np.random.default_rng(0).uniform(0.5, 2, (4, 3))]:
        result = minimize(misfit, np.array([98.0, 36, 270]) * factors)
        assert result.converged == (result.value < 4.05)
    assert minimize(misfit, np.array([9.8, 3.6, 27])).converged


def test_two_exponentials_that_cancel_in_float32_are_not_taken_for_the_fit():
    """Where the two rates merge, a bent valley falls by less than the rounding of the value."""
    t = np.arange(0, 330, 10.0)
    y = 0.375 + 1.94 * np.exp(-0.0129 * t) - 1.46 * np.exp(-0.0221 * t)
    y += 1.4e-3 * np.random.default_rng(0).normal(size=t.size)

    def residuals(b, t, y, xp=jnp):
        return b[0] + b[1] * xp.exp(-b[3] * t) + b[2] * xp.exp(-b[4] * t) - y

    best = scipy.optimize.least_squares(residuals, [0.4, 2, -1.5, 0.01, 0.02], args=(t, y, np))
    for size in (30, 66, 110):
        start = np.float32([0.382, size, 0.466 - size, 0.0166, 0.0166 + 0.015 / size])
        data = np.float32(t), np.float32(y)
        result = minimize(lambda b, t, y: jnp.sum(residuals(b, t, y) ** 2), start, args=data)
        assert not result.converged or result.value < 1.01 * 2 * best.cost


def test_a_large_exact_fit_with_zeros_is_claimed_promptly():
    """The eigenvectors of this matrix have entries far below the rounding of the others."""
    matrix = np.diag(np.arange(16.0, 0, -1)) + np.eye(16, k=1) + np.eye(16, k=-1)

    def misfit(p):
        values, vectors = p
        gaps = vectors.T @ (values[:, None] * vectors) - matrix, vectors.T @ vectors - np.eye(16)
        return jnp.sum(gaps[0] ** 2 + gaps[1] ** 2)

    result = minimize(misfit, (np.ones(16), np.eye(16)))
    assert result.converged and result.evaluations < 25_000
    assert_allclose(np.sort(result.params[0]), np.linalg.eigvalsh(matrix), rtol=1e-12)


@both_precisions
@pytest.mark.parametrize("name", list(SURFACES)[6:])
def test_a_minimum_with_no_good_curvature_is_claimed(name, dtype):
    for start in STARTS:
        result = on_surface(name, start, dtype)
        assert result.converged
        assert_allclose(result.value, "raised" in name, atol=np.finfo(dtype).eps)


def test_a_slope_between_steep_walls_is_no_minimum():
    def trough(p):
        sums = jnp.cumsum(p)
        return sums[:-2].sum() + sums[-2] ** 4 + sums[-1] ** 10

    for start in (10.0, 3.0, 1.0):
        assert not minimize(trough, np.full(1000, start), max_steps=300).converged


def mean_square(b, X, y):
    return jnp.mean((X @ b - y) ** 2)


def far_from_zero(t, degree, random):
    """A polynomial regression in float32 on `t` as it is, and the lowest mean square."""
    t = np.float64(np.float32(t))
    z = np.vander((t - t.mean()) / t.std(), degree + 1)
    y = 4 * z.sum(1) - 1 + 3 * random.normal(size=len(t))
    return np.float32(np.vander(t, degree + 1)), np.float32(y), np.linalg.lstsq(z, y)[1] / len(t)


def test_a_float32_regression_on_calendar_years_is_solved_under_jit_and_vmap_too(jit):
    random = np.random.default_rng(0)
    spans = (1990, 2021), (1990, 2021), (1950, 2000), (1900, 2026)
    cases = [far_from_zero(random.integers(*span, 5000), 2, random) for span in spans]

    def fit(X, y):
        result = minimize(mean_square, jnp.zeros(3), args=(X, y))
        return result.converged, result.value

    X, y, lowest = map(np.stack, zip(*cases, strict=True))
    for converged, value in (zip(*map(fit, X, y), strict=True), jit(jax.vmap(fit))(X, y)):
        assert all(converged)
        assert_allclose(value, lowest[:, 0], rtol=2e-3)


@pytest.mark.parametrize(("rows", "others"), [(5000, 0), (1000, 300), (1_000_000, 0)])
def test_a_float32_line_on_unix_times_is_solved_or_not_claimed(rows, others):
    random = np.random.default_rng(0)
    for seconds in (900, 3600, 86_400, 1e7):
        X, y, _ = far_from_zero(1.7e9 + random.uniform(0, seconds, rows), 1, random)
        X = np.hstack([X, np.float32(random.normal(size=(rows, others)))])
        result = minimize(mean_square, jnp.zeros(2 + others), args=(X, y))
        centred = np.float64(X) - np.float64(X[0, 0]) * np.eye(2 + others)[0]
        if result.converged:
            assert_allclose(result.value, np.linalg.lstsq(centred, y)[1] / rows, rtol=2e-3)
        else:
            assert seconds < 1e7 and "float64" in result.message


def test_redundant_parameters_are_no_plateau_though_some_probabilities_underflow():
    random = np.random.default_rng(0)
    X = np.c_[random.normal(size=(300, 2)), np.ones(300)]
    labels = np.argmax(X[:, :2] @ [[3, 0, -3], [0, 3, 0]] + random.gumbel(size=(300, 3)), axis=1)
    X[:5, :2] *= 100
    labels[:5] = np.argmax(X[:5, :2] @ [[3, 0, -3], [0, 3, 0]], axis=1)

    def softmax_loss(W, X):
        return optax.softmax_cross_entropy_with_integer_labels(X @ W, labels).mean()

    wide, narrow = (
        minimize(softmax_loss, np.zeros((3, 3), t), args=(t(X),)) for t in (np.float64, np.float32)
    )
    assert wide.converged and narrow.converged
    assert_allclose(narrow.value, wide.value, rtol=1e-5)


def test_a_mixture_of_distant_clusters_is_no_plateau():
    def mixture(p, x):
        densities = jax.scipy.stats.norm.logpdf(x[:, None], p[2:4], jnp.exp(p[4:]))
        return -jax.nn.logsumexp(jax.nn.log_softmax(p[:2]) + densities, axis=1).mean()

    random = np.random.default_rng(0)
    for distance in (12, 20, 50, 200) * 4:
        clusters = np.float32(random.normal([[0], [distance]], size=(2, 100)))
        start = np.float32([0, 0, 1, distance - 1, 0, 0])
        result = minimize(mixture, start, args=(clusters.ravel(),))
        assert result.converged
        assert_allclose(result.params[2:], [*clusters.mean(1), *np.log(clusters.std(1))], atol=1e-4)


@pytest.mark.parametrize(("points", "lowest"), [(500, 96.2424), (50, 96.2460)])
def test_a_step_does_not_jump_over_a_pole(points, lowest):
    def travel_time(path):
        path = jnp.vstack([jnp.zeros(2), path, jnp.full(2, 100.0)])
        slowness = 1 / (1 + path[:, 1] / 100)
        lengths = jnp.linalg.norm(jnp.diff(path, axis=0), axis=1)
        return lengths @ (slowness[1:] + slowness[:-1]) / 2

    straight = np.linspace([0, 0], [100, 100], points + 2)[1:-1]
    result = minimize(travel_time, straight, max_steps=2500)
    assert_allclose(result.value, lowest, atol=1e-4)  # 100 arccosh(1.5) for a smooth path
    assert result.history.value.max() == result.history.value[0]


@both_precisions
def test_a_dose_of_zero_gives_the_answer(dtype):
    doses = dtype([0, 0.5, 1, 2, 4, 8, 16])

    def hill(p):
        return p[0] / (1 + (doses / p[1]) ** p[2])

    def fit(truth):
        y = dtype(hill(np.array(truth)))
        return minimize(lambda p, y: jnp.sum((hill(p) - y) ** 2), np.ones(3, dtype), args=(y,))

    for truth in ([2, 3, 1.5], [2, 3, 1.1], [90, 0.8, 1.9], [5, 6, 3], [2, 3, 0.7], [1, 1, 0.5]):
        result = fit(truth)
        assert result.converged
        assert_allclose(result.params, truth, rtol=1e-4)


def test_a_way_down_that_leaves_the_domain_names_the_nan():
    with pytest.warns(ConvergenceWarning, match="NaN"):
        assert minimize(lambda x: x + (x - 1) ** 1.5, 3.0).status == Status.STALLED


def test_a_gaussian_process_likelihood_converges_despite_its_rounding():
    def likelihood(p, x, y):
        signal, length, noise = jnp.exp(2 * p)
        kernel = signal * jnp.exp(-((x[:, None] - x) ** 2) / 2 / length) + noise * jnp.eye(25)
        root = jnp.linalg.cholesky(kernel)
        whitened = jax.scipy.linalg.solve_triangular(root, y, lower=True)
        return whitened @ whitened / 2 + jnp.log(jnp.diag(root)).sum()

    random, compiled = np.random.default_rng(0), jax.jit(likelihood)
    for noise in (1e-2, 1e-3, 1e-3, 1e-3, 1e-4):
        x = np.sort(random.uniform(0, 5, 25))
        y = np.sin(x) + noise * random.normal(size=25)
        result = minimize(likelihood, np.zeros(3), args=(x, y))
        assert result.converged
        with jax.enable_x64(True):
            polished = scipy.optimize.minimize(compiled, result.params, (x, y), "Nelder-Mead")
        assert_allclose(result.value, polished.fun, rtol=1e-6)


def test_a_linear_objective_converges_at_its_corner_from_anywhere():
    for start in itertools.product([-2, 0.5, 2], repeat=2):
        result = minimize(lambda p: p[1] - p[0], np.array(start, float), bounds=(-2, 2))
        assert result.converged and result.params.tolist() == [2, -2]


@pytest.mark.parametrize("size", [100, 5000])
def test_a_value_that_cancels_to_zero_converges(size):
    def arrowhead(p):
        """CUTEst's ARWHEAD."""
        return jnp.sum(-4 * p[:-1] + 3 + (p[:-1] ** 2 + p[-1] ** 2) ** 2)

    for start in (1.0, 3.0):
        result = minimize(arrowhead, np.full(size, start))
        assert result.converged
        assert_allclose(result.params, np.append(np.ones(size - 1), 0), atol=1e-7)


def test_products_are_traced_in_full_precision_unless_the_caller_chose(monkeypatch):
    monkeypatch.setattr("jaxgd._core.hardware.on_cpu", lambda *_: False)

    def as_on_a_gpu(a, b):
        if jax.default_matmul_precision.value != "highest":
            a, b = (jax.lax.reduce_precision(x, 8, 10) for x in (a, b))
        return a @ b

    random = np.random.default_rng(0)
    X, Y = np.float32(random.normal(size=(200, 8))), np.float32(random.normal(size=(200, 5)))
    exact = np.linalg.lstsq(X, Y)[0]

    def error():
        fit = minimize(lambda W: jnp.mean((as_on_a_gpu(X, W) - Y) ** 2), jnp.zeros((8, 5)))
        return fit.converged, abs(fit.params - exact).max()

    converged, distance = error()
    assert converged and distance < 1e-6
    with jax.default_matmul_precision("tensorfloat32"):
        assert error()[1] > 1e-5


def test_a_close_look_works_without_jit_even_if_the_objective_reads_its_values():
    def reading(p):
        return p[0] if p[0] > 100 else (p[0] + p[1] - 3) ** 2 + 1

    with jax.disable_jit():
        assert minimize(reading, jnp.zeros(2)).converged
        assert not minimize(lambda p: 1 - jnp.exp(-((p[0] - 90) ** 2)), jnp.zeros(2)).converged
