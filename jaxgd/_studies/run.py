"""One run of a study: a view of its place in the results of its group."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxgd._core import precision
from jaxgd._core.layout import Layout
from jaxgd._core.result import History, Result
from jaxgd._core.status import CAUSES_PER_STATUS, Cause, Status

COSTS = ("steps", "evaluations", "seconds")
TIE_ROUNDINGS = 4  # machine epsilons of error allowed in a value, and in the parameters


class Place(NamedTuple):
    """The index of a run along the two leading axes of its group's results."""

    row: int
    column: int


class Curve(NamedTuple):
    """A run's value at each of its records, and what it had spent by then."""

    cost: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class StudyRun:
    """One setting with one seed. The seconds are its share of those of its group."""

    seed: int
    seconds: float
    compile_seconds: float
    _results: Result = dataclasses.field(repr=False)
    _place: Place = dataclasses.field(repr=False)
    _layout: Layout = dataclasses.field(repr=False)

    @property
    def value(self) -> np.floating:
        """The final value, in the run's own precision."""
        return self._results.value[self._place]

    @property
    def status(self) -> Status:
        """How the run ended."""
        return Status(int(self._results.cause[self._place]) // CAUSES_PER_STATUS)

    @property
    def failed(self) -> bool:
        """Whether it diverged, or its value is not finite."""
        return self.status == Status.DIVERGED or not np.isfinite(self.value)

    @property
    def worsened(self) -> bool:
        """Whether its loss ended well above that at the start."""
        return self._results.worsened is not None and bool(self._results.worsened[self._place])

    @property
    def steps(self) -> int:
        """The updates that it made."""
        return int(self._results.steps[self._place])

    @property
    def evaluations(self) -> int:
        """The gradients that it took, those of line searches included."""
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

    def curve(self, against: str) -> Curve:
        """The validation losses, or else the recorded values, against one of `COSTS`."""
        history, place = self._results.history, self._place
        steps, evaluations = history.step[place], history.evaluations[place]
        values = history.value[place]
        if history.validation is not None:
            validated, values = history.validation_step[place], history.validation[place]
            if self.status == Status.STOPPED:
                validated, values = (x[validated <= self.steps] for x in (validated, values))
            steps, evaluations = validated, np.interp(validated, steps, evaluations).round()
        return Curve(self._cost(against, steps, evaluations), values.astype(float))

    def _cost(self, against: str, steps: ArrayLike, evaluations: ArrayLike) -> np.ndarray:
        if against == "seconds":  # a compiled loop reads no clock, and waits for its longest run
            pace = self.seconds / max(1, self._results.evaluations.max())
            return np.asarray(evaluations) * pace
        return np.asarray(steps if against == "steps" else evaluations)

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

    def value_after(self, spent: int | np.ndarray, against: str) -> np.ndarray:
        """The last value recorded for no more than `spent`; infinite once the run has diverged."""
        cost, values = self.curve(against)
        found = values[np.maximum(np.searchsorted(cost, spent, side="right") - 1, 0)]
        end = self._cost(against, self.steps, self.evaluations)
        has_diverged = (self.status == Status.DIVERGED) & (np.asarray(spent) >= end)
        return np.where(has_diverged | np.isnan(found), np.inf, found)

    @functools.cached_property
    def result(self) -> Result:
        """What `minimize` or `train` returns for this run."""
        result = jax.tree.map(lambda x: x[self._place].copy(), self._results)
        if result.cause == Cause.PATIENCE:
            result = dataclasses.replace(result, history=_until(result.history, self.steps))
        if not self._layout.returns_numpy:
            with precision.scope(self._layout.float64):
                result = jax.tree.map(jax.device_put, result)
        merge, last = self._layout.merge, result.last_params
        return dataclasses.replace(
            result, params=merge(result.params), last_params=None if last is None else merge(last)
        )


def _until(history: History, end: int) -> History:
    """The history of a run that ended early, without the rows that pad it to its group's length."""
    records = np.searchsorted(history.step, end) + 1
    validations = np.searchsorted(history.validation_step, end) + 1
    fields = {}
    for name, column in vars(history).items():
        rows = validations if name.startswith("validation") else records
        fields[name] = jax.tree.map(lambda x, rows=rows: x[:rows], column)
    return History(**fields)
