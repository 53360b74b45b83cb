"""What `minimize` and `least_squares` share: their options, the precision scope and the ending."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks, debugging, precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import Layout, layout_of
from jaxgd._core.optax_rule import adopt_state
from jaxgd._core.recording import check_history_fits, default_stride
from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause, Interrupted, Status, warn_short
from jaxgd._core.trees import PyTree, unsharded
from jaxgd._jax import callback_errors
from jaxgd._jax.launch import run_once
from jaxgd._jax.products import in_full_precision
from jaxgd._jax.staging import stage
from jaxgd._minimize.base import CompositeProblem, Goal, Method
from jaxgd._minimize.eager import EagerRun, fell_short
from jaxgd._minimize.solver import Solver, ValuedPoint
from jaxgd._minimize.traced import run_traced
from jaxgd.stop import Snapshot, Stop


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """As the caller gave them. `minimize` documents each."""

    args: tuple[Any, ...]
    max_steps: int
    tol: float | None
    stop: Stop | None
    adjoint: str
    rule_state: PyTree
    record_every: int | None
    record_params: bool
    progress: bool | None
    callback: Callable[[Result], Any] | None


class Start(NamedTuple):
    """What a method is made from."""

    layout: Layout
    params: PyTree
    args: tuple[Any, ...]
    goal: Goal


def solve(
    x0: PyTree,
    method_for: Callable[[Start], Method],
    options: Options,
    suspects: dict[str, Callable[..., Any]],
    has_rule: bool = False,
) -> Result:
    """Run to the end. If the start is not finite, the first of `suspects` that is not is named."""
    checks.choice("adjoint", options.adjoint, ("auto", "implicit", "unrolled"))
    if options.callback is not None:
        checks.function("callback", options.callback)
    if not isinstance(stop := options.stop, Stop | None):
        raise TypeError(f"stop must come from jaxgd.stop, as in value_change(1e-6); got {stop!r}")
    max_steps = checks.count("max_steps", options.max_steps, minimum=0)
    record_every = checks.optional_count("record_every", options.record_every)
    goal = _goal_of(options.tol)
    unrolled = options.adjoint == "unrolled" or (options.adjoint == "auto" and goal is Goal.BUDGET)
    if traced := precision.under_transformation():
        checks.host_only(callback=options.callback, progress=options.progress)
    layout = layout_of(x0)
    notes: list[str] = []

    def run_to_the_end() -> Result:
        params, args = layout.start(), prepare_args(options.args)
        if goal is Goal.PRECISION or not has_rule:  # jaxgd's own linear algebra will run
            params = jax.tree.map(unsharded, params)
        if not traced:
            checks.finite("x0", params)
        check_history_fits(max_steps, record_every, params if options.record_params else None)
        method, state = method_for(Start(layout, params, args, goal)), options.rule_state
        if state is not None:
            state = adopt_state(state, jax.eval_shape(method.first_rule_state, params))
        limit = jnp.asarray(options.tol, float) if goal is Goal.GRADIENT else None
        test = _staged(stop, method.problem, params)
        solver = Solver(method, np.int32(max_steps), limit, test, bool(options.record_params))
        if traced:
            stride = record_every or default_stride(max_steps)
            return _exported(layout, run_traced(solver, params, state, max_steps, stride, unrolled))

        def refuse_start(start: ValuedPoint) -> NoReturn:
            for name, fun in suspects.items():
                checks.finite(
                    name, run_once(lambda p, f=fun: f(layout.merge(p), *args), start.params)
                )
            _refuse(start)

        def export(result: Result, history: History) -> Result:
            result = _on_host(result) if layout.returns_numpy else _on_device(result)
            return _exported(layout, dataclasses.replace(result, history=history))

        with callback_errors.unlogged():
            run = EagerRun(
                solver,
                params,
                state,
                record_every=record_every,
                callback=options.callback,
                export=export,
            )
            if run.cause == Cause.BAD_START:
                refuse_start(run.start)
            result = run.run(options.progress)
        notes.append(run.host.describe_errors())
        return result

    with precision.scope(layout.float64), in_full_precision():
        result = run_to_the_end()
        failed = not traced and result.status in (Status.STALLED, Status.DIVERGED)
        if failed:
            debugging.raise_at_source()
    if not traced and result.cause == Cause.CTRL_C:
        raise Interrupted(result)
    if not traced and fell_short(result):
        warn_short(" ".join([result.message, *notes]).strip(), stacklevel=4)
    return result


def _refuse(start: ValuedPoint) -> NoReturn:
    if not np.isfinite(float(start.value)):
        raise ValueError(
            f"the value at x0 is not finite: fun returned {start.value}. "
            "Check args for missing values, or choose another start."
        )
    raise ValueError(
        f"the gradient at x0 is not finite, though the value is {start.value}. A norm, square "
        "root or power at zero does this, also in the unused branch of a jnp.where or in a "
        "constraint that is met. Choose another start."
    )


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


def _staged(stop: Stop | None, problem: CompositeProblem, params: PyTree) -> Any:
    if stop is None:
        return None
    point = Snapshot(params, problem.objective.out_shape[0])
    test = stage(stop.test, point, point)
    if getattr(test.out_shape, "shape", None) != () or test.out_shape.dtype != bool:
        raise TypeError(f"the test of stop must return one boolean, got {test.out_shape}")
    return test


def _on_host(result: Result) -> Result:
    """With arrays of its own, since the host's results may be views of each other."""
    return jax.tree.map(lambda x: x.copy()[()] if isinstance(x, np.ndarray) else x, result)


def _on_device(result: Result) -> Result:
    """The arrays that the host has computed, as JAX's. `status` reads the cause on the host."""
    leaves, structure = jax.tree.flatten(dataclasses.replace(result, cause=None))
    moved = iter(jax.device_put([x for x in leaves if not isinstance(x, jax.Array)]))
    placed = jax.tree.unflatten(
        structure, [x if isinstance(x, jax.Array) else next(moved) for x in leaves]
    )
    return dataclasses.replace(placed, cause=np.int32(result.cause))


def _exported(layout: Layout, result: Result) -> Result:
    result = layout.export(result)
    return dataclasses.replace(result, params=layout.merge(result.params))
