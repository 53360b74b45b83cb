"""The runs of a study, gathered by setting and ranked."""

import dataclasses
import functools

import numpy as np

from jaxgd._core.result import Result
from jaxgd._studies.run import StudyRun
from jaxgd._studies.settings import Settings


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A rule with one choice of settings, and its run for each seed.

    Each of `runs` has a `seed` and a `result`. For a rule made with `optax.inject_hyperparams`,
    `result.history.metrics` has each hyperparameter at each record.
    """

    name: str
    settings: Settings
    labels: dict[str, str]  # each setting's value in short
    runs: list[StudyRun]
    edges: list[str]  # words for each setting beyond which the search should have gone on

    @property
    def settings_text(self) -> str:
        """The settings as they would be passed, such as "learning_rate=0.1, b1=0.9"."""
        return ", ".join(f"{key}={text}" for key, text in self.labels.items())

    @functools.cached_property
    def value(self) -> float:
        """The median over the seeds of the final value; infinite if any of them diverged."""
        return np.inf if self.failures else float(np.median([float(x.value) for x in self.runs]))

    def score(self, target: float | None) -> float:
        """What is ranked: `value`, or with a `target` the median of the evaluations to reach it."""
        if target is None or self.failures:
            return self.value
        return float(np.median([run.score(target) for run in self.runs]))

    @property
    def failures(self) -> int:
        """How many seeds diverged."""
        return sum(run.failed for run in self.runs)

    @property
    def seed(self) -> int:
        """The seed of the median run, or of the better of the middle two."""
        return self._median_run.seed

    @property
    def result(self) -> Result:
        """The result of that seed."""
        return self._median_run.result

    @property
    def _median_run(self) -> StudyRun:
        return sorted(self.runs, key=lambda run: (run.failed, run.value))[(len(self.runs) - 1) // 2]

    def __repr__(self) -> str:
        return f"Candidate({self.name}({self.settings_text}), value={self.value:.6g})"


def ranked(candidates: list[Candidate], target: float | None) -> list[Candidate]:
    """The candidates in order: the quickest to the `target` first, then the lowest value.

    Rounding never decides: of equal values, the one that got there at least cost comes first.
    """
    order = []
    for tied in _ties(candidates):
        if len(tied) > 1:
            tied.sort(key=functools.partial(_tie_break, tied[0].value))
        order += tied
    return order if target is None else sorted(order, key=lambda each: each.score(target))


def _ties(candidates: list[Candidate]) -> list[list[Candidate]]:
    """From the lowest value up, lists of candidates that are within rounding of their first."""
    ties: list[list[Candidate]] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.value):
        if not ties or candidate.value > ties[-1][0].value + candidate._median_run.rounding:
            ties.append([])
        ties[-1].append(candidate)
    return ties


def _tie_break(level: float, candidate: Candidate) -> tuple[float, ...]:
    """A key for sorting the candidates that reached the value `level`."""
    spent = [
        run.evaluations
        if run.is_noisy or run.failed
        else run.cost_to(min(level, float(run.value)) + run.rounding, "evaluations")
        for run in candidate.runs
    ]
    return candidate.failures, float(np.median(spent)), len(candidate.edges)
