"""What `minimize` and `least_squares` share: their options, the precision scope and the ending."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks, debugging, in_study, precision, transfers
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import Layout, layout_of
from jaxgd._core.optax_rule import adopt_state
from jaxgd._core.recording import check_history_fits, default_stride
from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause, Interrupted, Status, warn_short
from jaxgd._core.tracers import is_tracer, under_transformation
from jaxgd._core.trees import PyTree, unsharded
from jaxgd._jax import callback_errors
from jaxgd._jax.launch import on_default_device, run_once
from jaxgd._jax.products import in_full_precision
from jaxgd._jax.staging import Staged, stage
from jaxgd._minimize.base import CompositeProblem, Goal, Method
from jaxgd._minimize.eager import EagerRun, fell_short
from jaxgd._minimize.logging import Log
from jaxgd._minimize.solver import Solver, ValuedPoint
from jaxgd._minimize.traced import run_traced
from jaxgd.stop import Snapshot, Stop

FieldsAt: TypeAlias = Callable[[PyTree], dict[str, PyTree]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options of a call as the caller gave them. `minimize` documents each."""

    args: tuple[object, ...]
    max_steps: int
    tol: float | None
    stop: Stop | None
    adjoint: str = "implicit"
    rule_state: PyTree
    record_every: int | None
    record_params: bool
    progress: bool | None
    callback: Callable[[Result], object] | None
    log: Log | None


class Start(NamedTuple):
    """What a method is made from."""

    layout: Layout
    params: PyTree
    args: tuple[object, ...]
    goal: Goal


class Task(NamedTuple):
    """A call of `minimize` or `least_squares`, but for its `x0`.

    Attributes:
        options: They have been `checked`.
        suspects: The caller's functions by name. If the start is not finite, the error names the
            first of them that is not.
        further_fields: For an ordinary call, makes the function that gives further fields of a
            result from its params.
    """

    method_for: Callable[[Start], Method]
    options: Options
    suspects: dict[str, Callable[..., PyTree]]
    has_rule: bool = False
    further_fields: Callable[[CompositeProblem, Layout], FieldsAt] | None = None


class Prepared:
    """A task whose functions have been traced. Make and use it in the precision scope."""

    def __init__(self, layout: Layout, task: Task) -> None:
        self._options = options = task.options
        goal, traced = _goal_of(options.tol), under_transformation()
        params, args = layout.start(), prepare_args(options.args)
        if goal is Goal.PRECISION or not task.has_rule:  # jaxgd's own linear algebra will run
            params = jax.tree.map(unsharded, params)
        recorded = params if options.record_params else None
        check_history_fits(options.max_steps, options.record_every, recorded)
        self.start = Start(layout, params, args, goal)
        method, self.rule_state = task.method_for(self.start), options.rule_state
        if self.rule_state is not None:
            pattern = jax.eval_shape(method.first_rule_state, params)
            self.rule_state = adopt_state(self.rule_state, pattern)
        logs_rule = task.has_rule and options.log is not None
        self.solver = Solver(
            method,
            max_steps=np.int32(options.max_steps),
            tol=jnp.asarray(options.tol, float) if goal is Goal.GRADIENT else None,
            stop=_stage_stop(options.stop, method.problem, params),
            record_params=bool(options.record_params),
            record_hyperparameters=in_study.is_active() if traced else logs_rule,
        )
        self._fields_at: FieldsAt | None = None
        if task.further_fields is not None and not traced:
            self._fields_at = task.further_fields(method.problem, layout)

    def run_from(self, params: PyTree) -> EagerRun:
        """An ordinary run, which has evaluated its start. `params` are like those of `x0`."""
        if params is not self.start.params and not self._is_on_default_device:
            params = jax.device_put(params, jax.tree.map(lambda x: x.sharding, self.start.params))
        return EagerRun(
            self.solver,
            params,
            self.rule_state,
            record_every=self._options.record_every,
            callback=self._options.callback,
            log=self._options.log,
            export=self.export,
        )

    def export(self, result: Result, history: History) -> Result:
        """An ordinary call's result, as the caller gets it."""
        layout = self.start.layout
        further = {} if self._fields_at is None else self._fields_at(result.params)
        result = _with_own_numpy_arrays(result) if layout.returns_numpy else _on_device(result)
        result = _like_x0(layout, dataclasses.replace(result, history=history))
        return dataclasses.replace(result, **further) if further else result

    @functools.cached_property
    def _is_on_default_device(self) -> bool:
        return on_default_device(self.start.params)


