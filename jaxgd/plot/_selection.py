"""Pictures that help to choose a number of steps, a penalty or a set of learners."""

import collections

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxgd import glm
from jaxgd.boosting import BoostedModel, Criterion, CrossValidation, Stability
from jaxgd.boosting._selection.aic import TITLES
from jaxgd.plot._axes import VERBATIM, axes_or_new, count_axis, drawable, label_axes, legend
from jaxgd.plot._penalty_axis import mark_choices, penalty_axis

MOST_BARS = 20


def selection(
    result: Criterion | CrossValidation | Stability | BoostedModel | glm.CrossValidation,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw a criterion against the step with its minimum marked, or selection frequencies.

    Args:
        result: What `aic` or `cross_validate` returned, for its curve; what `stability` returned,
            for its frequencies and cutoff; or a boosted model, for each learner's share of steps.
            For `glm.cross_validate`, the risk against the penalty, with its standard errors.
        ax: Where to draw. The default is a new figure.
    """
    if isinstance(result, Criterion):
        return _draw_criterion(result, axes_or_new(ax))
    if isinstance(result, CrossValidation):
        return _draw_folds(result, axes_or_new(ax))
    if isinstance(result, glm.CrossValidation):
        return _draw_penalties(result, axes_or_new(ax))
    if isinstance(result, Stability):
        ax = _bars(result.frequency, "selection frequency", ax)
        for bar in ax.containers[-1][len(result.stable) :]:
            bar.set_color("0.75")
        ax.set_xlim(0, 1.02)
        legend(ax, [ax.axvline(result.cutoff, c="C3", ls="--")], [f"cutoff {result.cutoff:g}"])
        return ax
    if isinstance(result, BoostedModel):
        wins = collections.Counter(result.selected)
        return _bars({name: wins[name] / result.steps for name in wins}, "share of steps", ax)
    raise TypeError(
        "result must come from jaxgd.boosting's aic, cross_validate, stability or fit, or from "
        f"jaxgd.glm.cross_validate, got {type(result).__name__}"
    )


def importance(model: BoostedModel, *, ax: Axes | None = None) -> Axes:
    """Draw by how much each selected learner lowered the risk; the first twenty if there are more.

    Args:
        model: What `jaxgd.boosting.fit` returned.
        ax: Where to draw. The default is a new figure.
    """
    if not isinstance(model, BoostedModel):
        raise TypeError(f"model must come from jaxgd.boosting.fit, got {type(model).__name__}")
    return _bars(model.importance(), "fall in risk", ax)


def _bars(values: dict[str, float], label: str, ax: Axes | None) -> Axes:
    """Draw a bar for each of the largest values that are not zero."""
    used = sorted((name for name in values if values[name]), key=lambda name: -values[name])
    shown = used[:MOST_BARS]
    ax = axes_or_new(ax, (7.0, 1.6 + 0.25 * len(shown)))
    ax.barh(range(len(shown)), [values[name] for name in shown])
    ax.set_yticks(range(len(shown)), shown, **VERBATIM)
    ax.set_ylim(max(len(shown), 1) - 0.4, -0.6)
    label_axes(ax, label, "learner" if shown == used else f"first {MOST_BARS} of {len(used):,}")
    return ax


def _draw_criterion(result: Criterion, ax: Axes) -> Axes:
    best = result.best_steps
    ax.plot(np.arange(1, len(result.values) + 1), drawable(result.values))
    legend(
        ax,
        [_mark_lowest(ax, best, result.values[best - 1])],
        [f"lowest at step {best:,}"],
        loc="best",
    )
    label_axes(ax, "step", TITLES[result.method])
    return ax


def _draw_folds(result: CrossValidation, ax: Axes) -> Axes:
    best, mean = result.best_steps, result.risk.mean(axis=0)
    folds = ax.plot(drawable(result.risk).T, c="0.8", lw=0.8)
    handles = [folds[0], *ax.plot(drawable(mean), lw=2), _mark_lowest(ax, best, mean[best])]
    legend(ax, handles, ["each fold", "mean", f"lowest at step {best:,}"], loc="best")
    label_axes(ax, "step", "held-out risk")
    return ax


def _draw_penalties(result: glm.CrossValidation, ax: Axes) -> Axes:
    penalties, mean, error = result.path.penalties, result.mean_risk, result.risk_error
    band = ax.fill_between(
        penalties, drawable(mean - error), drawable(mean + error), alpha=0.2, lw=0
    )
    line = ax.plot(penalties, drawable(mean), ".-", c="C0", ms=4)[0]
    penalty_axis(ax, result.path, "held-out mean deviance")
    handles, labels = mark_choices(ax, result)
    legend(ax, [(band, line), *handles], ["mean ± standard error", *labels])
    return ax


def _mark_lowest(ax: Axes, step: int, value: float) -> Line2D:
    """Mark the lowest point of a curve against the step."""
    count_axis(ax)
    ax.axvline(step, c="C3", ls=":", lw=1)
    return ax.plot(step, value, "o", c="C3")[0]
