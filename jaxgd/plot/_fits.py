"""The data, with a model's curve at chosen steps of its run."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxgd._core import checks
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree
from jaxgd.plot._axes import axes_or_new, drawable, label_axes, legend
from jaxgd.plot._thinning import early_heavy, thin_cloud
from jaxgd.plot._trajectory import divergence_note, trajectory_of

CURVES = 6
CROWD = 2000  # more points are drawn smaller
POINTS_ON_A_CURVE = 400


def fits(
    result: Result,
    predict: Callable[[PyTree, jax.Array], ArrayLike],
    x: ArrayLike,
    y: ArrayLike,
    *,
    steps: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the points `(x, y)` and the fitted curve at chosen steps.

    Args:
        result: A run made with `record_params=True`.
        predict: `predict(params, x)` gives the model's value for each row of an array like `x`.
        x: One number a row. The name of a pandas or polars series labels the axis.
        y: The responses, likewise.
        steps: The steps to draw; for one that was not recorded, the nearest record stands in and
            the legend says which. The default is six from the first to the last.
        ax: Where to draw. The default is a new figure.
    """
    path = trajectory_of(result)
    checks.function("predict", predict)
    across, up = column("x", x), column("y", y)
    if len(across) != len(up):
        raise ValueError(f"x has {len(across):,} rows and y has {len(up):,}; expected equal counts")
    across, up = thin_cloud(across, up)
    if not len(across):
        raise ValueError("x and y hold no row in which both are finite")
    records = _records(path.step, np.isfinite(drawable(path.points)).all(axis=1), steps)
    grid = np.linspace(across.min(), across.max(), POINTS_ON_A_CURVE)

    def curve(params: PyTree, inputs: jax.Array) -> jax.Array:
        fitted = jnp.asarray(predict(params, inputs))
        if fitted.size != len(grid):
            raise ValueError(
                f"predict must return one value a row; got shape {fitted.shape} "
                f"for x of shape {inputs.shape}"
            )
        return fitted.ravel()

    inputs = grid.reshape(-1, *np.shape(x)[1:])
    curves = drawable(path.evaluate(curve, path.points[records], (inputs,)))

    ax = axes_or_new(ax)
    crowded = len(across) > CROWD
    handles = ax.plot(across, up, "o", c="0.65", ms=2 if crowded else 4, mew=0, rasterized=crowded)
    colours = colormaps["plasma"](np.linspace(0.85, 0, len(records)))
    for fitted, colour in zip(curves, colours, strict=True):
        handles += ax.plot(grid, fitted, color=colour)
    # A curve far from the data runs out of the picture, rather than flattening the data.
    room = 2 * (np.ptp(up) or abs(up[0]) or 1)
    low, high = ax.get_ylim()
    ax.set_ylim(max(low, min(up.min(), 0) - room), min(high, max(up.max(), 0) + room))
    label_axes(ax, getattr(x, "name", None) or "x", getattr(y, "name", None) or "y")
    labels = ["data", *(f"step {path.step[i]:,}" for i in records)]
    legend(ax, handles, labels, title=divergence_note(result))
    return ax


def column(name: str, values: ArrayLike) -> np.ndarray:
    """The argument `name` as a vector of floats."""
    array = np.asarray(values)
    if array.ndim == 0 or array.size != len(array):
        raise ValueError(f"{name} must hold one number a row, got shape {array.shape}")
    try:
        return array.astype(float).ravel()
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers: {error}") from None


def _records(step: np.ndarray, finite: np.ndarray, wanted: Sequence[int] | None) -> np.ndarray:
    """The records nearest to the `wanted` steps, or by default a few of the `finite` ones."""
    if wanted is None:
        usable = np.flatnonzero(finite) if finite.any() else np.array([0])
        return usable[early_heavy(len(usable), CURVES)]
    chosen = [checks.count("steps", each, minimum=0) for each in np.ravel(wanted)]
    if not chosen or max(chosen) > step[-1]:
        raise ValueError(f"steps must list steps from 0 to {step[-1]:,}, got {wanted!r}")
    return np.unique([np.abs(step - each).argmin() for each in chosen])
