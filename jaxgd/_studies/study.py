"""What `sweep` and `compare` return."""

import dataclasses
import functools
import os

import numpy as np

from jaxgd._core import checks
from jaxgd._core.status import Status
from jaxgd._studies import files, leaderboard
from jaxgd._studies.runs import Candidate, ranked
from jaxgd._studies.scores import HeldOutScore
from jaxgd._studies.table import Columns, RunRow, table_of

_VALUE_NAMES = {None: "final value", "data": "loss on all data", "validation": "validation loss"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Every run of a study. `print(study)` shows its leaderboard.

    Attributes:
        candidates: Each rule with each choice of settings, in the order given.
        scored_on: "data" or "validation" for stochastic runs, and `None` for batch runs.
        target: The value that the runs raced to, if they did.
        tests: By name and best first, the score of each rule's best setting on the test seeds.
        errors: By name, what each rule raised that could not run in a benchmark.
        is_random: Whether the runs depend on their seeds.
    """

    candidates: list[Candidate]
    scored_on: str | None
    target: float | None = None
    tests: dict[str, HeldOutScore] = dataclasses.field(default_factory=dict)
    errors: dict[str, str] = dataclasses.field(default_factory=dict)
    is_random: bool = False

    @functools.cached_property
    def ranking(self) -> list[Candidate]:
        """The candidates from best to worst. Those with a diverged seed come last."""
        return ranked(self.candidates, self.target)

    @property
    def best(self) -> Candidate | None:
        """The winner, with `.name`, `.settings` and `.result`; `None` if all diverged."""
        return next((each for each in self.leaders.values() if not each.failures), None)

    @functools.cached_property
    def leaders(self) -> dict[str, Candidate]:
        """The best candidate of each rule, by name and best first."""
        if len(self.trials) == 1:
            return {self.ranking[0].name: self.ranking[0]}
        # Each is chosen among its own kind, so that another rule cannot change what is tested.
        winners = [ranked(self.of(name), self.target)[0] for name in self.trials]
        return {each.name: each for each in ranked(winners, self.target)}

    @functools.cached_property
    def trials(self) -> dict[str, int]:
        """Each rule's budget: how many settings it tried."""
        names = dict.fromkeys(each.name for each in self.candidates)
        return {name: len(self.of(name)) for name in names}

    @property
    def ties(self) -> list[str]:
        """The best rule on the test seeds, then those that it does not beat by more than noise."""
        if self.tests:
            first = next(iter(self.tests.values()))
            return [name for name, score in self.tests.items() if not first.beats(score)]
        if (best := self.best) is None:
            return []

        def is_level(other: Candidate) -> bool:
            slack = max(x.rounding for x in best.runs + other.runs) if self.target is None else 0.0
            return other.score(self.target) <= best.score(self.target) + slack

        return [name for name, each in self.leaders.items() if not each.failures and is_level(each)]

    @property
    def value_name(self) -> str:
        """Words for a run's value."""
        return _VALUE_NAMES[self.scored_on]

    @property
    def is_noisy(self) -> bool:
        """Whether its curves, and so its target, are of minibatch losses."""
        return any(each.runs[0].is_noisy for each in self.candidates[:1])

    @property
    def curve_name(self) -> str:
        """Words for what a run's curve shows."""
        return "minibatch loss" if self.is_noisy else self.value_name.removeprefix("final ")

    @property
    def score_name(self) -> str:
        """Words for what is ranked."""
        if self.target is None:
            return self.value_name
        return f"evaluations to a {self.curve_name} of {self.target:g}"

    def of(self, name: str) -> list[Candidate]:
        """The candidates of one rule."""
        return [each for each in self.candidates if each.name == name]

    def table(self, target: float | None = None, *, test: bool = False) -> Columns:
        """A row for each run, as columns that `pandas.DataFrame` and `polars.DataFrame` accept.

        Args:
            target: A value to reach; the default is the study's own. It adds `steps_to_target`,
                `evaluations_to_target` and `seconds_to_target`, which are infinite for a run that
                never got there. Stochastic runs are judged by their validation curves, or without
                those by the trend of their minibatch losses.
            test: Give the runs on the test seeds, instead of those that tuned the rules.

        Returns:
            The columns name, one for each setting, seed, value, status, steps, evaluations,
            seconds and compile_seconds. A setting that a rule lacks is NaN, or empty text.
        """
        if target is not None:
            target = checks.number_between("target", target, -np.inf, np.inf)
        timed = target is not None or self.target is not None
        return table_of(self._rows(target, test), timed)

    def _rows(self, target: float | None, test: bool) -> list[RunRow]:
        owners = [(each, each.runs) for each in self.candidates]
        if test:
            owners = [(self.leaders[name], score.runs) for name, score in self.tests.items()]
        level, is_race = self.target if target is None else target, self.target is not None
        rows = [
            RunRow(x.name, x.settings, run, level, is_race) for x, runs in owners for run in runs
        ]
        return rows + [RunRow(name, {}, None, level, is_race) for name in self.errors]

    def leaderboard(self) -> str:
        """The best setting of each rule, or the ten best of a single rule; then the test scores."""
        return leaderboard.of_study(self)

    def notes(self) -> list[str]:
        """What makes the ranking doubtful: no winner, a poor one, or one at an edge of its grid."""
        notes = []
        for name, best in self.leaders.items():
            if best.failures and all(run.status != Status.DIVERGED for run in best.runs):
                notes.append(
                    f"The {self.value_name} of {name} is NaN or infinite, though its runs did not "
                    "diverge; check the data and the loss that score them."
                )
            elif best.failures:
                notes.append(f"Every setting of {name} diverged on some seed; try lower rates.")
            elif 2 * sum(run.worsened for run in best.runs) > len(best.runs):
                notes.append(f"The best of {name} ended well above its start; try lower rates.")
            elif best.edges:
                where = " and ".join(best.edges)
                notes.append(f"The best of {name} is at the edge of its grid: {where}. Widen it.")
        return notes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every run to one file, which `jaxgd.load` opens. It holds no code."""
        files.save(path, files.STUDY, {"": self})

    def __repr__(self) -> str:
        return self.leaderboard()
