"""What jaxgd's own methods share: each step goes down, and `termination` decides when to stop."""

import dataclasses

import jax

from jaxgd._core.trees import PyTree, static
from jaxgd._minimize.base import CompositeProblem, Goal, Iterate
from jaxgd._minimize.flat import Flat
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.methods import termination
from jaxgd._minimize.methods.termination import Advice, Monitor
from jaxgd._minimize.optimality.newton import NewtonStep


@dataclasses.dataclass(frozen=True)
class Descent:
    """A `Method` whose state has the smooth part's `grad`, a `monitor` and its `own` state."""

    problem: CompositeProblem
    goal: Goal = static()
    examines = descends = True

    def descend(self, iterate: Iterate, last: jax.Array, flow: Flow) -> Iterate:
        """Take one step down, following the monitor's advice if it has any."""
        raise NotImplementedError

    def learn(self, own: PyTree, newton: NewtonStep, monitor: Monitor) -> PyTree:
        """The method's own state, with what a test has measured of the curvature."""
        return own

    def step(self, iterate: Iterate, last: jax.Array, flow: Flow) -> Iterate:
        """One step. With `tol=0`, a run that has reached its minimum stays there."""
        if self.goal is not Goal.BUDGET:
            return self.descend(iterate, last, flow)
        busy = iterate.state.monitor.advice != Advice.REST
        return flow.when(busy, lambda: self.descend(iterate, last, flow), iterate)

    def examine(self, iterate: Iterate, last: jax.Array) -> Iterate:
        flat, state = Flat(self.problem, iterate.params), iterate.state
        newton, monitor, iterate = termination.examine(
            flat, state.monitor, iterate, state.grad, self.goal, last
        )
        own = self.learn(state.own, newton, monitor)
        return iterate._replace(state=state._replace(own=own, monitor=monitor))

    def look_closely(self, iterate: Iterate) -> Iterate:
        flat, state = Flat(self.problem, iterate.params), iterate.state
        monitor, iterate = termination.look_closely(
            flat, state.monitor, iterate, state.grad, self.goal
        )
        return iterate._replace(state=state._replace(monitor=monitor))

    def rule_state(self, iterate: Iterate) -> PyTree:
        return iterate.state.own

    def findings(self, iterate: Iterate, params: PyTree) -> dict[str, PyTree]:
        return {}
