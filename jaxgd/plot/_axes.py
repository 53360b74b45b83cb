"""What pictures share: their axes, and labels that show the user's text as it was written."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

# Options for any matplotlib call that draws the user's text: "$" and "_" are not markup there.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
COST_LABELS = {"steps": "step", "evaluations": "gradient evaluations"}
MOST_LINES = 10  # one for each colour of matplotlib's cycle
MOST_BARS = 20


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (7.0, 4.5)) -> Axes:
    """`ax`, or the axes of a new figure of `size` inches whose layout leaves room for labels."""
    if ax is None:
        import matplotlib.pyplot as plt

        return plt.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, got {type(ax).__name__}")
    return ax


def label_axes(ax: Axes, x: object, y: object) -> None:
    ax.set_xlabel(str(x), **VERBATIM)
    ax.set_ylabel(str(y), **VERBATIM)


def count_axis(ax: Axes) -> None:
    """Whole numbers along x, written out."""
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def legend(ax: Axes, handles: Sequence[Any], labels: Sequence[object], **options: Any) -> None:
    """A legend beside the axes, where it hides nothing, unless `options` place it elsewhere."""
    beside = {} if "loc" in options else {"loc": "upper left", "bbox_to_anchor": (1.01, 1.0)}
    # matplotlib drops a label that starts with "_", so the texts are filled in afterwards.
    box = ax.legend(handles, [""] * len(handles), **{"frameon": False, **beside, **options})
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=str(label), **VERBATIM)


def bars(values: dict[str, float], label: str, ax: Axes | None) -> Axes:
    """A bar for each of the largest values that are not zero."""
    used = sorted((name for name in values if values[name]), key=lambda name: -values[name])
    shown = used[:MOST_BARS]
    ax = axes_or_new(ax, (7.0, 1.6 + 0.25 * len(shown)))
    ax.barh(range(len(shown)), [values[name] for name in shown])
    ax.set_yticks(range(len(shown)), shown, **VERBATIM)
    ax.set_ylim(max(len(shown), 1) - 0.4, -0.6)
    label_axes(ax, label, "learner" if shown == used else f"first {MOST_BARS} of {len(used):,}")
    return ax
