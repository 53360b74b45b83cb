"""A finished fit: the data, the curve with its confidence band, and the residuals."""

from collections.abc import Callable

import jax
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxgd._core import checks
from jaxgd._core.entries import entries_of, entry_names, in_float64, with_entries
from jaxgd._core.estimates import quantile
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree
from jaxgd._minimize import Uncertainty
from jaxgd.plot._axes import VERBATIM, Handle, axes_or_new, drawable, label_axes, legend
from jaxgd.plot._fits import CROWD, POINTS_ON_A_CURVE, column
from jaxgd.plot._thinning import thin_cloud

STEP = 1e-3  # of a standard error, for the curve's slopes


def curve(
    fit: Result | Uncertainty,
    predict: Callable[[PyTree, np.ndarray], ArrayLike],
    x: ArrayLike,
    y: ArrayLike,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the points `(x, y)`, the fitted curve and its band, with the residuals beneath.

    Args:
        fit: The result of `least_squares`, or of `jaxgd.uncertainty`.
        predict: `predict(params, x)` gives the model's value for each row of a sorted array.
        x: One number a row. The name of a pandas or polars series labels the axis.
        y: The responses, likewise; or a column of them for each of several outputs.
        level: Of the band, which holds the true curve at each x, and not new data.
        ax: Where to draw; it gives up its lowest quarter. The default is a new figure.

    Returns:
        The axes of the curve.
    """
    if not isinstance(fit, Result | Uncertainty) or np.ndim(fit.covariance) != 2:
        raise TypeError(
            "fit must have a covariance: pass one result of least_squares, or for minimize, "
            "jaxgd.uncertainty(nll, result)"
        )
    checks.function("predict", predict)
    reach = quantile(level, float(fit.degrees_of_freedom) if isinstance(fit, Result) else np.inf)
    across = column("x", x)
    outputs = [column("y", each) for each in (np.asarray(y).T if np.ndim(y) == 2 else [y])]
    up = np.column_stack(outputs)
    if len(across) != len(up):
        raise ValueError(f"x has {len(across):,} rows and y has {len(up):,}; expected equal counts")
    across, up = across[np.isfinite(across)], up[np.isfinite(across)]
    if not np.isfinite(up).any():
        raise ValueError("x and y hold no row in which both are finite")
    # One array for the curve and the data, so that a costly model is compiled once.
    grid = np.linspace(across.min(), across.max(), POINTS_ON_A_CURVE)
    inputs, places = np.unique(np.concatenate([grid, across]), return_inverse=True)
    on_grid, on_data = places[: len(grid)], places[len(grid) :]

    def values(params: PyTree) -> np.ndarray:
        with jax.enable_x64(True):
            fitted = np.asarray(predict(params, inputs.reshape(-1, *np.shape(x)[1:])), float)
        if fitted.shape[:1] != inputs.shape or fitted.size != len(inputs) * len(outputs):
            raise ValueError(
                f"predict must return {len(outputs)} value{'s' * (len(outputs) > 1)} a row, as y "
                f"has; got shape {fitted.shape} for {len(inputs)} rows of x"
            )
        return fitted.reshape(len(inputs), -1)

    fitted, errors = drawable(values(in_float64(fit.params))), _errors(fit, values)
    ax = axes_or_new(ax, size=(7.0, 5.5))
    beneath = _axes_beneath(ax)
    handles: list[Handle] = []
    for k, observed in enumerate(up.T):
        colour, line = f"C{k}", fitted[on_grid, k]
        handles += _draw_dots(ax, across, observed, colour)
        handles += ax.plot(grid, line, color=colour)
        if errors is not None:
            margin = drawable(reach * errors[on_grid, k])
            band = ax.fill_between(
                grid, line - margin, line + margin, color=colour, alpha=0.25, lw=0
            )
            handles.append(band)
        _draw_dots(beneath, across, observed - fitted[on_data, k], colour)
    beneath.axhline(0, color="0.4", lw=0.8)
    label_axes(beneath, getattr(x, "name", None) or "x", "residual")
    ax.set_ylabel(str(getattr(y, "name", None) or "y"), **VERBATIM)
    labels = ["data", "fit"] if errors is None else ["data", "fit", f"{100 * level:g}% band"]
    note = "no band: errors\nare not finite" if errors is None else None
    if len(outputs) > 1:
        names = getattr(y, "columns", range(len(outputs)))
        labels = [f"{name}: {label}" for name in names for label in labels]
    legend(ax, handles, labels, title=note)
    return ax


def _errors(fit: Result | Uncertainty, values: Callable[[PyTree], np.ndarray]) -> np.ndarray | None:
    """The standard error of each of `values`, or `None` if some parameter has none.

    The slopes are differences, so `values` is compiled once, and need not be written in JAX.
    """
    params, errors = in_float64(fit.params), entries_of(fit.standard_errors)
    if isinstance(fit, Uncertainty):
        errors = np.where(np.isnan(errors), 0, errors)  # a bound holds these
    if not np.isfinite(errors).all():
        return None
    place = {name: index for index, name in enumerate(entry_names(params))}
    varies = errors > 0
    places = np.array([place[name] for name in entry_names(fit.standard_errors)])[varies]
    covariance, errors = np.asarray(fit.covariance, float)[np.ix_(varies, varies)], errors[varies]
    variances, axes = np.linalg.eigh(covariance / errors / errors[:, None])
    centre, total = entries_of(params), 0 * values(params)
    for direction in (errors[:, None] * axes * np.sqrt(np.maximum(variances, 0))).T:
        move = np.zeros_like(centre)
        move[places] = STEP * direction
        ahead, behind = (values(with_entries(params, centre + x)) for x in (move, -move))
        total = np.hypot(total, (ahead - behind) / (2 * STEP))
    return total


def _draw_dots(ax: Axes, x: np.ndarray, y: np.ndarray, colour: str) -> list[Handle]:
    crowded = len(x) > CROWD
    size = 2 if crowded else 4
    return [
        *ax.plot(
            *thin_cloud(x, y), "o", alpha=0.6, color=colour, ms=size, mew=0, rasterized=crowded
        )
    ]


def _axes_beneath(ax: Axes) -> Axes:
    """New axes in the lowest quarter of the place of `ax`, with which they share x."""
    ax.tick_params(labelbottom=False)
    if (cell := ax.get_subplotspec()) is not None:
        rows = cell.subgridspec(2, 1, height_ratios=(3, 1), hspace=0.05)
        ax.set_subplotspec(rows[0])
        return ax.figure.add_subplot(rows[1], sharex=ax)
    left, bottom, width, height = ax.get_position().bounds
    ax.set_position((left, bottom + 0.27 * height, width, 0.73 * height))
    return ax.figure.add_axes((left, bottom, width, 0.25 * height), sharex=ax)
