"""Pictures of a run against its steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxgd._core import checks
from jaxgd._core.result import History, Result
from jaxgd._core.trees import Array
from jaxgd.plot._axes import (
    COST_LABELS,
    MOST_LINES,
    axes_or_new,
    count_axis,
    drawable,
    label_axes,
    legend,
    spans_ratio,
)
from jaxgd.plot._thinning import thin_line
from jaxgd.plot._trajectory import divergence_note, leaf_name, recorded_steps, trajectory_of

MOST_DOTS = 50  # validations that each get a dot


def history(
    result: Result | Mapping[Any, Result],
    what: str = "value",
    *,
    against: str = "steps",
    ax: Axes | None = None,
) -> Axes:
    """Draw a recorded quantity over the course of one run or several.

    The scale is logarithmic when the numbers span more than two powers of ten. A cross marks the
    last finite record of a diverged run.

    Args:
        result: A `Result`, or a dict of them by name.
        what: "value" (drawn with the validation loss, if there is one), "grad_norm", or the name
            of a metric, which is drawn for training and for validation where each has it.
        against: "steps", or "evaluations", which counts the gradients of line searches too.
        ax: Where to draw. The default is a new figure.
    """
    checks.choice("against", against, ("steps", "evaluations"))
    runs = result if isinstance(result, Mapping) else {None: result}
    if not runs:
        raise ValueError("result is an empty dict; expected at least one run")
    curves = {name: _curves_of(run, what, against) for name, run in runs.items()}
    ax = axes_or_new(ax)
    handles, labels = [], []
    for name, (training, validation) in curves.items():
        colour = None
        if training is not None:
            (line,) = ax.plot(*thin_line(*training), marker="o" if len(training.x) == 1 else "")
            note = _mark_divergence(ax, runs[name], line)
            colour = line.get_color() if len(runs) > 1 else None
            handles.append(line)
            labels.append(_joined(name, None if validation is None else "training", note))
        if validation is not None:
            style = ".--" if len(validation.x) < MOST_DOTS else "--"
            handles += ax.plot(*thin_line(*validation), style, c=colour)
            labels.append(_joined(name, "validation"))
    drawn = np.concatenate([np.asarray(line.get_ydata()) for line in ax.get_lines()])
    ax.set_yscale("log" if spans_ratio(drawn, 100) else "linear")
    count_axis(ax)
    label_axes(ax, COST_LABELS[against], "largest gradient entry" if what == "grad_norm" else what)
    if len(labels) > 2:
        legend(ax, handles, labels)
    elif any(labels):
        legend(ax, handles, labels, loc="best")
    return ax


def params(
    result: Result, *, names: Sequence[object] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each parameter against the step. Of more than ten, the ten that move most are drawn.

    A complex parameter gives two lines.

    Args:
        result: A run made with `record_params=True`.
        names: A label for each number of the flattened parameters. The default is their place in
            the pytree.
        ax: Where to draw. The default is a new figure.
    """
    path = trajectory_of(result, names)
    points = drawable(path.points)
    travel = np.fmax.reduce(points) - np.fmin.reduce(points)
    shown = np.sort(np.argsort(-travel, kind="stable")[:MOST_LINES])
    ax = axes_or_new(ax)
    lines = [ax.plot(*thin_line(path.step, points[:, i]))[0] for i in shown]
    notes = {note for line in lines if (note := _mark_divergence(ax, result, line))}
    typical = np.abs(path.answer).max() or 1.0
    if notes and np.nanmax(travel) > 1e3 * typical:
        ax.set_yscale("symlog", linthresh=typical)
    if len(shown) < len(travel):
        notes.add(f"{len(shown)} of {len(travel):,}")
    count_axis(ax)
    label_axes(ax, "step", "parameter")
    legend(ax, lines, [path.names[i] for i in shown], title="\n".join(sorted(notes)))
    return ax


def _mark_divergence(ax: Axes, result: Result, line: Line2D) -> str | None:
    """If the run diverged, put a cross on the line's last finite point and return words for it."""
    if note := divergence_note(result):
        x, y = np.asarray(line.get_xydata()).T
        finite = np.isfinite(y)
        ax.scatter(x[finite][-1:], y[finite][-1:], marker="x", s=60, color=line.get_color())
    return note


class _Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class _Curves(NamedTuple):
    training: _Curve | None
    validation: _Curve | None


def _curves_of(result: Result, what: str, against: str) -> _Curves:
    """The record of `what` in training and in validation, where each has it."""
    step, records = recorded_steps(result), result.history
    trained, validated = _training_columns(records), _validation_columns(records)
    checks.choice("what", what, tuple(trained | validated))
    if against == "evaluations" and records.evaluations is None:
        raise ValueError("this run did not record its evaluations; use against='steps'")
    cost = step if against == "steps" else np.asarray(records.evaluations)[: len(step)]
    training = validation = None
    if what in trained:
        training = _Curve(cost, drawable(trained[what])[: len(step)])
    if what in validated:
        at = np.asarray(records.validation_step)
        at = at if against == "steps" else np.interp(at, step, cost)
        validation = _Curve(at, drawable(validated[what]))
    return _Curves(training, validation)


def _training_columns(records: History) -> dict[str, Array]:
    metrics = jax.tree.leaves_with_path(records.metrics)
    columns = {leaf_name(key, "metrics"): x for key, x in metrics if np.ndim(x) == 1}
    columns |= {"value": records.value, "grad_norm": records.grad_norm}
    return {name: x for name, x in columns.items() if x is not None}


def _validation_columns(records: History) -> dict[str, Array]:
    if records.validation is None:
        return {}
    return (records.validation_metrics or {}) | {"value": records.validation}


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part is not None)
