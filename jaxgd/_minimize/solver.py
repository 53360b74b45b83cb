"""A batch run as pure functions: its start, one step, the optimality test and its end."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import in_study
from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, all_finite, max_abs, select, static
from jaxgd._jax.staging import Staged
from jaxgd._minimize.base import (
    EXAMINE,
    LOOK_CLOSELY,
    NEXT_ROUND,
    Goal,
    Iterate,
    Method,
    Objective,
    first_that_holds,
)
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.methods.augmented_lagrangian import AugmentedLagrangian
from jaxgd._minimize.methods.rule_method import RuleMethod
from jaxgd.stop import Snapshot


class ValuedPoint(NamedTuple):
    """Parameters, with the objective's value and the norm of its gradient there."""

    params: PyTree
    value: jax.Array
    grad_norm: jax.Array

    @classmethod
    def of(cls, iterate: Iterate) -> "ValuedPoint":
        return cls(iterate.params, iterate.value, iterate.grad_norm)


class SolverState(NamedTuple):
    """What a run carries from one step to the next."""

    iterate: Iterate
    step: jax.Array
    best: ValuedPoint  # the lowest finite point so far
    highest_value: jax.Array

    @property
    def point(self) -> ValuedPoint:
        return ValuedPoint.of(self.iterate)

    @property
    def cause(self) -> jax.Array:
        return self.iterate.cause

    @property
    def goes_on(self) -> jax.Array:
        """Whether the run is under way, or awaits a test or a round. Those causes sort first."""
        return self.cause <= NEXT_ROUND

    @property
    def awaits_test(self) -> jax.Array:
        return (self.cause == EXAMINE) | (self.cause == LOOK_CLOSELY)


