"""Short runs of a cheap objective, each as one launch of one program.

The host's part of an ordinary run, its tests above all, takes twenty times as long as such steps.
The runs are not mapped, since under `vmap` every start would wait for the slowest.
"""

import math

import jax

from jaxgd._core import debugging
from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree
from jaxgd._jax.launch import compile_ahead, on_default_device
from jaxgd._jax.xla_options import LIGHTLY_OPTIMISED
from jaxgd._minimize.batch_call import Options, Prepared
from jaxgd._minimize.flat import DENSE_LIMIT
from jaxgd._minimize.methods.rule_method import RuleMethod
from jaxgd._minimize.tester import may_compile_whole
from jaxgd._minimize.traced import run_by_while

MOST_STEPS = 1000  # a launch cannot be interrupted


def suits_whole_runs(prepared: Prepared, options: Options) -> bool:
    """Whether a run is likely to be short and cheap, and needs nothing of the host."""
    solver, params = prepared.solver, prepared.start.params
    return (
        options.callback is None
        and options.log is None
        and not (jax.config.jax_disable_jit or any(debugging.active_checks()))
        and not isinstance(solver.method, RuleMethod)
        and sum(x.size for x in jax.tree.leaves(params)) <= DENSE_LIMIT
        and may_compile_whole(solver)
        and on_default_device((solver, params))
    )


class WholeRuns:
    """Gives the result of a start, or `None` if it needs more than `MOST_STEPS`."""

    def __init__(self, prepared: Prepared, options: Options) -> None:
        self._prepared, self._stride = prepared, options.record_every or 1
        self._solver, self._rule_state = jax.device_put((prepared.solver, prepared.rule_state))
        self._run = compile_ahead(
            run_by_while,
            self._solver,
            prepared.start.params,
            self._rule_state,
            cpu_options=LIGHTLY_OPTIMISED,
            steps=min(options.max_steps, MOST_STEPS),
            stride=self._stride,
        )

    def __call__(self, start: PyTree) -> Result | None:
        result = jax.device_get(
            self._run(*jax.tree.leaves((self._solver, start, self._rule_state)))
        )
        if result.cause == Cause.RUNNING:
            return None
        records = math.ceil(result.steps / self._stride) + 1
        history = jax.tree.map(lambda column: column[:records].copy(), result.history)
        return self._prepared.export(result, history)
