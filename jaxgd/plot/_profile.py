"""The performance profiles of a benchmark."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from jaxgd._studies.profiles import LARGEST_RATIO
from jaxgd._studies.report import Report
from jaxgd.plot._axes import axes_or_new, label_axes, legend

DASHES = ((0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (2, 2)), (0, (8, 3)))
THICKEST, THINNEST = 3.2, 1.2


def profile(report: Report, against: str = "evaluations", *, ax: Axes | None = None) -> Axes:
    """Draw the share of the problems that each rule solves within a factor of the quickest.

    The height at 1 is the share on which it is the quickest. The mean height is its score, which
    the legend gives.

    Args:
        report: What `benchmark` returned.
        against: The cost: "evaluations", "steps" or "seconds".
        ax: Where to draw. The default is a new figure.
    """
    if not isinstance(report, Report):
        raise TypeError(f"report must be a jaxgd.Report, got {type(report).__name__}")
    if not report.studies:
        raise ValueError("report holds no finished problems")
    areas, ratios = report.areas(against), report.ratios(against)
    ax = axes_or_new(ax)
    lines = []
    # Profiles often coincide, so each is thinner than those beneath it, and has other dashes.
    widths = np.linspace(THICKEST, THINNEST, len(areas))
    styles = itertools.chain(["-"], itertools.cycle(DASHES))
    for name, width, dashes in zip(areas, widths, styles, strict=False):
        own = np.array(list(ratios[name].values()))
        x = np.unique([1, *own[own < LARGEST_RATIO], LARGEST_RATIO])
        shares = np.mean(own <= x[:, None], axis=1)
        # A rule keeps its colour in every picture, wherever it ranks.
        colour = f"C{list(ratios).index(name)}"
        lines += ax.step(x, shares, where="post", color=colour, linewidth=width, linestyle=dashes)
    ax.set(xlim=(1, LARGEST_RATIO), ylim=(-0.03, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 5, 10]))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    label_axes(ax, f"{against} to target, relative to the quickest rule", "problems solved")
    legend(
        ax, lines, [f"{name} ({area:.2f})" for name, area in areas.items()], title="rule (score)"
    )
    return ax
