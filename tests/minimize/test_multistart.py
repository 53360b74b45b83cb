"""A search from many starts: what it finds, and what a bad start or Ctrl-C leaves of it."""

import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.numpy import cos, exp, pi, sin, sqrt
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import ConvergenceWarning, Status, multistart
from jaxgd._jax.xla_options import QUICK_TO_COMPILE
from jaxgd._minimize.multistart import whole_runs

FIVE = np.arange(1.0, 6)


@pytest.fixture(autouse=True)
def quick_to_compile(monkeypatch, unoptimised):
    monkeypatch.setattr(whole_runs, "LIGHTLY_OPTIMISED", QUICK_TO_COMPILE)


def himmelblau(p):
    return (p[0] ** 2 + p[1] - 11) ** 2 + (p[0] + p[1] ** 2 - 7) ** 2


def goldstein_price(x, y):
    first = 19 - 14 * x + 3 * x**2 - 14 * y + 6 * x * y + 3 * y**2
    second = 18 - 32 * x + 12 * x**2 + 48 * y - 36 * x * y + 27 * y**2
    return (1 + (x + y + 1) ** 2 * first) * (30 + (2 * x - 3 * y) ** 2 * second)


def branin(x, y):
    valley = y - 5.1 * x**2 / (4 * pi**2) + 5 * x / pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * pi)) * cos(x) + 10


def levy_13(x, y):
    first = sin(3 * pi * x) ** 2 + (x - 1) ** 2 * (1 + sin(3 * pi * y) ** 2)
    return first + (y - 1) ** 2 * (1 + sin(2 * pi * y) ** 2)


def cross_in_tray(x, y):
    return -1e-4 * (abs(sin(x) * sin(y) * exp(abs(100 - sqrt(x**2 + y**2) / pi))) + 1) ** 0.1


def bird(x, y):
    return sin(x) * exp((1 - cos(y)) ** 2) + cos(y) * exp((1 - sin(x)) ** 2) + (x - y) ** 2


def six_hump_camel(x, y):
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2


def michalewicz(x, y):
    return -sin(x) * sin(x**2 / pi) ** 20 - sin(y) * sin(2 * y**2 / pi) ** 20


def shubert(x, y):
    return jnp.sum(FIVE * cos((FIVE + 1) * x + FIVE)) * jnp.sum(FIVE * cos((FIVE + 1) * y + FIVE))


def styblinski_tang(x, y):
    return (x**4 - 16 * x**2 + 5 * x + y**4 - 16 * y**2 + 5 * y) / 2


def schwefel(x, y):
    return -x * sin(sqrt(abs(x))) - y * sin(sqrt(abs(y)))


# Each with its usual domain, its least value, and how many points have that value.
MULTIMODAL = {
    goldstein_price: (-2, 2, 3, 1),
    branin: ([-5, 0], [10, 15], 0.397887, 3),
    levy_13: (-10, 10, 0, 1),
    cross_in_tray: (-10, 10, -2.06261, None),
    bird: (-2 * pi, 2 * pi, -106.764537, 2),
    six_hump_camel: ([-3, -2], [3, 2], -1.031628, 2),
    michalewicz: (0, pi, -1.801303, 1),
    shubert: (-10, 10, -186.7309, None),
    styblinski_tang: (-5, 5, -78.33233, 1),
    schwefel: (-500, 500, -837.9658, 1),
}


@pytest.mark.parametrize("fun", MULTIMODAL, ids=lambda fun: fun.__name__)
def test_the_default_starts_find_the_global_minimum(fun):
    def chosen(p, index):  # one program serves them all
        return jax.lax.switch(index, list(MULTIMODAL), *p)

    lower, upper, least, count = MULTIMODAL[fun]
    lower, upper = np.full(2, lower, float), np.full(2, upper, float)
    index = np.array(list(MULTIMODAL).index(fun))
    found = multistart(chosen, 0.9 * lower + 0.1 * upper, bounds=(lower, upper), args=(index,))
    values = np.array([x.value for x in found.minima])
    assert_allclose(found.best.value, least, 1e-5, 1e-12)
    assert np.all(np.diff(values) >= 0) and count in (None, np.sum(values < values[0] + 1e-6))


CORNERS = [[-3.779310, -3.283186], [-2.805118, 3.131312], [3, 2], [3.584428, -1.848126]]


@pytest.mark.parametrize("x0", [np.zeros(2), jnp.zeros(2, jnp.float32)], ids=["numpy", "jax"])
def test_all_four_of_himmelblaus_minima_in_the_precision_of_x0(x0):
    found = multistart(himmelblau, x0, bounds=(-5, 5))
    assert_allclose(sorted(x.params.tolist() for x in found.minima), CORNERS, 1e-5)
    assert sum(found.counts) == len(found.results) == 64 and found.best is found.minima[0]
    assert (type(found.best.params), found.best.params.dtype) == (type(x0), x0.dtype)
    first, alone = found.results[0], jaxgd.minimize(himmelblau, x0, bounds=(-5, 5))
    assert_allclose(first.history.value[:4], alone.history.value[:4], 1e-4)
    assert_array_equal(first.history.step, np.arange(first.steps + 1))
    assert first.history.value[-1] == first.value
    assert "4 minima; 64 of 64" in repr(found)


