"""`jaxgd.minimize`: descent on the whole objective."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from jaxgd._core import checks, precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import layout_of
from jaxgd._core.result import Result
from jaxgd._core.staging import stage
from jaxgd._core.status import Cause, Interrupted, Status, warn_short
from jaxgd._core.trees import PyTree
from jaxgd._engine.batch.eager import run_eagerly
from jaxgd._engine.batch.run import Run, default_stride
from jaxgd._engine.batch.traced import run_unrolled, run_until_done
from jaxgd._methods.base import Goal, Problem
from jaxgd._methods.optax_rule import adopt_state
from jaxgd._methods.rule_method import RuleMethod
from jaxgd._methods.staged_rule import stage_rule
from jaxgd.stop import Snapshot, Stop


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    rule: Any = None,
    *,
    args: tuple[Any, ...] = (),
    max_steps: int = 10_000,
    tol: float | None = None,
    stop: Stop | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    penalty: Any = None,
    has_aux: bool = False,
    adjoint: str = "auto",
    rule_state: PyTree = None,
    record_every: int | None = None,
    record_params: bool = False,
    progress: bool | None = None,
    callback: Callable[[Result], Any] | None = None,
) -> Result:
    """Minimise `fun(params, *args)`, starting from `x0`."""
    max_steps = checks.count("max_steps", max_steps, 0)
    goal = Goal.PRECISION if tol is None else Goal.BUDGET if tol == 0 else Goal.GRADIENT
    layout = layout_of(x0)
    stride = record_every or default_stride(max_steps)

    def work() -> Result:
        params, given = layout.start(), prepare_args(args)

        def objective(params: PyTree) -> Any:
            out = fun(layout.merge(params), *given)
            value, aux = checks.pair("fun", out, "(value, aux)") if has_aux else (out, None)
            return checks.real_scalar("fun", value), aux

        problem = Problem(stage(objective, params, derivatives=2), None, None)
        method = RuleMethod(problem, stage_rule(rule or optax.lbfgs(), problem, params), goal)
        state = None if rule_state is None else adopt_state(rule_state, method.rule.init.out_shape)
        point = Snapshot(params, problem.objective.out_shape[0])
        test = None if stop is None else stage(stop.test, point, point)
        limit = jnp.asarray(tol, float) if goal is Goal.GRADIENT else None
        run = Run(method, np.int32(max_steps), limit, test, record_params)

        def export(result: Result) -> Result:
            result = layout.export(result)
            return dataclasses.replace(result, params=layout.merge(result.params))

        if precision.under_transformation():
            loop = run_unrolled if goal is Goal.BUDGET else run_until_done
            return export(loop(run, params, state, max_steps, stride))
        return run_eagerly(
            run,
            params,
            state,
            record_every=record_every,
            progress=progress,
            callback=callback,
            export=export,
        )

    with precision.scope(layout.float64):
        result = work()
    if not precision.under_transformation():
        if result.cause == Cause.CTRL_C:
            raise Interrupted(result)
        if result.cause == Cause.OUT_OF_STEPS or result.status in (Status.STALLED, Status.DIVERGED):
            warn_short(result.message)
    return result
