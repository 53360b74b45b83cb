"""A rule's best setting on the test seeds: its median, an interval, and when two rules tie.

Final values span orders of magnitude and costs may be infinite, so nothing here assumes a
distribution: the interval is one of order statistics, and the comparison is a sign test.
"""

import dataclasses
import functools

import numpy as np

from jaxgd._studies.run import StudyRun

LEVEL = 0.95
FEWEST_TEST_SEEDS = 6  # all on one side of the median by a chance of 2 / 2**6, which is under 5%


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOutScore:
    """The runs of one setting on seeds that did not choose it."""

    runs: list[StudyRun]
    target: float | None

    @functools.cached_property
    def values(self) -> np.ndarray:
        """For each seed, the final value or the evaluations to the target; infinite if failed."""
        return np.array([run.score(self.target) for run in self.runs])

    @property
    def median(self) -> float:
        """The score: the median of `values`."""
        return float(np.median(self.values))

    @property
    def interval(self) -> tuple[float, float]:
        """An interval that holds the median over all possible seeds at least 95% of the time."""
        ordered, dropped = np.sort(self.values), max(0, _most_exceptions(len(self.runs)))
        return float(ordered[dropped]), float(ordered[-1 - dropped])

    def beats(self, other: "HeldOutScore") -> bool:
        """Whether it is ahead on nearly every seed, and by more than the seeds vary."""
        pairs = zip(self.runs, other.runs, strict=True)
        rounding = [max(a.rounding, b.rounding) if self.target is None else 0.0 for a, b in pairs]
        wins = np.count_nonzero(self.values + rounding < other.values)
        losses = np.count_nonzero(other.values + rounding < self.values)
        (_, my_highest), (their_lowest, _) = self.interval, other.interval
        apart = my_highest < other.median or self.median < their_lowest
        return bool(apart and losses <= _most_exceptions(int(wins + losses)))

    def __repr__(self) -> str:
        low, high = self.interval
        return f"HeldOutScore(median={self.median:.6g}, interval=({low:.6g}, {high:.6g}))"


def _most_exceptions(tosses: int) -> int:
    """The most tails that still show a coin to be unfair, on either side; -1 if none would."""
    from scipy.special import bdtr

    return int(np.count_nonzero(2 * bdtr(np.arange(tosses + 1), tosses, 0.5) <= 1 - LEVEL)) - 1
