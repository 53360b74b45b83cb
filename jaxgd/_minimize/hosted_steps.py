"""The steps of an ordinary call whose objective is too costly to compile into a loop."""

from collections.abc import Callable

import jax

from jaxgd._minimize.flow import Flow
from jaxgd._minimize.history_log import HistoryLog
from jaxgd._minimize.host import Host
from jaxgd._minimize.solver import Solver, SolverState, as_table


class HostedSteps:
    """Stands in for `Chunks`. Each chunk is one step, which shares its programs with the tests."""

    def __init__(self, host: Host, log: HistoryLog) -> None:
        self._host, self._log = host, log

    def take(
        self, carry: SolverState, steps: int, while_compiling: Callable[[], None]
    ) -> SolverState:
        """Take one step, and add its record to the log if one is due."""
        carry = self._host.apply(_step, carry)
        record = jax.device_get(self._host.solver.record(carry))
        self._log.add(as_table(record), int(carry.step))
        return carry


def _step(solver: Solver, carry: SolverState) -> SolverState:
    return solver.step(carry, Flow())
