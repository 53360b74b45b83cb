"""The runs of one problem, and how they rank the rules."""

import dataclasses
import functools

from jaxgd._core.status import Status
from jaxgd._studies.candidates import Candidate, ranked
from jaxgd._studies.scores import HeldOutScore

_VALUE_NAMES = {None: "final value", "data": "loss on all data", "validation": "validation loss"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Standings:
    """The runs of a study and their ranking. `Study` documents the fields, and adds output."""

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

        return [name for name, each in self.leaders.items() if self._is_as_good(each, best)]

    def _is_as_good(self, other: Candidate, best: Candidate) -> bool:
        """Whether a candidate is behind the best by no more than rounding."""
        if other.failures:
            return False
        rounding = max(x.rounding for x in best.runs + other.runs) if self.target is None else 0.0
        return other.score(self.target) <= best.score(self.target) + rounding

    @property
    def value_name(self) -> str:
        """Words for a run's value."""
        return _VALUE_NAMES[self.scored_on]

    @property
    def is_noisy(self) -> bool:
        """Whether its curves, and so its target, are of minibatch losses."""
        return bool(self.candidates) and self.candidates[0].runs[0].is_noisy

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
