"""Pictures of a run against its steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxgd._core import checks
from jaxgd._core.result import Result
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


def history(
    result: Result | Mapping[Any, Result],
    what: str = "value",
    *,
    against: str = "steps",
    ax: Axes | None = None,
) -> Axes:
    """Draw a recorded figure over the course of one run or several.

    The scale is logarithmic when the numbers span more than two powers of ten. A cross marks the
    last finite record of a diverged run.

    Args:
        result: A `Result`, or a dict of them by name.
        what: "value" (drawn with the validation loss, if there is one), "grad_norm", or the name
            of a metric, which is drawn for training and for validation where each has it.
        against: "steps" or "evaluations".
        ax: Where to draw. The default is a new figure.
    """
    checks.choice("against", against, ("steps", "evaluations"))
    runs = result if isinstance(result, Mapping) else {None: result}
    if not runs:
        raise ValueError("result is an empty dict; expected at least one run")
    curves = {name: _curve(run, what, against) for name, run in runs.items()}
    ax = axes_or_new(ax)
    handles, labels = [], []
    for name, run in runs.items():
        step, cost, values = curves[name]
        held_out, colour = _validations(run).get(what), None
        if values is not None:
            (line,) = ax.plot(*thin_line(cost, values), marker="o" if len(values) == 1 else "")
            note = _mark_divergence(ax, run, line)
            colour = line.get_color() if len(runs) > 1 else None
            handles.append(line)
            labels.append(_joined([name, None if held_out is None else "training", note]))
        if held_out is not None:
            at = np.asarray(run.history.validation_step)
            at = at if against == "steps" else np.interp(at, step, cost)
            style = ".--" if len(at) < 50 else "--"
            handles += ax.plot(*thin_line(at, drawable(held_out)), style, c=colour)
            labels.append(_joined([name, "validation"]))
    drawn = np.concatenate([np.asarray(line.get_ydata()) for line in ax.get_lines()])
    ax.set_yscale("log" if spans_ratio(drawn, 100) else "linear")
    count_axis(ax)
    label_axes(ax, COST_LABELS[against], "largest gradient entry" if what == "grad_norm" else what)
    if any(labels):
        legend(ax, handles, labels, **({"loc": "best"} if len(labels) <= 2 else {}))
    return ax


def params(
    result: Result, *, names: Sequence[object] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each parameter against the step. Of more than ten, the ten that move most are drawn.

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
    notes = {_mark_divergence(ax, result, line) for line in lines} - {None}
    if notes and np.nanmax(travel) > 1e3 * (typical := np.abs(path.answer).max() or 1.0):
        ax.set_yscale("symlog", linthresh=typical)
    if len(shown) < len(travel):
        notes.add(f"{len(shown)} of {len(travel):,}")
    count_axis(ax)
    label_axes(ax, "step", "parameter")
    legend(ax, lines, [path.names[i] for i in shown], title="\n".join(sorted(map(str, notes))))
    return ax


def _mark_divergence(ax: Axes, result: Result, line: Any) -> str | None:
    if note := divergence_note(result):
        last = line.get_xydata()[np.isfinite(line.get_ydata())][-1:]
        ax.scatter(last[:, 0], last[:, 1], marker="x", s=60, color=line.get_color())
    return note


def _curve(result: Result, what: str, against: str) -> tuple[np.ndarray, np.ndarray, Any]:
    """The values are `None` for a metric of the validation alone."""
    step, records = recorded_steps(result), result.history
    metrics = jax.tree.leaves_with_path(records.metrics)
    columns = {leaf_name(key, "metrics"): x for key, x in metrics if np.ndim(x) == 1}
    columns |= {"value": records.value, "grad_norm": records.grad_norm}
    known = [name for name, x in columns.items() if x is not None]
    checks.choice("what", what, tuple(dict.fromkeys([*known, *_validations(result)])))
    if against == "evaluations" and records.evaluations is None:
        raise ValueError("this run did not record its evaluations; use against='steps'")
    cost = step if against == "steps" else np.asarray(records.evaluations)[: len(step)]
    return step, cost, drawable(columns[what])[: len(step)] if what in known else None


def _validations(result: Result) -> dict[str, Any]:
    history = result.history
    if history.validation is None:
        return {}
    return (history.validation_metrics or {}) | {"value": history.validation}


def _joined(parts: list[Any]) -> str:
    return ", ".join(str(part) for part in parts if part is not None)
