"""General constraints, by an augmented Lagrangian.

Each round minimises f + Σ w (c + λ / w)² / 2 within the bounds, with jaxgd's own method and its own
optimality test, and then moves each multiplier λ by w c. The gap c is how far a constraint is from
its active side, or -λ / w if it has none. So where every gap is zero, the point is feasible and the
multipliers are complementary. No other feasible point adds more to f than this one does, so if it
is a local minimum of the round's objective, it is one of the constrained problem. That is what
`CONVERGED` needs.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, max_abs, select, static
from jaxgd._minimize.base import (
    LOOK_CLOSELY,
    NEXT_ROUND,
    CompositeProblem,
    Goal,
    Iterate,
    Method,
    first_that_holds,
    metrics_of,
)
from jaxgd._minimize.constraints import Constraints
from jaxgd._minimize.flat import Flat, Vector
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.methods.lagrangian import (
    FIRST_STIFFNESS,
    PROBES,
    Dual,
    Lagrangian,
    RoundMetrics,
    Terms,
    weigh_constraints,
)
from jaxgd._minimize.methods.proximal import Proximal
from jaxgd._minimize.methods.quasi_newton import QuasiNewton
from jaxgd._minimize.methods.unbounded import falls_without_limit
from jaxgd._minimize.optimality.newton import SMALL_FALL

RETRY_STIFFNESS = 1e4
ENOUGH = 0.2  # of the largest gap, left by a round; any more, and the next one is stiffer
FRUITLESS_ROUNDS = 7
ESCAPE = 1e3  # a gap of this many times a constraint's size shows that its weight was too low


class _Estimate(NamedTuple):
    """Multipliers, and a bound on their error."""

    dual: Dual
    error: jax.Array


class _State(NamedTuple):
    inner: Iterate
    terms: Terms
    stiffness: jax.Array
    origin: PyTree  # where the round began
    origin_gap: jax.Array
    fruitless: jax.Array  # rounds in a row that have hardly closed the gap
    retried: jax.Array  # whether the run has gone back to its start, with heavy weights
    best: _Estimate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AugmentedLagrangian:
    """The `Method` for constraints: rounds of an inner method, each on a `Lagrangian`."""

    problem: CompositeProblem
    constraints: Constraints
    goal: Goal = static()
    examines, descends = True, False

    def round_problem(self, terms: Terms) -> CompositeProblem:
        """The problem that a round with these terms minimises."""
        objective = Lagrangian(self.problem.objective, self.constraints, terms)
        return dataclasses.replace(self.problem, objective=objective)

    def first_rule_state(self, params: PyTree) -> Dual:
        multipliers = jnp.zeros_like(self.constraints.lower)
        return Dual(multipliers, jnp.full((), FIRST_STIFFNESS, multipliers.dtype))

    def init(self, params: PyTree, rule_state: Dual | None) -> Iterate:
        dual = self.first_rule_state(params) if rule_state is None else rule_state
        flat = Flat(self.problem, params)
        terms = weigh_constraints(self.problem, self.constraints, params, flat.ravel(params), dual)
        inner, never = self._inner(terms).init(params, None), jnp.full_like(dual.stiffness, jnp.inf)
        state = _State(
            inner=inner,
            terms=terms,
            stiffness=dual.stiffness,
            origin=params,
            origin_gap=never,
            fruitless=jnp.int32(0),
            retried=jnp.array(False),
            best=_Estimate(dual, never),
        )
        return self._outer(state)

    def step(self, iterate: Iterate, last: jax.Array, flow: Flow) -> Iterate:
        state = iterate.state
        inner = self._inner(state.terms).step(state.inner, last, flow)
        return self._outer(state._replace(inner=inner))

    def next_round(self, iterate: Iterate) -> Iterate:
        """Set up the round whose first step comes next. Until then the answer is the old one."""
        state = self._next_round(iterate.state)
        return iterate._replace(cause=jnp.int32(Cause.RUNNING), state=state)

    def examine(self, iterate: Iterate, last: jax.Array) -> Iterate:
        """Run the round's optimality test, and see whether the problem has no lower limit."""
        state = iterate.state
        inner = self._inner(state.terms).examine(state.inner, last)
        examined = self._outer(state._replace(inner=inner))
        flat = Flat(self.problem, inner.params)
        endless, evaluations = falls_without_limit(
            flat, self.constraints, inner.state.monitor.start, flat.ravel(inner.params)
        )
        inner = inner._replace(evaluations=inner.evaluations + evaluations)
        return examined._replace(
            cause=first_that_holds((endless, Cause.UNBOUNDED), otherwise=examined.cause),
            evaluations=inner.evaluations,
            state=state._replace(inner=inner),
        )

    def look_closely(self, iterate: Iterate) -> Iterate:
        state = iterate.state
        return self._outer(state._replace(inner=self._inner(state.terms).look_closely(state.inner)))

    def rule_state(self, iterate: Iterate) -> Dual:
        return self._estimate(iterate.state).dual

    def findings(self, iterate: Iterate, params: PyTree) -> dict[str, PyTree]:
        violations = self.constraints.violations(self.constraints.values(params))
        worst = jnp.argmax(violations)
        marks = self.constraints.split(jnp.arange(violations.size) == worst)
        which = jnp.argmax(jnp.stack([jnp.any(x) for x in marks]))
        return {
            "violation": max_abs(violations),
            "multipliers": self.reported(self.rule_state(iterate).multipliers),
            "worst_constraint": jnp.stack([which, sum(jnp.argmax(x) for x in marks)]),
        }

    def reported(self, multipliers: Vector) -> list[jax.Array]:
        """The minimum's derivatives in the active sides, in the constraints' own shapes."""
        return self.constraints.split(0 - multipliers)

    def final_terms(self, params: PyTree, dual: Dual) -> Terms:
        """The terms of a round that would end at once at `params`."""
        return weigh_constraints(
            self.problem, self.constraints, params, jnp.zeros(Flat(self.problem, params).size), dual
        )

    def _inner(self, terms: Terms) -> Method:
        kind = QuasiNewton if self.problem.penalty is None else Proximal
        return kind(self.round_problem(terms), Goal.PRECISION)

    def _outer(self, state: _State) -> Iterate:
        """The round's iterate, as the caller's problem sees it."""
        inner = state.inner
        aux, measured = inner.metrics
        ended, escaped = inner.cause > LOOK_CLOSELY, _has_escaped(inner)
        optimal = Cause.OPTIMAL if self.goal is Goal.PRECISION else Cause.TOL_TOO_SMALL
        given_up = state.fruitless >= FRUITLESS_ROUNDS
        # Weights from the start, or from far off, may be so heavy that rounding hides the gaps.
        reweighed = jnp.isfinite(state.origin_gap) & ~state.terms.is_remote
        # A long computation rounds more than its last operation, so stiffer rounds may not help.
        allowed = jnp.where(
            state.fruitless < 3, 1, 4 if Flat(self.problem, inner.params).is_narrow else 1e3
        )
        settled = reweighed & (measured.excess <= allowed)
        cause = first_that_holds(
            ((inner.cause == Cause.OPTIMAL) & settled, optimal),
            (ended & settled, inner.cause),
            (escaped, jnp.where(given_up, Cause.UNBOUNDED, NEXT_ROUND)),
            (ended, jnp.where(given_up & state.retried, Cause.INFEASIBLE, NEXT_ROUND)),
            otherwise=inner.cause,
        )
        value = self.problem.with_penalty(measured.value, inner.params)
        # A numeric `tol` then bounds the gaps as well as the Lagrangian's gradient.
        grad_norm = jnp.maximum(inner.grad_norm, measured.gap.astype(inner.grad_norm.dtype))
        grad_norm = jnp.where(jnp.isfinite(inner.value), grad_norm, jnp.nan)
        metrics = metrics_of(aux)
        return Iterate(inner.params, value, grad_norm, metrics, inner.evaluations, cause, state)

    def _estimate(self, state: _State) -> _Estimate:
        """The best multipliers so far. The last rounds may be so stiff that theirs are noise."""
        terms, params = state.terms, state.inner.params
        lagrangian = Lagrangian(self.problem.objective, self.constraints, terms)
        gaps, active = lagrangian.gaps(params)
        doubts = (abs(gaps) + active * terms.tolerances) / terms.units
        error = max_abs(terms.weights * (terms.sizes / terms.units) * doubts)
        error = jnp.where(jnp.isfinite(state.origin_gap), error, jnp.inf)
        latest = _Estimate(Dual(lagrangian.next_multipliers(params), state.stiffness), error)
        # An earlier estimate counts only while the run stays where it was made.
        value = state.inner.value
        moved = state.inner.state.monitor.start_value - value > SMALL_FALL * abs(value)
        return select(moved | (error <= state.best.error), latest, state.best)

    def _next_round(self, state: _State) -> _State:
        """Move the multipliers, stiffen the weights if need be, and restart the inner method."""
        old, escaped = state.inner, _has_escaped(state.inner)
        lagrangian = Lagrangian(self.problem.objective, self.constraints, state.terms)
        gap = _round_metrics(old).relative_gap
        params, multipliers, gap = select(
            escaped,
            (state.origin, state.terms.multipliers, state.origin_gap),
            (old.params, lagrangian.next_multipliers(old.params), gap),
        )
        stiffness = state.stiffness * jnp.where(gap < ENOUGH * state.origin_gap, 1, 10)
        stiffness = jnp.where(escaped, 100 * state.stiffness, stiffness)
        fruitless = jnp.where(~escaped & (gap < 0.8 * state.origin_gap), 0, state.fruitless + 1)

        # Light weights can let a run slide into a pocket that has no feasible point.
        before, retry = old.state.monitor, state.fruitless >= FRUITLESS_ROUNDS
        start = Flat(self.problem, params).unravel(before.start)
        params, multipliers, stiffness, gap, fruitless = select(
            retry,
            (start, 0, RETRY_STIFFNESS, jnp.inf, 0),
            (params, multipliers, stiffness, gap, fruitless),
        )
        afresh, best = escaped | retry, self._estimate(state)
        best = best._replace(error=jnp.where(afresh, jnp.inf, best.error))
        terms = weigh_constraints(
            self.problem, self.constraints, params, before.start, Dual(multipliers, stiffness)
        )
        # What it took to come from afar would only magnify the rounding in the multipliers.
        has_arrived = state.terms.is_remote & ~terms.is_remote & ~afresh
        eased = jnp.where(has_arrived, 10 * FIRST_STIFFNESS / stiffness, 1)
        terms, stiffness = terms._replace(weights=eased * terms.weights), eased * stiffness
        method = self._inner(terms)
        new = method.init(params, select(afresh, method.first_rule_state(params), old.state.own))
        # The test judges growth and zeros against the whole run, not against this round.
        extent = jnp.where(afresh, new.state.monitor.extent, before.extent)
        monitor = new.state.monitor._replace(start=before.start, extent=extent)
        new = new._replace(
            cause=jnp.int32(Cause.RUNNING),
            state=new.state._replace(monitor=monitor),
            evaluations=old.evaluations + new.evaluations + PROBES + 1,
        )
        return _State(
            inner=new,
            terms=terms,
            stiffness=stiffness,
            origin=params,
            origin_gap=gap,
            fruitless=fruitless,
            retried=state.retried | retry,
            best=best,
        )


def _has_escaped(inner: Iterate) -> jax.Array:
    """Whether a round's objective has outrun its weights, and left the constraints behind."""
    measured = _round_metrics(inner)
    ran_off = (inner.cause == Cause.UNBOUNDED) & (measured.excess > 1)
    return ran_off | (measured.relative_gap > ESCAPE)


def _round_metrics(inner: Iterate) -> RoundMetrics:
    _, measured = inner.metrics
    return measured
