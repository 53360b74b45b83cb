"""`jaxgd.minimize`: descent on the whole objective."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks, debugging, precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import Layout, layout_of
from jaxgd._core.products import in_full_precision
from jaxgd._core.recording import check_history_fits, default_stride
from jaxgd._core.result import Result
from jaxgd._core.staging import stage
from jaxgd._core.status import Cause, Interrupted, Status, warn_short
from jaxgd._core.trees import PyTree
from jaxgd._engine.batch.eager import run_eagerly
from jaxgd._engine.batch.run import Run
from jaxgd._engine.batch.traced import run_traced
from jaxgd._methods.base import Goal, Method, Problem
from jaxgd._methods.optax_rule import adopt_state
from jaxgd._methods.problem import stage_problem
from jaxgd._methods.proximal import Proximal
from jaxgd._methods.quasi_newton import QuasiNewton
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
    """Find a minimum of `fun`, starting from `x0`. Works under `jit`, `vmap` and `grad`.

    Args:
        fun: `fun(params, *args)`, a real scalar, or `(scalar, aux)` with `has_aux`.
        x0: The start, any pytree. Its floating and complex leaves are optimised, and set the
            precision. A start outside `bounds` is moved on to them.
        rule: Any optax `GradientTransformation`. `None` needs no tuning: it is BFGS, or FISTA for
            a penalty that is not smooth.
        args: Further arguments of `fun`.
        max_steps: The most steps to take.
        tol: `None` is as near to a minimum as the precision allows, in any units. A number bounds
            the largest entry of the gradient (projected or proximal). 0 takes all `max_steps`.
        stop: A further reason to end, from `jaxgd.stop`.
        bounds: `(lower, upper)`, each a scalar, `None` or a tree like `x0`.
        penalty: From `jaxgd.penalties`. The result's value includes it.
        has_aux: `fun` returns `(value, aux)`. The scalars of `aux` go into `history.metrics`.
        adjoint: How derivatives pass the call: `"implicit"` (at the minimum; NaN if it was not
            reached) or `"unrolled"` (through the steps). `"auto"` unrolls only if `tol=0`.
        rule_state: An earlier result's `rule_state`, to go on from its `params`.
        record_every: Steps between records; `None` keeps at most about 10,000, evenly spaced.
        record_params: Keep the parameters in each record.
        progress: Show a bar; `None` shows one after two seconds in a terminal or a notebook.
        callback: Gets the `Result` so far after each chunk of steps, or at each record if
            `record_every` is given. Returning `True` stops the run.

    Returns:
        A `Result`. An ordinary call that falls short also gives a `ConvergenceWarning`.

    Raises:
        Interrupted: On Ctrl-C. Its `result` holds the run so far.
    """
    checks.function("fun", fun)
    checks.choice("adjoint", adjoint, ("auto", "implicit", "unrolled"))
    if rule is not None:
        checks.rule(rule)
    if callback is not None:
        checks.function("callback", callback)
    if not isinstance(stop, Stop | None):
        raise TypeError(f"stop must come from jaxgd.stop, as in value_change(1e-6); got {stop!r}")
    max_steps = checks.count("max_steps", max_steps, minimum=0)
    record_every = checks.optional_count("record_every", record_every)
    goal = _goal_of(tol)
    unrolled = adjoint == "unrolled" or (adjoint == "auto" and goal is Goal.BUDGET)
    if traced := precision.under_transformation():
        checks.host_only(callback=callback, progress=progress)
    layout = layout_of(x0)

    def solve() -> Result:
        params, given = layout.start(), prepare_args(args)
        if not traced:
            checks.finite("x0", params)
        check_history_fits(max_steps, record_every, params if record_params else None)
        problem = stage_problem(
            lambda tree: fun(tree, *given),
            layout,
            params,
            has_aux=has_aux,
            bounds=bounds,
            penalty=penalty,
            derivatives=2 if rule is None or goal is Goal.PRECISION else 1,
        )
        method = _method_for(rule, problem, params, goal)
        state = rule_state
        if state is not None:
            state = adopt_state(state, jax.eval_shape(method.first_rule_state, params))
        limit = jnp.asarray(tol, float) if goal is Goal.GRADIENT else None
        run = Run(
            method, np.int32(max_steps), limit, _staged(stop, problem, params), bool(record_params)
        )
        if traced:
            stride = record_every or default_stride(max_steps)
            return _exported(layout, run_traced(run, params, state, max_steps, stride, unrolled))
        return run_eagerly(
            run,
            params,
            state,
            record_every=record_every,
            progress=progress,
            callback=callback,
            export=lambda result: _exported(layout, result),
        )

    with precision.scope(layout.float64), in_full_precision():
        result = solve()
        if not traced and result.status in (Status.STALLED, Status.DIVERGED):
            debugging.raise_at_source()
    if not traced:
        if result.cause == Cause.CTRL_C:
            raise Interrupted(result)
        if result.cause == Cause.OUT_OF_STEPS or result.status in (Status.STALLED, Status.DIVERGED):
            warn_short(result.message)
    return result


def _goal_of(tol: Any) -> Goal:
    if tol is None:
        return Goal.PRECISION
    is_scalar = isinstance(tol, numbers.Real) or getattr(tol, "shape", None) == ()
    if isinstance(tol, bool) or not is_scalar:
        raise TypeError(f"tol must be a number or None, got {tol!r}")
    if isinstance(tol, jax.core.Tracer):
        return Goal.GRADIENT
    if not 0 <= float(tol) < np.inf:
        raise ValueError(f"tol must be finite and not negative, got {tol!r}")
    return Goal.GRADIENT if float(tol) > 0 else Goal.BUDGET


def _method_for(rule: Any, problem: Problem, params: PyTree, goal: Goal) -> Method:
    if rule is None:
        return QuasiNewton(problem, goal) if problem.penalty is None else Proximal(problem, goal)
    if problem.penalty is not None:
        raise ValueError(
            "this penalty is not smooth, so it cannot be used with a rule: a prox after momentum "
            "or Adam converges to a wrong point. Leave rule as None."
        )
    return RuleMethod(problem, stage_rule(rule, problem, params), goal)


def _staged(stop: Stop | None, problem: Problem, params: PyTree) -> Any:
    if stop is None:
        return None
    point = Snapshot(params, problem.objective.out_shape[0])
    test = stage(stop.test, point, point)
    if getattr(test.out_shape, "shape", None) != () or test.out_shape.dtype != bool:
        raise TypeError(f"the test of stop must return one boolean, got {test.out_shape}")
    return test


def _exported(layout: Layout, result: Result) -> Result:
    result = layout.export(result)
    return dataclasses.replace(result, params=layout.merge(result.params))
