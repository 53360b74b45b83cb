"""What the pictures of a study share: medians with their spread, the scale, and colours."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxgd._studies.runs import Candidate
from jaxgd._studies.settings import columns, identity
from jaxgd._studies.study import Study
from jaxgd.plot._axes import MOST_LINES, drawable, spans_ratio

WIDEST_RANGE = 1e40
LOG_RANGE = 10  # values that span a wider ratio get a log scale
DASHES = ("-", "--", ":", "-.")  # for when matplotlib's ten colours run out


class Canvas:
    """Axes, with the medians drawn on them so far."""

    def __init__(self, ax: Axes, band: tuple[float, float], floor: float, is_gap: bool) -> None:
        self.ax, self.is_gap = ax, is_gap
        self.lines: list[Any] = []
        self.names: list[str] = []
        self._band, self._floor = band, floor

    def add(self, name: str, x: Any, values: np.ndarray, joined: bool = True, **style: Any) -> Any:
        """Draw `values`, which have a row for each seed, and infinity where it diverged.

        `joined` gives a line in a band, and otherwise each point has a bar through it.
        """
        middle, low, high = (self.heights(_quantile(values, q)) for q in (0.5, *self._band))
        dashes = DASHES[len(self.lines) // MOST_LINES % len(DASHES)] if joined else "none"
        (line,) = self.ax.plot(x, middle, **{"linestyle": dashes, **style})
        if joined:
            self.ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        else:
            self.ax.vlines(x, low, high, color=line.get_color(), alpha=0.4, linewidth=1)
        self.lines.append(line)
        self.names.append(name)
        return line

    def heights(self, values: Any) -> np.ndarray:
        if not self.is_gap:
            return drawable(values)
        return np.maximum(drawable(values) - self._floor, 0)  # rounding can leave a run below it

    def frame(self, start: float, focus: Any) -> None:
        """Choose the scale. What rises far above the value at the start runs out of the picture.

        If the heights in `focus` lie close together, so does all that is well above them.
        """
        drawn = np.concatenate([line.get_ydata() for line in self.lines])
        first = float(self.heights(start))
        sane = drawn[drawn <= first + 10 * abs(first)]
        cropped = 0 < len(sane) < np.isfinite(drawn).sum()
        near = sane[sane <= np.max(focus, where=np.isin(focus, sane), initial=-np.inf)]
        if len(near) and not spans_ratio(near, LOG_RANGE) and 0 < np.ptp(near) < np.ptp(sane) / 2:
            self.ax.set_ylim(near.min() - 0.15 * np.ptp(near), near.max() + 0.3 * np.ptp(near))
        elif spans_ratio(sane, LOG_RANGE):
            least = sane[sane > 0].min()
            if sane.min() == 0:  # a run that hit zero exactly is the one to see
                least = 10 ** np.floor(np.log10(max(least, sane.max() / WIDEST_RANGE)))
                self.ax.set_yscale("symlog", linthresh=least)
                self.ax.locator_params("y", numticks=9)
            else:
                self.ax.set_yscale("log")
            if cropped or sane.min() == 0:
                margin = 2 * (sane.max() / least) ** 0.04
                self.ax.set_ylim(least / margin if sane.min() else -least / 2, sane.max() * margin)
        elif cropped:
            margin = 0.1 * (np.ptp(sane) or abs(first) or 1)
            self.ax.set_ylim(sane.min() - margin, sane.max() + margin)


def _quantile(values: np.ndarray, q: float) -> np.ndarray:
    """As NumPy's, down the rows, but an infinite entry spoils only the quantiles that reach it."""
    place, ordered = q * (len(values) - 1), np.sort(values, axis=0)
    below, share = int(place), place % 1
    return (1 - share) * ordered[below] + share * ordered[below + 1] if share else ordered[below]


def colour_of(study: Study, name: str) -> dict[str, Any]:
    """A rule has the same colour in every picture, wherever it ranks."""
    return {"color": f"C{list(study.trials).index(name)}"} if len(study.trials) > 1 else {}


def varied(candidates: list[Candidate]) -> list[str]:
    values = columns([each.settings for each in candidates])
    return [key for key, x in values.items() if len(set(map(identity, x))) > 1]


def start_of(study: Study) -> float:
    """The first value, unless a lucky first batch or a score in other units lies below the best."""
    leader = study.ranking[0]
    curves = [run.curve("steps")[1] for run in leader.runs]
    later = [] if leader.failures else [leader.value, *map(np.nanmedian, curves)]
    return max([curve[0] for curve in curves] + later)
