"""Run parts of an ordinary call from the host, where an error at a trial point can be caught.

A compiled loop ends at the first error that the objective raises, such as diffrax's when a solve
fails. From the host each evaluation is a call of its own, and one that raises gives NaN. Every
method and the optimality test already take NaN for a bad point.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._core.tracers import under_transformation
from jaxgd._core.trees import PyTree
from jaxgd._jax import callback_errors
from jaxgd._jax.hosting import always_outlined, launch_hosted, plan_hosted
from jaxgd._jax.xla_options import XlaOptions
from jaxgd._minimize.base import CompositeProblem, Objective
from jaxgd._minimize.solver import Solver, SolverState, ValuedPoint

Transition = Callable[[Solver, SolverState], SolverState]


class Host:
    """Calls a `Solver`'s functions by `launch_hosted`, and counts the errors at trial points."""

    def __init__(self, solver: Solver, cpu_options: XlaOptions) -> None:
        self.solver, self.cpu_options = solver, cpu_options
        self.errors = 0
        self._last_error: Exception | None = None

    def begin(self, params: PyTree, rule_state: PyTree) -> SolverState:
        """The state at step 0. An error at the start itself is raised."""
        return self._run(Solver.begin, params, rule_state, observer=lambda: None)

    def apply(
        self,
        transition: Transition,
        carry: SolverState,
        observer: Callable[[], None] = lambda: None,
    ) -> SolverState:
        """`transition(solver, carry)`. An error is raised unless only trial points gave it."""
        return self._run(transition, carry, observer=observer)

    def compile_ahead(self, transition: Transition, carry: SolverState) -> None:
        """Have another core compile what `apply` will need."""
        plan_hosted(transition, self.solver, carry, cpu_options=self.cpu_options)

    def conclude(self, carry: SolverState, start: ValuedPoint, may_be_frozen: bool) -> Result:
        """The result so far. A part that cannot be computed, such as `aux`, is NaN."""
        return launch_hosted(
            Solver.conclude,
            self.solver,
            carry,
            start,
            cpu_options=self.cpu_options,
            on_error=self._note,
            may_be_frozen=may_be_frozen,
        )

    @property
    def last_message(self) -> str:
        """That of the last error that counted as a bad point; empty if there was none."""
        return callback_errors.original_message(self._last_error) if self._last_error else ""

    def describe_errors(self) -> str:
        """A sentence on the errors that counted as bad points; empty if there were none."""
        if self._last_error is None:
            return ""
        return (
            f"The objective raised an error in {self.errors:,} evaluations, which counted as NaN. "
            f"The last was {self.last_message}"
        )

    def _run(
        self, fun: Callable[..., SolverState], *args: PyTree, observer: Callable[[], None]
    ) -> SolverState:
        errors_before = self.errors
        hosted = functools.partial(launch_hosted, cpu_options=self.cpu_options)
        carry: SolverState = hosted(fun, self.solver, *args, observer=observer, on_error=self._note)
        if self._last_error is not None and self.errors > errors_before:
            if int(carry.cause) in (Cause.BAD_START, Cause.NOT_FINITE):  # it was no mere trial
                raise self._last_error
            # An objective that now fails at every point, as when its disk is full, raises here.
            hosted(CompositeProblem.value, self.solver.method.problem, carry.iterate.params)
        return carry

    def _note(self, error: Exception) -> None:
        self.errors += 1
        self._last_error = error.with_traceback(None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _OutlinedObjective:
    """An objective whose value, with its gradient if that is taken, is one outlined call."""

    objective: Objective

    @property
    def out_shape(self) -> PyTree:
        return self.objective.out_shape[0], None

    def __call__(self, params: PyTree) -> tuple[jax.Array, None]:
        def value_of(objective: Objective, params: PyTree) -> jax.Array:
            return objective(params)[0]

        value = jax.custom_jvp(functools.partial(always_outlined(value_of), self.objective))

        @value.defjvp
        def _(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[jax.Array, jax.Array]:
            evaluate = always_outlined(jax.value_and_grad(value_of, argnums=1))
            value, grad = evaluate(self.objective, primals[0])
            terms = jax.tree.map(lambda g, t: (g * t).real.sum(), grad, tangents[0])
            return value, jnp.asarray(sum(jax.tree.leaves(terms)), value.dtype)

        return value(params), None


def for_line_search(problem: CompositeProblem) -> CompositeProblem:
    """The problem for an optax rule to call, so that its own trial points may raise too."""
    if under_transformation() or not callback_errors.may_raise(problem.objective):
        return problem
    return dataclasses.replace(problem, objective=_OutlinedObjective(problem.objective))