def solve(x0: PyTree, task: Task) -> Result:
    """Run a task from `x0`, and warn if it falls short."""
    options, traced = task.options, under_transformation()
    if traced:
        checks.host_only(callback=options.callback, log=options.log, progress=options.progress)
    layout = layout_of(x0)
    with precision.scope(layout.float64), in_full_precision():
        if traced:
            return _solve_traced(Prepared(layout, task), options)
        checks.finite("x0", layout.split(layout.treedef.unflatten(layout.leaves)))
        result, message = _solve_eagerly(Prepared(layout, task), task)
    if result.cause == Cause.CTRL_C:
        raise Interrupted(result)
    if fell_short(result):
        warn_short(message, stacklevel=4)
    return result


def checked(options: Options) -> Options:
    """`options` with plain integers for its counts. A bad option raises an error that names it."""
    checks.choice("adjoint", options.adjoint, ("auto", "implicit", "unrolled"))
    if options.callback is not None:
        checks.function("callback", options.callback)
    if options.log is not None:
        checks.function("log", options.log)
        checks.takes("log", options.log, "step", "scalars")
    if not isinstance(stop := options.stop, Stop | None):
        raise TypeError(f"stop must come from jaxgd.stop, as in value_change(1e-6); got {stop!r}")
    return dataclasses.replace(
        options,
        max_steps=checks.count("max_steps", options.max_steps, minimum=0),
        record_every=checks.optional_count("record_every", options.record_every),
        callback=None if options.callback is None else transfers.guarded_as_now(options.callback),
        log=None if options.log is None else transfers.guarded_as_now(options.log),
    )


def _solve_traced(prepared: Prepared, options: Options) -> Result:
    adjoint, start = options.adjoint, prepared.start
    result = run_traced(
        prepared.solver,
        start.params,
        prepared.rule_state,
        steps=options.max_steps,
        stride=options.record_every or default_stride(options.max_steps),
        unrolled=adjoint == "unrolled" or (adjoint == "auto" and start.goal is Goal.BUDGET),
    )
    return _like_x0(start.layout, result)


def _solve_eagerly(prepared: Prepared, task: Task) -> tuple[Result, str]:
    """The result of an ordinary call, and the message for it if it has fallen short."""
    start = prepared.start
    with callback_errors.unlogged():
        run = prepared.run_from(start.params)
        if run.cause == Cause.BAD_START:
            for name, fun in task.suspects.items():
                checks.finite(name, _evaluate(fun, start, run.start.params))
            _refuse(run.start)
        result = run.run(task.options.progress)
    if result.status in (Status.STALLED, Status.DIVERGED):
        debugging.raise_at_source()
    message = f"{result.message} {run.host.describe_errors()}" if fell_short(result) else ""
    return result, message.rstrip()


def _evaluate(fun: Callable[..., PyTree], start: Start, params: PyTree) -> PyTree:
    return run_once(lambda params: fun(start.layout.merge(params), *start.args), params)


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


def _goal_of(tol: float | None) -> Goal:
    if tol is None:
        return Goal.PRECISION
    is_scalar = isinstance(tol, numbers.Real) or getattr(tol, "shape", None) == ()
    if isinstance(tol, bool) or not is_scalar:
        raise TypeError(f"tol must be a number or None, got {tol!r}")
    if is_tracer(tol):
        return Goal.GRADIENT
    if not 0 <= float(tol) < np.inf:
        raise ValueError(f"tol must be finite and not negative, got {tol!r}")
    return Goal.GRADIENT if float(tol) > 0 else Goal.BUDGET


def _stage_stop(stop: Stop | None, problem: CompositeProblem, params: PyTree) -> Staged | None:
    if stop is None:
        return None
    point = Snapshot(params, problem.objective.out_shape[0])
    test = stage(stop.test, point, point)
    if getattr(test.out_shape, "shape", None) != () or test.out_shape.dtype != bool:
        raise TypeError(f"the test of stop must return one boolean, got {test.out_shape}")
    return test


def _with_own_numpy_arrays(result: Result) -> Result:
    """Copy the NumPy arrays, since those that the host has computed may be views of each other."""
    return jax.tree.map(lambda x: x.copy()[()] if isinstance(x, np.ndarray) else x, result)


def _on_device(result: Result) -> Result:
    """Move the NumPy arrays to the device, but for the cause, which `status` reads."""
    leaves, structure = jax.tree.flatten(dataclasses.replace(result, cause=None))
    moved = iter(jax.device_put([x for x in leaves if not isinstance(x, jax.Array)]))
    placed = jax.tree.unflatten(
        structure, [x if isinstance(x, jax.Array) else next(moved) for x in leaves]
    )
    return dataclasses.replace(placed, cause=np.int32(result.cause))


def _like_x0(layout: Layout, result: Result) -> Result:
    """`result` with the kind of array that `x0` has, and with its `params` in the tree of `x0`."""
    result = layout.export(result)
    return dataclasses.replace(result, params=layout.merge(result.params))