def as_table(record: History) -> History:
    """One record as a history of one row."""
    return jax.tree.map(lambda x: x[None], record)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solver:
    """A method with the caller's conditions for ending it. Each loop is made of its functions."""

    method: Method
    max_steps: np.int32 | jax.Array  # an input, so that a new budget needs no new program
    tol: jax.Array | None  # for the norm of the gradient
    stop: Staged | None
    record_params: bool = static()
    record_hyperparameters: bool = static()

    @property
    def functions(self) -> list[Staged]:
        """All that is the caller's code: the objective, the rule and so on."""
        nodes = jax.tree.leaves(self, is_leaf=lambda x: isinstance(x, Staged))
        return [x for x in nodes if isinstance(x, Staged)]

    def with_objective(self, objective: Objective) -> "Solver":
        """The same solver, for another form of the same objective."""
        problem = dataclasses.replace(self.method.problem, objective=objective)
        method = dataclasses.replace(self.method, problem=problem)  # type: ignore[type-var]
        return dataclasses.replace(self, method=method)

    def begin(self, params: PyTree, rule_state: PyTree) -> SolverState:
        """The state at step 0. `rule_state` is `None`, or that of an earlier run."""
        iterate = self.method.init(self.method.problem.clip(params), rule_state)
        iterate = self._with_ending(iterate, if_not_finite=Cause.BAD_START, stopped=None)
        return SolverState(iterate, jnp.int32(0), ValuedPoint.of(iterate), iterate.value)

    def step(self, carry: SolverState, flow: Flow) -> SolverState:
        """One step of the method, followed by the checks of finiteness, `tol` and `stop`."""
        old, step = carry.iterate, carry.step + 1
        new = self.method.step(old, step == self.max_steps, flow)
        stopped = None
        if self.stop is not None:
            stopped = self.stop(Snapshot(old.params, old.value), Snapshot(new.params, new.value))
            if isinstance(self.method, RuleMethod):
                stopped &= self.method.has_updated(new)
        new = self._with_ending(new, if_not_finite=Cause.NOT_FINITE, stopped=stopped)
        improved = (new.value < carry.best.value) & (new.cause != Cause.NOT_FINITE)
        best = select(improved, ValuedPoint.of(new), carry.best)
        return SolverState(new, step, best, jnp.maximum(carry.highest_value, new.value))

    def examine(self, carry: SolverState) -> SolverState:
        """Run the quick optimality test, which the cause `EXAMINE` asks for."""
        iterate = self.method.examine(carry.iterate, carry.step == self.max_steps)
        return carry._replace(iterate=iterate)

    def look_closely(self, carry: SolverState) -> SolverState:
        """Run the thorough test, which the cause `LOOK_CLOSELY` asks for."""
        return carry._replace(iterate=self.method.look_closely(carry.iterate))

    def next_round(self, carry: SolverState) -> SolverState:
        """Move the constraints' multipliers, which the cause `NEXT_ROUND` asks for."""
        assert isinstance(self.method, AugmentedLagrangian)
        return carry._replace(iterate=self.method.next_round(carry.iterate))

    def record(self, carry: SolverState) -> History:
        """What the history keeps of this step."""
        now, metrics = carry.iterate, carry.iterate.metrics
        if self.record_hyperparameters:
            injected = in_study.injected_values(self.method.rule_state(now))
            metrics = in_study.with_injected(metrics, injected)
        return History(
            step=carry.step,
            value=now.value,
            grad_norm=now.grad_norm,
            params=now.params if self.record_params else None,
            evaluations=now.evaluations,
            metrics=metrics,
        )

    def conclude(
        self, carry: SolverState, start: ValuedPoint, may_be_frozen: bool = True
    ) -> Result:
        """The result so far, without its history.

        `may_be_frozen=False` skips the check for a rule that has not moved the parameters.
        """
        cause = self._final_cause(carry, start, may_be_frozen)
        diverged = (cause == Cause.NOT_FINITE) | (cause == Cause.BLOW_UP)
        # Steps may rise by what rounding explains, and a run that falls short may end on one.
        risen = self.method.descends & (cause != Cause.OPTIMAL) & (carry.point.value > start.value)
        point = select(diverged | risen, carry.best, carry.point)
        return Result(
            params=point.params,
            value=point.value,
            steps=carry.step,
            evaluations=carry.iterate.evaluations,
            grad_norm=point.grad_norm,
            cause=cause,
            history=History(step=None, value=None, grad_norm=None),
            rule_state=self.method.rule_state(carry.iterate),
            aux=self.method.problem.aux(point.params),
            **self.method.findings(carry.iterate, point.params),
        )

    def _final_cause(
        self, carry: SolverState, start: ValuedPoint, may_be_frozen: bool
    ) -> jax.Array:
        """Why the run has ended, or `RUNNING` if it has not."""
        only_budget = self.method.goal is Goal.BUDGET and self.stop is None
        cause = jnp.where(carry.goes_on, Cause.RUNNING, carry.cause)
        spent = (cause == Cause.RUNNING) & (carry.step >= self.max_steps)
        endings = []
        if isinstance(self.method, RuleMethod):  # only a rule can overshoot, or fail to move
            blown_up = (spent | (cause == Cause.NO_PROGRESS)) & _has_blown_up(carry, start)
            endings.append((blown_up, Cause.BLOW_UP))
            if self.method.goal is Goal.BUDGET and may_be_frozen:
                method, last, first = jax.lax.stop_gradient((self.method, carry.iterate, start))
                frozen = spent & (carry.step > 0) & method.is_frozen(last, first.params)
                endings.append((frozen, Cause.NO_PROGRESS))
        endings.append((spent, Cause.BUDGET_USED if only_budget else Cause.OUT_OF_STEPS))
        return first_that_holds(*endings, otherwise=cause)

    def _with_ending(
        self, iterate: Iterate, if_not_finite: Cause, stopped: jax.Array | None
    ) -> Iterate:
        """`iterate`, with a cause that ends the run if it is not finite, meets `tol` or stopped."""
        cases = [(~all_finite(ValuedPoint.of(iterate)), if_not_finite)]
        if self.tol is not None:
            cases.append((iterate.grad_norm <= self.tol, Cause.OPTIMAL))
        if stopped is not None:
            cases.append((stopped, Cause.STOP_RULE))
        return iterate._replace(cause=first_that_holds(*cases, otherwise=iterate.cause))


def _has_blown_up(carry: SolverState, start: ValuedPoint) -> jax.Array:
    """Whether a run that is still finite has left its start far behind, and for the worse.

    A rise alone proves nothing: Adam jitters around a good start at many times its value.
    """
    now = carry.point
    rise = now.value - start.value
    size, first_size = max_abs(now.params), max_abs(start.params)
    climbing = (now.value >= carry.highest_value) & (now.grad_norm > 100 * start.grad_norm)
    far_above = (rise / 1e6 > 1e6 * abs(start.value)) & (start.value != 0)
    return (rise > 0) & (
        (climbing & (size > 2 * first_size)) | (far_above & (size > 1e3 * first_size))
    )
