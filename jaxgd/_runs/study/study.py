"""What `sweep` and `compare` return."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxgd._core import checks
from jaxgd._core.status import Status
from jaxgd._runs.study.grid import is_number, labels
from jaxgd._runs.study.runs import Candidate, Run, ranked

_RUN_COLUMNS = ("seed", "value", "status", "steps", "evaluations", "seconds", "compile_seconds")
_LEADERS = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Every run of a study. `print(study)` shows its leaderboard.

    Attributes:
        candidates: Each rule with each choice of settings, in the order given.
        scored_on: "data" or "validation" for stochastic runs, and `None` for batch runs.
    """

    candidates: list[Candidate]
    scored_on: str | None

    @functools.cached_property
    def ranking(self) -> list[Candidate]:
        """The candidates from best to worst. Those with a diverged seed come last."""
        return ranked(self.candidates, exact_curves=self.scored_on is None)

    @property
    def best(self) -> Candidate | None:
        """The winner, with `.name`, `.settings` and `.result`; `None` if all diverged."""
        return next((each for each in self.ranking if not each.failures), None)

    @functools.cached_property
    def leaders(self) -> dict[str, Candidate]:
        """The first candidate of each rule in the ranking, by name and best first."""
        leaders: dict[str, Candidate] = {}
        for candidate in self.ranking:
            leaders.setdefault(candidate.name, candidate)
        return leaders

    @property
    def score_name(self) -> str:
        """Words for the value that is ranked."""
        scores = {None: "final value", "data": "loss on all data", "validation": "validation loss"}
        return scores[self.scored_on]

    def table(self, target: float | None = None) -> dict[str, np.ndarray]:
        """A row for each run, as columns that `pandas.DataFrame` and `polars.DataFrame` accept.

        Args:
            target: A value of the objective. It adds `steps_to_target` and
                `evaluations_to_target`, which are infinite for a run that never got there.
                Stochastic runs are judged by the trend of their minibatch losses.

        Returns:
            The columns name, one for each setting, seed, value, status, steps, evaluations,
            seconds and compile_seconds. A setting that a rule lacks is NaN, or empty text.
        """
        owners = [candidate for candidate in self.candidates for _ in candidate.runs]
        runs = [run for candidate in self.candidates for run in candidate.runs]
        columns = {"name": np.array([candidate.name for candidate in owners])}
        for key in dict.fromkeys(key for each in self.candidates for key in each.settings):
            name = f"setting_{key}" if key in ("name", *_RUN_COLUMNS) else key
            columns[name] = _column([candidate.settings.get(key) for candidate in owners])
        columns |= {name: np.array([getattr(run, name) for run in runs]) for name in _RUN_COLUMNS}
        columns["value"] = columns["value"].astype(float)
        columns["status"] = np.array([run.status.name for run in runs])
        if target is not None:
            level = checks.number_between("target", target, -np.inf, np.inf)
            cost_to = Run.trend_cost_to if self.scored_on else Run.cost_to
            for cost in ("steps", "evaluations"):
                columns[f"{cost}_to_target"] = np.array([cost_to(run, level, cost) for run in runs])
        return columns

    def leaderboard(self) -> str:
        """The best setting of each rule, or the ten best settings of a study of one rule."""
        leaders = self.leaders
        if not leaders:
            return "A study with no finished runs"
        shown = list(leaders.values()) if len(leaders) > 1 else self.ranking[:_LEADERS]
        spent = [_median(each.runs, "evaluations") for each in shown if not each.failures]
        # Rules with a line search get more evaluations out of a step, so level them too.
        least = int(min(spent)) if spent and max(spent) > 1.05 * min(spent) else None
        rows = [self._row(candidate, None if self.scored_on else least) for candidate in shown]
        return "\n".join([self._heading(), *_aligned(rows), *self.notes()])

    def notes(self) -> list[str]:
        """What makes the ranking doubtful: no winner, a poor one, or one at an edge of its grid."""
        notes = []
        for name, best in self.leaders.items():
            if best.failures and all(run.status != Status.DIVERGED for run in best.runs):
                notes.append(
                    f"The {self.score_name} of {name} is NaN or infinite, though its runs did not "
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

    def __repr__(self) -> str:
        return self.leaderboard()

    def _heading(self) -> str:
        runs = [run for candidate in self.candidates for run in candidate.runs]
        seeds = len(self.candidates[0].runs)
        return (
            f"Ranked by {self.score_name}{f', median of {seeds} seeds' * (seeds > 1)}. "
            f"Runs: {len(runs):,}, diverged: {sum(run.failed for run in runs):,}."
        )

    def _row(self, candidate: Candidate, least: int | None) -> dict[str, str]:
        runs, failures = candidate.runs, candidate.failures
        value = f"{failures} of {len(runs)} diverged" if failures else f"{candidate.value:.6g}"
        row = {"rule": candidate.name, "settings": candidate.settings_text, "value": value}
        if least is not None:
            level = np.median([run.value_after(least, "evaluations") for run in runs])
            row[f"at {least:,} evaluations"] = "" if failures else f"{level:.6g}"
        kin = (each for each in self.candidates if each.name == candidate.name)
        return row | {
            "steps": f"{_median(runs, 'steps'):,.0f}",
            "evaluations": f"{_median(runs, 'evaluations'):,.0f}",
            "seconds a run": f"{_median(runs, 'seconds'):.2g}",
            "compiling": f"{sum(run.compile_seconds for each in kin for run in each.runs):.2f} s",
        }


def _median(runs: list[Run], name: str) -> float:
    return float(np.median([getattr(run, name) for run in runs]))


def _column(values: list[Any]) -> np.ndarray:
    """Numbers, booleans or text, but never a mixture. `None` stands for a missing entry."""
    if all(isinstance(x, bool) for x in values):
        return np.array(values)
    if all(x is None or is_number(x) for x in values):
        return np.array([np.nan if x is None else x for x in values])
    texts = zip(values, labels(values), strict=True)
    return np.array(["" if x is None else text for x, text in texts])


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, *([row[name] for name in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
