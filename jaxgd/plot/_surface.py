"""A run's path over the contours of its objective, still and animated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm

from jaxgd._core import checks
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree
from jaxgd.plot._axes import axes_or_new, drawable, figure_of, label_axes, legend
from jaxgd.plot._thinning import FEW, early_heavy
from jaxgd.plot._trajectory import divergence_note, trajectory_of

GRID = 120  # points along each side
LEVELS = 16
MOST_ARROWS = 200
PAST_THE_BEST = 3  # records of a diverged run that still set the view
COLOUR = "#c2182b"

Limits = tuple[tuple[float, float], tuple[float, float]]


def contour(
    result: Result,
    fun: Callable[..., PyTree],
    *,
    args: tuple[PyTree, ...] = (),
    coordinates: tuple[int, int] | None = None,
    limits: Limits | None = None,
    names: Sequence[object] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the contours of `fun`, and the run's path over them as arrows.

    The levels are quantiles of the surface, so a narrow valley shows as well as a bowl. A diverged
    run is followed until just after its best point.

    Args:
        result: A run made with `record_params=True`.
        fun: The objective, `fun(params, *args)`. Of `(value, aux)`, the value is drawn. For a
            fit of `least_squares` it may give the residuals, whose sum of squares is drawn.
        args: Its extra arguments.
        coordinates: Which two numbers of the flattened parameters to draw, if there are more than
            two. The others are held at the run's answer.
        limits: `((left, right), (bottom, top))`. The default frames the path.
        names: A label for each number of the flattened parameters.
        ax: Where to draw. The default is a new figure.
    """
    ax, _, trail = _scene(
        result, fun, args, coordinates=coordinates, limits=limits, names=names, ax=ax
    )
    _arrows(ax, trail)
    ax.plot(*trail[early_heavy(len(trail), FEW)].T, color=COLOUR, linewidth=1)
    return ax


def animate(
    result: Result,
    fun: Callable[..., PyTree],
    *,
    args: tuple[PyTree, ...] = (),
    coordinates: tuple[int, int] | None = None,
    limits: Limits | None = None,
    names: Sequence[object] | None = None,
    frames: int = 60,
    fps: float = 8.0,
    ax: Axes | None = None,
) -> FuncAnimation:
    """Animate the picture of `contour`, with the path growing step by step.

    Save it with `.save("run.gif", writer="pillow")`, or show `.to_jshtml()` in a notebook.

    Args:
        result: A run made with `record_params=True`.
        fun: The objective, as for `contour`.
        args: As for `contour`.
        coordinates: As for `contour`.
        limits: As for `contour`.
        names: As for `contour`.
        frames: The most frames to make. A longer run speeds up as it goes.
        fps: Frames a second.
        ax: Where to draw. The default is a new figure.
    """
    frames = checks.count("frames", frames)
    fps = checks.number_between("fps", fps, 0, np.inf)
    own_figure = ax is None
    axes, step, trail = _scene(
        result, fun, args, coordinates=coordinates, limits=limits, names=names, ax=ax
    )
    values = np.asarray(result.history.value).astype(float)
    (line,) = axes.plot([], [], color=COLOUR, linewidth=1, marker="o", markevery=[-1])
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85}
    caption = axes.text(0.03, 0.97, "", transform=axes.transAxes, va="top", bbox=box, zorder=5)
    arrows: list[Artist] = []

    def draw(record: int) -> list[Artist]:
        while arrows:
            arrows.pop().remove()
        so_far = trail[: record + 1]
        arrows.append(_arrows(axes, so_far))
        line.set_data(*so_far[early_heavy(len(so_far), FEW)].T)
        caption.set_text(f"step {step[record]:,}\nvalue {values[record]:.5g}")
        return [*arrows, line, caption]

    figure = figure_of(axes)
    if own_figure:
        # Laying the figure out once halves the cost of a frame, and keeps the frames from shaking.
        figure.draw_without_rendering()
        figure.set_layout_engine(None)
    return _Animation(figure, draw, list(early_heavy(len(trail), frames)), interval=1000 / fps)


class _Animation(FuncAnimation):
    """An animation that draws each frame only once while it is saved."""

    def _post_draw(self, *args: object) -> None:
        # While it saves, matplotlib would also draw each frame for the screen, doubling the time.
        if not self._fig.canvas.is_saving():  # type: ignore[attr-defined]
            super()._post_draw(*args)  # type: ignore[misc]


class _Scene(NamedTuple):
    ax: Axes
    step: np.ndarray
    trail: np.ndarray  # the two coordinates at each record, as far as the path is drawn


