"""The axis of a GLM's penalties, which its coefficients and its held-out risk are drawn against."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxgd import glm
from jaxgd.plot._axes import label_axes


def penalty_axis(ax: Axes, path: glm.Path, label: str) -> None:
    """Let the penalty fall from left to right, with the slopes in use counted along the top."""
    penalties, positive = path.penalties, path.penalties[path.penalties > 0]
    if len(positive) == len(penalties):
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=positive.min(initial=1), linscale=0.3)
    ax.xaxis.set_inverted(True)
    label_axes(ax, "penalty", label)
    places = np.unique(np.linspace(0, len(penalties) - 1, 8).astype(int))
    for penalty, size in zip(penalties[places], path.sizes[places], strict=True):
        ax.annotate(
            f"{size:,}",
            xy=(penalty, 1),
            xycoords=("data", "axes fraction"),
            xytext=(0, 4),
            textcoords="offset points",
            ha="center",
            annotation_clip=False,
        )
    ax.set_title("slopes in use", fontsize="medium", pad=19)


def mark_choices(ax: Axes, result: glm.CrossValidation) -> tuple[list[Line2D], list[str]]:
    """Draw a line at each penalty that was chosen. Return what a legend needs."""
    chosen = {
        "best": (result.best_penalty, "--"),
        "one standard error": (result.one_standard_error_penalty, ":"),
    }
    handles = [ax.axvline(x, c="0.2", ls=style, lw=1) for x, style in chosen.values()]
    return handles, [f"{name}, {x:.3g}" for name, (x, _) in chosen.items()]
