"""Pictures of a study: curves over the seeds, and what is ranked against a setting."""

import numpy as np
from matplotlib.axes import Axes

from jaxgd._core import checks
from jaxgd._studies.candidates import Candidate
from jaxgd._studies.run import COSTS
from jaxgd._studies.study import Study
from jaxgd.plot._axes import COST_LABELS, axes_or_new, count_axis, figure_of, label_axes, legend
from jaxgd.plot._study_canvas import Canvas, colour_of, heights_of, start_of, varied
from jaxgd.plot._study_scores import draw_scores

SETTINGS_SHOWN = 7
SHORT_TEXT = 30  # characters, within which the settings that are held fixed are named too
LINE_LENGTH = 40
MOST_LEGEND_LINES = 16  # that fit beside the axes at the usual size of text
POINTS_ON_A_CURVE = 1000
SIZE = (8.5, 4.5)


def study(
    study: Study,
    against: str = "steps",
    *,
    minimum: float | None = None,
    band: tuple[float, float] = (0.25, 0.75),
    ax: Axes | None = None,
) -> Axes:
    """Draw the median over the seeds, with a band between two quantiles.

    Against a cost, each rule is drawn at its best setting; of a single rule, up to seven settings
    are drawn, the winner among them. The curves are of the validation loss if there is one. Against
    a setting, each point is what was ranked, at the best of the other settings. There a star marks
    a rule's best, and at the top a cross marks a divergence and a caret a point out of view. A rule
    without that setting is a dashed line, and points that differ in other settings are not joined.

    Args:
        study: What `sweep` or `compare` returned.
        against: "steps", "evaluations", "seconds", or the name of a setting. The setting `steps`
            is "setting_steps", as in the study's table.
        minimum: The objective's lowest value, if it is known. The gap to it is drawn.
        band: The two quantiles.
        ax: Where to draw. The default is a new figure.
    """
    if not isinstance(study, Study):
        raise TypeError(f"study must be a jaxgd.Study, got {type(study).__name__}")
    if not study.candidates:
        raise ValueError("study holds no finished runs")
    settings = (key for candidate in study.candidates for key in candidate.settings)
    keys = {f"setting_{key}" if key in COSTS else key: key for key in settings}
    checks.choice("against", against, (*COSTS, *keys))
    if np.shape(band) != (2,) or not 0 <= band[0] <= 0.5 <= band[1] <= 1:
        raise ValueError(f"band must be two quantiles around 0.5, such as (0.1, 0.9); got {band!r}")
    if minimum is not None:
        minimum = checks.number_between("minimum", minimum, -np.inf, np.inf)
    is_gap = minimum is not None and (against in COSTS or study.target is None)
    canvas = Canvas(axes_or_new(ax, SIZE), band, minimum if is_gap else None)
    if against in COSTS:
        _draw_curves(canvas, study, against)
        across, up = COST_LABELS[against], study.curve_name
    else:
        draw_scores(canvas, study, keys[against])
        across, up = keys[against], study.score_name
    label_axes(canvas.ax, across, f"{up} − minimum" if is_gap else up)
    text_lines = sum(1 + name.count("\n") for name in canvas.names)
    if ax is None and text_lines > MOST_LEGEND_LINES:
        figure_of(canvas.ax).set_figheight(SIZE[1] * text_lines / MOST_LEGEND_LINES)
    legend(canvas.ax, canvas.handles, canvas.names)
    return canvas.ax


def _draw_curves(canvas: Canvas, study: Study, against: str) -> None:
    """Draw each rule's best setting, or several settings of a single rule, against a cost."""
    shown = _spread(study) if len(study.leaders) == 1 else list(study.leaders.values())
    focus: list[float] = []  # where each curve ends, and the winner's after its first fall
    for candidate, name in zip(shown, _names(study, shown), strict=True):
        costs = _costs_to_draw(candidate, against)
        values = np.array([run.value_after(costs, against) for run in candidate.runs])
        if candidate.failures:
            name += f" ({candidate.failures} of {len(candidate.runs)} diverged)"
        wins = candidate is study.best
        width, colour = 2.5 if wins else 1.5, colour_of(study, candidate.name)
        heights = heights_of(canvas.add(name, costs, values, linewidth=width, color=colour))
        focus += list(heights[len(heights) // 10 :] if wins else heights[-1:])
    if study.target is not None:
        focus.append(float(canvas.heights(study.target)))
        canvas.enter("target", canvas.ax.axhline(focus[-1], color="0.3", ls=":", linewidth=1))
    if against == "seconds":
        canvas.ax.locator_params("x", nbins=6)
    else:
        count_axis(canvas.ax)
    canvas.frame(start_of(study), [] if study.is_noisy else focus)


def _costs_to_draw(candidate: Candidate, against: str) -> np.ndarray:
    """Costs at which some of a candidate's runs have a record."""
    by_run = [run.curve(against).cost for run in candidate.runs]
    if against == "seconds" and len(set(map(len, by_run))) == 1:
        costs = np.max(by_run, axis=0)  # the seeds' clocks differ a little, which would draw stairs
    else:
        costs = np.unique(np.concatenate(by_run))
    return costs[np.unique(np.linspace(0, len(costs) - 1, POINTS_ON_A_CURVE).astype(int))]


def _names(study: Study, shown: list[Candidate]) -> list[str]:
    """A legend entry for each candidate, with every setting that its rule's search varies."""
    names = []
    for candidate in shown:
        keys = list(candidate.labels)
        if len(candidate.settings_text) > SHORT_TEXT:
            differing = varied(study.of(candidate.name))
            keys = [key for key in keys if key in differing] or keys[:1]
        parts = [f"{key}={candidate.labels[key]}" for key in keys]
        if len(study.leaders) > 1 or not parts:
            parts.insert(0, candidate.name)
        names.append(_wrapped(parts))
    return names


def _wrapped(parts: list[str]) -> str:
    """The parts with commas between them, on as many lines as keep the legend narrow."""
    lines = [parts[0]]
    for part in parts[1:]:
        if len(lines[-1]) + len(part) <= LINE_LENGTH:
            lines[-1] += f", {part}"
        else:
            lines[-1] += ","
            lines.append(part)
    return "\n".join(lines)


def _spread(study: Study) -> list[Candidate]:
    """Settings from all over the grid, with the best in place of the one nearest to it."""
    chosen = np.unique(np.linspace(0, len(study.candidates) - 1, SETTINGS_SHOWN).round())
    best = study.candidates.index(study.ranking[0])
    chosen[np.abs(chosen - best).argmin()] = best
    return [study.candidates[int(i)] for i in chosen]
