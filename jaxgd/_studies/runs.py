"""The runs of a study, gathered by setting and ranked."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import precision
from jaxgd._core.layout import Layout
from jaxgd._core.result import Result
from jaxgd._core.status import CAUSES_PER_STATUS, Status
from jaxgd._studies.settings import Settings, as_text

COSTS = ("steps", "evaluations", "seconds")
TIE_ROUNDINGS = 4  # machine epsilons of error allowed in a value, and in the parameters


@dataclasses.dataclass(frozen=True, eq=False)
class StudyRun:
    """One setting with one seed. The seconds are its share of those of its group."""

    seed: int
    seconds: float
    compile_seconds: float
    _results: Result = dataclasses.field(repr=False)
    _place: tuple[int, int] = dataclasses.field(repr=False)
    _layout: Layout = dataclasses.field(repr=False)

    @property
    def value(self) -> Any:
        return self._results.value[self._place]

    @property
    def status(self) -> Status:
        return Status(int(self._results.cause[self._place]) // CAUSES_PER_STATUS)

    @property
    def failed(self) -> bool:
        return self.status == Status.DIVERGED or not np.isfinite(self.value)

    @property
    def worsened(self) -> bool:
        return self._results.worsened is not None and bool(self._results.worsened[self._place])

    @property
    def steps(self) -> int:
        return int(self._results.steps[self._place])

    @property
    def evaluations(self) -> int:
        return int(self._results.evaluations[self._place])

    @functools.cached_property
    def rounding(self) -> float:
        """How much of the value may be rounding error. At a minimum of zero, that is all of it."""
        if self.failed:
            return 0.0
        share = TIE_ROUNDINGS * float(jnp.finfo(self.value.dtype).eps)
        results, place = self._results, self._place
        size = sum(np.abs(x[place]).sum(dtype=float) for x in jax.tree.leaves(results.params))
        # Two estimates of what rounding the parameters costs. Each alone can be far too high.
        by_slope = share * float(results.grad_norm[place]) * size
        by_start = share**2 * abs(float(results.history.value[place][0]))
        return share * abs(float(self.value)) + min(by_start, by_slope)

    @property
    def is_noisy(self) -> bool:
        """Whether its curve is one of minibatch losses, and not of the value that is ranked."""
        return self._results.train_loss is not None and self._results.history.validation is None

    def curve(self, against: str) -> tuple[np.ndarray, np.ndarray]:
        """What each validation, or else each record, had cost in one of `COSTS`, and its value."""
        history, place = self._results.history, self._place
        steps, evaluations = history.step[place], history.evaluations[place]
        values = history.value[place]
        if history.validation is not None:
            validated, values = history.validation_step[place], history.validation[place]
            steps, evaluations = validated, np.interp(validated, steps, evaluations).round()
        return self._cost(against, steps, evaluations), values.astype(float)

    def _cost(self, against: str, steps: Any, evaluations: Any) -> Any:
        if against == "seconds":  # a compiled loop reads no clock, and waits for its longest run
            return evaluations * (self.seconds / max(1, self._results.evaluations.max()))
        return steps if against == "steps" else evaluations

    def cost_to(self, level: float, against: str) -> float:
        """What the run had spent when it first reached `level` or less; infinite if never."""
        cost, values = self.curve(against)
        if not self.is_noisy:
            return float(np.where(values <= level, cost, np.inf).min())
        # The falling curve that best fits the records crosses where their summed excess peaks.
        crossing = np.nancumsum([0, *(values - level)]).argmax()
        return np.inf if self.failed or crossing == len(cost) else float(cost[crossing])

    def score(self, target: float | None, against: str = "evaluations") -> float:
        """The final value, or the cost of reaching a `target`. Infinite if the run failed."""
        if self.failed:
            return np.inf
        return float(self.value) if target is None else self.cost_to(target, against)

    def value_after(self, spent: Any, against: str) -> Any:
        """The last value recorded for no more than `spent`; infinite once the run has diverged."""
        cost, values = self.curve(against)
        found = values[np.maximum(np.searchsorted(cost, spent, side="right") - 1, 0)]
        end = self._cost(against, self.steps, self.evaluations)
        gone = (self.status == Status.DIVERGED) & (np.asarray(spent) >= end)
        return np.where(gone | np.isnan(found), np.inf, found)

    @functools.cached_property
    def result(self) -> Result:
        """What `minimize` or `train` returns for this run."""
        result = jax.tree.map(lambda x: x[self._place].copy(), self._results)
        if not self._layout.returns_numpy:
            with precision.scope(self._layout.float64):
                result = jax.tree.map(jax.device_put, result)
        merge, last = self._layout.merge, result.last_params
        return dataclasses.replace(
            result, params=merge(result.params), last_params=None if last is None else merge(last)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A rule with one choice of settings, and its run for each seed."""

    name: str
    settings: Settings
    labels: dict[str, str]  # each setting's value in short
    runs: list[StudyRun]
    edges: list[str]  # words for each setting beyond which the search should have gone on

    @property
    def settings_text(self) -> str:
        return as_text(self.labels)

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
    """The quickest to the `target` first, then the lowest value.

    Rounding never decides: of level values, the one that got there at least cost comes first.
    """
    ties: list[tuple[float, list[Candidate]]] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.value):
        if not ties or candidate.value > ties[-1][0] + candidate._median_run.rounding:
            ties.append((candidate.value, []))
        ties[-1][1].append(candidate)

    def cost(level: float, candidate: Candidate) -> tuple[float, ...]:
        spent = [
            run.evaluations
            if run.is_noisy or run.failed
            else run.cost_to(min(level, float(run.value)) + run.rounding, "evaluations")
            for run in candidate.runs
        ]
        return candidate.failures, float(np.median(spent)), len(candidate.edges)

    order = []
    for level, tied in ties:
        order += sorted(tied, key=functools.partial(cost, level)) if len(tied) > 1 else tied
    return order if target is None else sorted(order, key=lambda each: each.score(target))
