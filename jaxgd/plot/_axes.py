"""What every picture shares: its axes, and labels that show the user's text as it was written."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

# Options for any matplotlib call that draws the user's text: "$" and "_" are not markup there.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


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


def legend(ax: Axes, handles: Sequence[Any], labels: Sequence[object], **options: Any) -> None:
    """A legend beside the axes, where it hides nothing, unless `options` place it elsewhere."""
    beside = {} if "loc" in options else {"loc": "upper left", "bbox_to_anchor": (1.01, 1.0)}
    # matplotlib drops a label that starts with "_", so the texts are filled in afterwards.
    box = ax.legend(handles, [""] * len(handles), **{"frameon": False, **beside, **options})
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=str(label), **VERBATIM)
