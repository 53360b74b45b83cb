"""What the pictures of a study share: medians with their spread, the scale, and colours."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxgd._studies.candidates import Candidate
from jaxgd._studies.settings import columns, identity
from jaxgd._studies.study import Study
from jaxgd.plot._axes import MOST_LINES, drawable, spans_ratio

WIDEST_RANGE = 1e40
LOG_RANGE = 10  # values that span a wider ratio get a log scale
DASHES = ("-", "--", ":", "-.")  # for when matplotlib's ten colours run out


class Canvas:
    """Axes for medians over seeds, with the entries of their legend so far.

    `band` has the two quantiles around each median. With a `minimum`, the gap to it is drawn.
    """

    def __init__(self, ax: Axes, band: tuple[float, float], minimum: float | None) -> None:
        self.ax, self._band, self._minimum = ax, band, minimum
        self.handles: list[Artist] = []
        self.names: list[str] = []

    def enter(self, name: str, handle: Artist) -> None:
        """Add an entry to the legend."""
        self.handles.append(handle)
        self.names.append(name)

    def add(
        self, name: str, x: np.ndarray, values: np.ndarray, joined: bool = True, **style: object
    ) -> Line2D:
        """Draw `values`, which have a row for each seed, and infinity where it diverged.

        `joined` gives a line in a band, and otherwise each point has a bar through it.
        """
        middle, low, high = (self.heights(_quantile(values, q)) for q in (0.5, *self._band))
        dashes = DASHES[len(self.handles) // MOST_LINES % len(DASHES)] if joined else "none"
        options: dict[str, Any] = {"linestyle": dashes, **style}
        (line,) = self.ax.plot(x, middle, **options)
        if joined:
            self.ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        else:
            self.ax.vlines(x, low, high, color=line.get_color(), alpha=0.4, linewidth=1)
        self.enter(name, line)
        return line

    def heights(self, values: float | np.ndarray) -> np.ndarray:
        """Where values lie along y."""
        if self._minimum is None:
            return drawable(values)
        return np.maximum(drawable(values) - self._minimum, 0)  # rounding can leave a run below it

    @property
    def drawn(self) -> np.ndarray:
        """The heights of all points of the lines in the legend."""
        return np.concatenate([heights_of(x) for x in self.handles if isinstance(x, Line2D)])

    def frame(self, start: float, focus: list[float]) -> None:
        """Choose the scale. What rises far above the value at the start runs out of the picture.

        If the heights in `focus` lie close together, so does all that is well above them.
        """
        drawn, first = self.drawn, float(self.heights(start))
        visible = drawn[drawn <= first + 10 * abs(first)]
        is_cropped = 0 < len(visible) < int(np.isfinite(drawn).sum())
        near = visible[visible <= np.max(focus, where=np.isin(focus, visible), initial=-np.inf)]
        is_linear = len(near) > 0 and not spans_ratio(near, LOG_RANGE)
        if is_linear and 0 < np.ptp(near) < np.ptp(visible) / 2:
            self.ax.set_ylim(near.min() - 0.15 * np.ptp(near), near.max() + 0.3 * np.ptp(near))
        elif spans_ratio(visible, LOG_RANGE):
            self._frame_by_logarithms(visible, is_cropped)
        elif is_cropped:
            margin = 0.1 * (np.ptp(visible) or abs(first) or 1)
            self.ax.set_ylim(visible.min() - margin, visible.max() + margin)

    def _frame_by_logarithms(self, visible: np.ndarray, is_cropped: bool) -> None:
        least, most, has_zero = visible[visible > 0].min(), visible.max(), visible.min() == 0
        if has_zero:  # a run that hit zero exactly is the one to see
            least = 10 ** np.floor(np.log10(max(least, most / WIDEST_RANGE)))
            self.ax.set_yscale("symlog", linthresh=least)
            self.ax.locator_params("y", numticks=9)
        else:
            self.ax.set_yscale("log")
        if is_cropped or has_zero:
            margin = 2 * (most / least) ** 0.04
            self.ax.set_ylim(-least / 2 if has_zero else least / margin, most * margin)


def heights_of(line: Line2D) -> np.ndarray:
    """The y of each point of a line."""
    return np.asarray(line.get_ydata(), float)


def _quantile(values: np.ndarray, q: float) -> np.ndarray:
    """NumPy's quantile down the rows, except that an infinity affects only those that reach it."""
    place, ordered = q * (len(values) - 1), np.sort(values, axis=0)
    below, share = int(place), place % 1
    return (1 - share) * ordered[below] + share * ordered[below + 1] if share else ordered[below]


def colour_of(study: Study, name: str) -> str | None:
    """A rule's colour, the same in every picture. A single rule has none, as its settings do."""
    return f"C{list(study.trials).index(name)}" if len(study.trials) > 1 else None


def varied(candidates: list[Candidate]) -> list[str]:
    """The settings in which these candidates differ."""
    values = columns([each.settings for each in candidates])
    return [key for key, x in values.items() if len(set(map(identity, x))) > 1]


def start_of(study: Study) -> float:
    """The first value, unless a lucky first batch or a score in other units lies below the best."""
    leader = study.ranking[0]
    curves = [run.curve("steps").values for run in leader.runs]
    later = [] if leader.failures else [leader.value, *map(np.nanmedian, curves)]
    return max([curve[0] for curve in curves] + later)