def _scene(
    result: Result,
    fun: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    *,
    coordinates: tuple[int, int] | None,
    limits: Limits | None,
    names: Sequence[object] | None,
    ax: Axes | None,
) -> _Scene:
    """Draw all but the path."""
    path = trajectory_of(result, names)
    checks.function("fun", fun)
    pair = _pair(coordinates, len(path.names))
    trail, end = drawable(path.points[:, pair]), path.answer[pair]
    if note := divergence_note(result):
        values = np.nan_to_num(drawable(result.history.value)[: len(trail)], nan=np.inf)
        trail = trail[: np.argmin(values) + 1 + PAST_THE_BEST]
    trail = trail[: max(1, np.logical_and.accumulate(np.isfinite(trail).all(axis=1)).sum())]
    view = _frame(np.vstack([trail, end])) if limits is None else _checked_limits(limits)
    xs, ys = (np.linspace(low, high, GRID) for low, high in view)
    objective = _Objective(fun, result)
    grid = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    values = path.evaluate(objective, grid, args, columns=np.array(pair))
    heights = drawable(values).reshape(GRID, GRID)

    ax = axes_or_new(ax, (6.4, 5.4))
    _draw_levels(ax, xs, ys, heights, objective.name)
    marks: dict[str, Any] = {"linestyle": "", "markeredgecolor": "black", "zorder": 4}
    handles = ax.plot(*trail[0], marker="o", color="white", **marks)
    handles += ax.plot(*end, marker="*", markersize=13, color="gold", **marks)
    labels = ["start", f"best point; {note}" if note else f"after {int(result.steps):,} steps"]
    legend(ax, handles, labels, loc="lower center", bbox_to_anchor=(0.5, 1.0), ncols=2)
    label_axes(ax, *(path.names[i] for i in pair))
    ax.set(xlim=view[0], ylim=view[1])
    return _Scene(ax, path.step, trail)


def _pair(coordinates: tuple[int, int] | None, size: int) -> list[int]:
    """The indices of the two parameters to draw, of `size` in all."""
    if size < 2 or (coordinates is None and size > 2):
        hint = "; choose them with coordinates=(i, j)" if size > 2 else "; try plot.params"
        raise ValueError(f"contours need two parameters, and this run has {size:,}{hint}")
    chosen = (0, 1) if coordinates is None else np.ravel(coordinates)
    pair = [checks.count("coordinates", i, minimum=0) for i in chosen]
    if len(set(pair)) != 2 or len(pair) != 2 or max(pair) >= size:
        raise ValueError(f"coordinates must be two indices below {size:,}, got {coordinates!r}")
    return pair


def _frame(points: np.ndarray) -> np.ndarray:
    """Limits that hold the points with a margin, with a row for each axis."""
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    span = high - low
    # A coordinate that hardly moved borrows its width from the other, or from its own size.
    size = np.maximum(np.abs(high), span.max())
    margin = 0.3 * np.where(span > 1e-6 * np.abs(high), span, np.where(size > 0, size, 1))
    return np.column_stack([low - margin, high + margin])


def _checked_limits(limits: Limits) -> np.ndarray:
    view = np.asarray(limits, dtype=float)
    if view.shape != (2, 2) or not np.isfinite(view).all() or np.any(view[:, 0] >= view[:, 1]):
        raise ValueError(f"limits must be ((left, right), (bottom, top)), got {limits!r}")
    return view


class _Objective:
    """The height of the surface: the value of `fun`, or the sum of its squared residuals.

    Its `name` says which, once it has been called.
    """

    def __init__(self, fun: Callable[..., PyTree], result: Result) -> None:
        self._fun, self.name = fun, "value"
        self._is_fit, self._has_aux = result.covariance is not None, result.aux is not None

    def __call__(self, params: PyTree, *args: object) -> jax.Array:
        output = self._fun(params, *args)
        # A fit's residuals may be a tuple themselves.
        if isinstance(output, tuple) and (self._has_aux or not self._is_fit):
            output = output[0]
        leaves = jax.tree.leaves(output)
        if not self._is_fit or [np.shape(x) for x in leaves] == [()]:
            return checks.real_scalar("fun", output)
        self.name = "sum of squares"
        return jnp.sum(jnp.array([jnp.sum(jnp.abs(x) ** 2) for x in leaves]))


def _draw_levels(ax: Axes, xs: np.ndarray, ys: np.ndarray, heights: np.ndarray, name: str) -> None:
    """Draw filled contours at quantiles of the heights, with a colour bar called `name`."""
    finite = heights[np.isfinite(heights)]
    if finite.size == 0 or np.ptp(finite) == 0:
        return
    levels = np.unique(np.quantile(finite, np.linspace(0, 1, LEVELS + 1) ** 1.5))
    shades = BoundaryNorm(levels, 200)  # the palette's darkest end would hide the arrows
    bands = ax.contourf(xs, ys, heights, levels, cmap="GnBu", norm=shades)
    ax.contour(xs, ys, heights, levels, colors="0.35", linewidths=0.4, linestyles="solid")
    # Enough digits to tell neighbouring levels apart.
    digits = np.log10(np.max(np.abs(levels[1:]) / np.diff(levels)) + 1)
    ax.figure.colorbar(bands, ax=ax, label=name, format=f"%.{int(np.clip(digits + 2, 3, 15))}g")


def _arrows(ax: Axes, trail: np.ndarray) -> Artist:
    """Draw an arrow for each step, or for some of them if there are many."""
    starts = early_heavy(len(trail) - 1, MOST_ARROWS)
    steps = trail[starts + 1] - trail[starts]
    to_scale: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1}
    return ax.quiver(*trail[starts].T, *steps.T, color=COLOUR, width=0.006, zorder=3, **to_scale)
