"""A batch run as pure functions: its start, one step, the optimality test and its end."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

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
    params: PyTree
    value: jax.Array
    grad_norm: jax.Array


class SolverState(NamedTuple):
    iterate: Iterate
    step: jax.Array
    best: ValuedPoint
    highest_value: jax.Array

    @property
    def point(self) -> ValuedPoint:
        return ValuedPoint(*self.iterate[:3])

    @property
    def cause(self) -> jax.Array:
        return self.iterate.cause

    @property
    def goes_on(self) -> jax.Array:
        """Whether only the budget could have ended the run."""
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
    """A method with the caller's conditions for ending it."""

    method: Method
    max_steps: Any  # an int32 scalar, so that a new budget needs no new program
    tol: jax.Array | None
    stop: Staged | None
    record_params: bool = static()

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
        iterate = self.method.init(self.method.problem.clip(params), rule_state)
        iterate = self._judged(iterate, Cause.BAD_START, stopped=False)
        return SolverState(iterate, jnp.int32(0), ValuedPoint(*iterate[:3]), iterate.value)

    def step(self, carry: SolverState, flow: Flow) -> SolverState:
        step = carry.step + 1
        iterate = self.method.step(carry.iterate, step == self.max_steps, flow)
        stopped = self.stop is not None and self.stop(
            Snapshot(*carry.iterate[:2]), Snapshot(*iterate[:2])
        )
        iterate = self._judged(iterate, Cause.NOT_FINITE, stopped)
        improved = (iterate.value < carry.best.value) & (iterate.cause != Cause.NOT_FINITE)
        best = select(improved, ValuedPoint(*iterate[:3]), carry.best)
        return SolverState(iterate, step, best, jnp.maximum(carry.highest_value, iterate.value))

    def examine(self, carry: SolverState) -> SolverState:
        iterate = self.method.examine(carry.iterate, carry.step == self.max_steps)
        return carry._replace(iterate=iterate)

    def look_closely(self, carry: SolverState) -> SolverState:
        return carry._replace(iterate=self.method.look_closely(carry.iterate))

    def next_round(self, carry: SolverState) -> SolverState:
        assert isinstance(self.method, AugmentedLagrangian)
        return carry._replace(iterate=self.method.next_round(carry.iterate))

    def record(self, carry: SolverState) -> History:
        now = carry.iterate
        params = now.params if self.record_params else None
        figures = {"evaluations": now.evaluations, "metrics": now.metrics, "params": params}
        return History(carry.step, now.value, now.grad_norm, **figures)

    def conclude(
        self, carry: SolverState, start: ValuedPoint, may_be_frozen: bool = True
    ) -> Result:
        """The result so far, without its history."""
        only_budget = self.method.goal is Goal.BUDGET and self.stop is None
        cause = jnp.where(carry.goes_on, Cause.RUNNING, carry.cause)
        spent = (cause == Cause.RUNNING) & (carry.step >= self.max_steps)
        endings = [(spent, Cause.BUDGET_USED if only_budget else Cause.OUT_OF_STEPS)]
        if isinstance(self.method, RuleMethod):  # only a rule can overshoot, or fail to move
            if self.method.goal is Goal.BUDGET and may_be_frozen:
                method, last, first = jax.lax.stop_gradient((self.method, carry.iterate, start))
                frozen = spent & (carry.step > 0) & method.is_frozen(last, first.params)
                endings.insert(0, (frozen, Cause.NO_PROGRESS))
            blown_up = (spent | (cause == Cause.NO_PROGRESS)) & _has_blown_up(carry, start)
            endings.insert(0, (blown_up, Cause.BLOW_UP))
        cause = first_that_holds(*endings, otherwise=cause)
        diverged = (cause == Cause.NOT_FINITE) | (cause == Cause.BLOW_UP)
        # Steps may rise by what rounding explains, and a run that falls short may end on one.
        risen = self.method.descends & (cause != Cause.OPTIMAL) & (carry.point.value > start.value)
        params, value, grad_norm = select(diverged | risen, carry.best, carry.point)
        return Result(
            params=params,
            value=value,
            steps=carry.step,
            evaluations=carry.iterate.evaluations,
            grad_norm=grad_norm,
            cause=cause,
            history=History(None, None, None),
            rule_state=self.method.rule_state(carry.iterate),
            aux=self.method.problem.aux(params),
            **self.method.findings(carry.iterate, params),
        )

    def _judged(self, iterate: Iterate, if_not_finite: Cause, stopped: jax.Array | bool) -> Iterate:
        cases = [(~all_finite(iterate[:3]), if_not_finite)]
        if self.tol is not None:
            cases.append((iterate.grad_norm <= self.tol, Cause.OPTIMAL))
        if stopped is not False:
            cases.append((jnp.asarray(stopped), Cause.STOP_RULE))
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
