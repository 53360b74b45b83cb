"""What pictures share: their axes and scales, and labels that show text as it was written."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

# Options for any matplotlib call that draws the user's text: "$" and "_" are not markup there.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
COST_LABELS = {"steps": "step", "evaluations": "gradient evaluations", "seconds": "seconds"}
Handle: TypeAlias = Artist | tuple[Artist, ...]  # what an entry of a legend shows
MOST_LINES = 10  # one for each colour of matplotlib's cycle
LARGEST = 1e150  # beyond this, matplotlib's own arithmetic on axis limits overflows


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (7.0, 4.5)) -> Axes:
    """`ax`, or the axes of a new figure of `size` inches whose layout leaves room for labels."""
    if ax is None:
        import matplotlib.pyplot as plt

        return plt.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, got {type(ax).__name__}")
    return ax


def figure_of(ax: Axes) -> Figure:
    """The whole figure that holds `ax`, which may lie in a subfigure."""
    return ax.figure.figure


def drawable(values: object) -> np.ndarray:
    """Floats, with NaN, which matplotlib skips, in place of what a diverging run leaves."""
    array = np.asarray(values).astype(float)
    return np.where(np.abs(array) <= LARGEST, array, np.nan)


def spans_ratio(values: np.ndarray, ratio: float) -> bool:
    """Whether a log scale suits: no number is negative, and two differ by over `ratio` times."""
    positive = values[values > 0]
    return len(positive) > 0 and not np.any(values < 0) and positive.max() / ratio > positive.min()


def label_axes(ax: Axes, x: object, y: object) -> None:
    """Name both axes, with the texts as they were written."""
    ax.set_xlabel(str(x), **VERBATIM)
    ax.set_ylabel(str(y), **VERBATIM)


def count_axis(ax: Axes) -> None:
    """Put whole numbers along x, written out."""
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def legend(
    ax: Axes, handles: Sequence[Handle], labels: Sequence[object], **options: object
) -> None:
    """Draw a legend beside the axes, where it hides nothing, unless `options` give a `loc`."""
    beside = {} if "loc" in options else {"loc": "upper left", "bbox_to_anchor": (1.01, 1.0)}
    # matplotlib drops a label that starts with "_", so the texts are filled in afterwards.
    style: dict[str, Any] = {"frameon": False, **beside, **options}
    box = ax.legend(handles, [""] * len(handles), **style)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=str(label), **VERBATIM)
