"""What a study ranked, against one of its settings."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.typing import ColorType

from jaxgd._studies.candidates import Candidate
from jaxgd._studies.settings import identity, is_number, labels
from jaxgd._studies.study import Study
from jaxgd.plot._axes import VERBATIM
from jaxgd.plot._study_canvas import Canvas, colour_of, heights_of, start_of, varied

ROW_HEIGHT = 0.028  # of the axes

Places = dict[Hashable, float]  # along x, by the `identity` of a setting's value


class _MarkRow(NamedTuple):
    """A rule's line of marks at the top, and its points that may need one."""

    level: float
    colour: ColorType
    has_crosses: bool
    x: np.ndarray
    heights: np.ndarray


def draw_scores(canvas: Canvas, study: Study, key: str) -> None:
    """Draw each rule's score against the setting `key`, at the best of its other settings."""
    ax = canvas.ax
    places = _places(ax, [each.settings[key] for each in study.candidates if key in each.settings])
    low, high = min(places.values()), max(places.values())
    ends = np.array([low, high]) if low < high else low + (abs(low) or 1) * np.array([-0.5, 0.5])
    focus: list[float] = []  # each rule's few best points
    rows: list[_MarkRow] = []
    for name, leader in study.leaders.items():
        if any(key in each.settings for each in study.of(name)):
            level = 1 - ROW_HEIGHT * (len(rows) + 0.75)
            line, marks = _draw_rule(canvas, study, leader, key, places, level)
            heights = np.sort(heights_of(line))
            focus += list(heights[: max(3, len(heights) // 4)])
            rows.append(marks)
        else:
            flat = np.repeat(_scores([leader], study.target), 2, axis=1)
            label = f"{name} (diverged)" if leader.failures else name
            line = canvas.add(label, ends, flat, linestyle="--", color=colour_of(study, name))
            focus += list(heights_of(line))
    ax.update_datalim([(low, 1), (high, 1)], updatey=False)  # an end may hold only marks
    ax.autoscale_view(scaley=False)
    if study.target is None:
        canvas.frame(start_of(study), focus)
    else:
        ax.set_ylim(0, 1.1 * np.nanmax([1, *canvas.drawn]))
    _mark(canvas, rows, "higher" if study.target is None else "never reached")


def _draw_rule(
    canvas: Canvas, study: Study, leader: Candidate, key: str, places: Places, level: float
) -> tuple[Line2D, _MarkRow]:
    """Draw the scores of a leader's rule, with crosses at `level` of the axes' height."""
    ax, name = canvas.ax, leader.name
    best_at: dict[float, Candidate] = {}
    for candidate in study.ranking:
        if candidate.name == name and key in candidate.settings:
            best_at.setdefault(places[identity(candidate.settings[key])], candidate)
    x = np.array(sorted(best_at))
    chosen = [best_at[place] for place in x]
    # Drawn points differ in their other settings too, so a line through them would mislead.
    is_scattered = len(x) == study.trials[name] and len(varied(chosen)) > 1
    scores, own_colour = _scores(chosen, study.target), colour_of(study, name)
    line = canvas.add(name, x, scores, joined=not is_scattered, marker=".", color=own_colour)
    colour, top = line.get_color(), ax.get_xaxis_transform()
    failed = np.array([bool(each.failures) for each in chosen])
    ax.plot(x[failed], [level] * failed.sum(), "x", color=colour, transform=top, zorder=2.4)
    if key in leader.settings:
        place, score = places[identity(leader.settings[key])], leader.score(study.target)
        ax.plot(place, canvas.heights(score), "*", markersize=13, color=colour)
    # A line shows by itself that it runs out of the picture.
    lone = ~failed & (is_scattered or study.target is not None)
    marks = _MarkRow(
        level, colour, has_crosses=bool(failed.any()), x=x[lone], heights=heights_of(line)[lone]
    )
    return line, marks


def _mark(canvas: Canvas, rows: list[_MarkRow], unseen: str) -> None:
    """Add carets for the points out of view, and a strip above the data for all marks."""
    ax, (bottom, limit) = canvas.ax, canvas.ax.get_ylim()
    hidden = [row.x[~(row.heights <= limit)] for row in rows]
    has_crosses, has_carets = any(row.has_crosses for row in rows), any(map(len, hidden))
    if not (has_crosses or has_carets):
        return
    share = min(0.5, ROW_HEIGHT * (len(rows) + 0.5))
    to_data = (ax.transScale + ax.transLimits).inverted()
    ax.set_ylim(bottom, to_data.transform((0.5, 1 / (1 - share)))[1])
    strip = Rectangle((0, 1 - share), 1, share, transform=ax.transAxes, fc="0.95", zorder=2.2)
    ax.add_artist(strip)
    caret: dict[str, Any] = {"s": 14, "marker": "^", "lw": 0, "zorder": 2.4}
    for row, x in zip(rows, hidden, strict=True):
        levels = [row.level] * len(x)
        ax.scatter(x, levels, color=row.colour, transform=ax.get_xaxis_transform(), **caret)
    if has_crosses:
        canvas.enter("diverged", ax.plot([], [], "x", color="0.3")[0])
    if has_carets:
        canvas.enter(unseen, ax.scatter([], [], color="0.3", **caret))


def _places(ax: Axes, values: Sequence[object]) -> Places:
    """Where each value of a setting lies along x. The axis is set up to match."""
    distinct = {identity(value): value for value in values}
    if all(is_number(x) and np.isfinite(x) for x in distinct.values()):
        numbers = np.array(list(distinct.values()), float)
        least = numbers[numbers > 0].min(initial=np.inf)
        if numbers.max() >= 30 * least and numbers.min() > 0:
            ax.set_xscale("log")
        elif numbers.max() >= 30 * least and numbers.min() == 0:  # as in a grid of weight decays
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(least)))
        return dict(zip(distinct, numbers, strict=True))
    ax.set_xticks(range(len(distinct)), labels(list(distinct.values())), **VERBATIM)
    return {key: float(i) for i, key in enumerate(distinct)}


def _scores(candidates: list[Candidate], target: float | None) -> np.ndarray:
    """The scores, with a row for each seed. A candidate with a diverged seed has no score."""
    rows = [[np.inf if x.failures else run.score(target) for run in x.runs] for x in candidates]
    return np.array(rows, float).T
