"""`plot.curve` draws a fit's data, curve, band and residuals."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import plot

X = np.random.default_rng(0).uniform(0, 4, 9)
Y = 1 + 2 * X + np.random.default_rng(1).normal(size=9)


def line(p, x):
    return p["a"] + p["b"] * x


@pytest.fixture(scope="module")
def fit():
    return jaxgd.least_squares(lambda p: line(p, X) - Y, {"a": 0.0, "b": 0.0})


def band_of(ax):
    """The band's two edges at each point of the curve."""
    corners, grid = ax.collections[0].get_paths()[0].vertices, ax.lines[1].get_xdata()
    edges = [corners[corners[:, 0] == x, 1] for x in grid]
    return grid, np.array([[y.min(), y.max()] for y in edges])


def test_the_band_and_the_residuals_are_statsmodels(fit):
    sm = pytest.importorskip("statsmodels.api")
    theirs = sm.OLS(Y, sm.add_constant(X)).fit()
    ax = plot.curve(fit, line, X, Y, level=0.9)
    grid, band = band_of(ax)
    assert_allclose(band, theirs.get_prediction(sm.add_constant(grid)).conf_int(alpha=0.1), 1e-6)
    assert_allclose(ax.figure.axes[1].lines[0].get_xydata(), np.c_[X, theirs.resid], 1e-6)
    assert [x.get_text() for x in ax.get_legend().get_texts()] == ["data", "fit", "90% band"]
    ax.figure.canvas.draw()


def test_a_likelihoods_band_for_two_outputs_within_the_callers_axes(fit):
    errors = jaxgd.uncertainty(lambda p: jnp.sum((line(p, X) - Y) ** 2) / 2, fit)
    _, (left, right) = plt.subplots(1, 2)
    place = right.get_position()
    plot.curve(errors, lambda p, x: np.c_[line(p, x), -line(p, x)], X, np.c_[Y, -Y], ax=right)
    grid, band = band_of(right)
    assert_allclose(
        np.ptp(band, axis=1) / 2, 1.959964 * errors.of(lambda p: line(p, grid))[1], 1e-6
    )
    beneath = left.figure.axes[2].get_position()
    assert_allclose(
        [beneath.x0, beneath.y0, right.get_position().y1], [place.x0, place.y0, place.y1]
    )
    assert len(right.collections) == 2 and not left.lines


def test_bad_input_is_named(fit):
    with pytest.raises(ValueError, match="1 value a row"):
        plot.curve(fit, lambda p, x: p["a"], X, Y)
    with pytest.raises(ValueError, match="equal counts"):
        plot.curve(fit, line, X, Y[1:])
    with pytest.raises(TypeError, match="must have a covariance"):
        plot.curve(fit.params, line, X, Y)