def test_more_starts_compile_nothing_and_the_seed_chooses_them(compilations, capsys):
    def first_values(**options):
        found = multistart(himmelblau, np.zeros(2), bounds=(-5, 5), **options)
        return [x.history.value[0] for x in found.results]

    few = first_values(starts=5)
    with compilations() as seen:
        assert first_values(starts=40, progress=True)[:5] == few
        assert first_values(starts=5, seed=1)[1:] != few[1:]
    assert not seen and "40/40" in capsys.readouterr().err


def test_minima_are_told_apart_in_any_units_and_a_flat_one_counts_once():
    def wells(p, centre, width):
        return (((p[0] - centre) / width) ** 2 - 1) ** 2 + jnp.maximum(abs(p[1]) - 1, 0) ** 2

    for centre, width in [(0.0, 1e-8), (2459000.5, 0.01)]:
        bounds = np.array([centre - 2 * width, -3]), np.array([centre + 2 * width, 3])
        found = multistart(wells, bounds[1], starts=8, bounds=bounds, args=(centre, width))
        assert_allclose(sorted((x.params[0] - centre) / width for x in found.minima), [-1, 1], 1e-6)
        assert sum(found.counts) == 8


def test_a_fit_from_drawn_starts_has_its_errors():
    t = np.linspace(0, 5, 30)
    y = np.sin(4 * t) + 0.05 * np.random.default_rng(0).normal(size=30)

    def residuals(p):
        return jnp.sin(p["frequency"] * t) - y

    def draw(key):
        return {"frequency": np.float64(jax.random.uniform(key, maxval=8))}

    found = multistart(residuals, draw, starts=16, solver=functools.partial(jaxgd.least_squares))
    alone = jaxgd.least_squares(residuals, {"frequency": 4.0})
    assert len(found.minima) > 2 and found.best.summary() == alone.summary()


def test_a_start_that_needs_many_steps_is_finished_after_the_others(monkeypatch):
    monkeypatch.setattr(whole_runs, "MOST_STEPS", 10)
    found = multistart(himmelblau, np.zeros(2), starts=16, bounds=(-5, 5))
    steps = [x.steps for x in found.results]
    assert min(steps) <= 10 < max(steps) and sum(found.counts) == 16


def guarded(p):
    """Raises below -4, is NaN above 4, and has its minimum at 1."""

    def check(too_low):
        if too_low:
            raise ArithmeticError("outside the model's range")
        return np.int8(0)

    p = p + jax.pure_callback(check, jax.ShapeDtypeStruct((), np.int8), p < -4)
    return jnp.where(p > 4, jnp.nan, (p - 1) ** 2)


def test_starts_that_fail_spoil_no_other_and_if_all_do_it_says_why():
    found = multistart(guarded, -5.0, starts=9, bounds=(-8, 8))
    assert found.counts == [4] and found.results[0].status == Status.DIVERGED
    assert_allclose(found.best.params, 1)
    with pytest.warns(ConvergenceWarning, match=r"(?s)None of the 4.*not finite.*model's range"):
        found = multistart(guarded, -5.0, starts=4, bounds=(-8, -4.5))
    assert (found.best, found.minima, len(found.results)) == (None, [], 4)


def test_a_slow_start_waits_for_the_others_and_ctrl_c_keeps_them():
    def slope_then_well(p):
        return jnp.where(p < -9, -1e-9 * p, (p - 1) ** 2)

    def callback(so_far):
        if so_far.steps > 50_000:
            signal.raise_signal(signal.SIGINT)

    options = {"rule": optax.sgd(0.25), "tol": 1e-12, "max_steps": 10**9, "record_every": 10_000}
    with pytest.raises(jaxgd.Interrupted) as caught:
        multistart(slope_then_well, -10.0, starts=5, bounds=(-10, 99), callback=callback, **options)
    assert caught.value.result.counts == [4] and len(caught.value.result.results) == 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "no bounds.*function that draws"),
        ({"bounds": (0, np.array([1, np.inf]))}, ValueError, r"params\[1\] has 0 and inf"),
        ({"bounds": (0, 1), "starts": 0}, ValueError, "starts must be"),
        ({"bounds": (0, 1), "solver": jaxgd.train}, TypeError, "solver must be"),
        ({"bounds": (0, 1), "loss": "huber"}, TypeError, "options to minimize.*loss"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        multistart(himmelblau, np.zeros(2), **options)
