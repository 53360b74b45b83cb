"""`jaxgd.multistart`, and the object that it returns."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax
import numpy as np

from jaxgd._core import checks, precision
from jaxgd._core.driver import Driver
from jaxgd._core.entries import entries_of, with_entries
from jaxgd._core.layout import layout_of, takes_key
from jaxgd._core.printing import table
from jaxgd._core.result import Result
from jaxgd._core.status import Interrupted, warn_short
from jaxgd._core.tracers import under_transformation
from jaxgd._core.trees import PyTree
from jaxgd._jax import callback_errors
from jaxgd._jax.hosting import launch_hosted
from jaxgd._jax.products import in_full_precision
from jaxgd._minimize.base import CompositeProblem
from jaxgd._minimize.batch_call import Options, Prepared, Task, checked
from jaxgd._minimize.call import minimize, minimize_task
from jaxgd._minimize.flat import Flat
from jaxgd._minimize.least_squares_call import least_squares, least_squares_task
from jaxgd._minimize.multistart.minima import Grouping
from jaxgd._minimize.multistart.runs import Runs
from jaxgd._minimize.multistart.starts import drawn, within_bounds

SHOWN_MINIMA = 10

_TASKS: dict[object, Callable[..., Task]] = {
    minimize: minimize_task,
    least_squares: least_squares_task,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Multistart:
    """What `jaxgd.multistart` has found.

    Attributes:
        minima: A `Result` for each distinct minimum at which a run converged, lowest first.
        counts: How many starts reached each of them.
        results: The `Result` of every start that has finished, in the order of the starts.
    """

    minima: list[Result]
    counts: list[int]
    results: list[Result]

    @property
    def best(self) -> Result | None:
        """The lowest minimum, or `None` if no start has converged."""
        return self.minima[0] if self.minima else None

    def __repr__(self) -> str:
        count = len(self.minima)
        lines = [
            f"Multistart({count:,} {'minimum' if count == 1 else 'minima'}; "
            f"{sum(self.counts):,} of {len(self.results):,} starts converged)"
        ]
        pairs = list(zip(self.minima, self.counts, strict=True))[:SHOWN_MINIMA]
        rows = [(str(i), f"{float(x.value):.8g}", f"{n:,}") for i, (x, n) in enumerate(pairs)]
        if rows:
            lines += table([("", "value", "starts"), *rows])
        if count > SHOWN_MINIMA:
            lines.append(f"  ... and {count - SHOWN_MINIMA:,} more")
        return "\n".join(lines)


def multistart(
    fun: Callable[..., PyTree],
    x0: PyTree,
    *,
    starts: int = 64,
    seed: int = 0,
    solver: Callable[..., Result] = minimize,
    **options: PyTree,
) -> Multistart:
    """Minimise from many starts, with one compilation, and list the distinct minima.

    Two points count as one minimum if the straight line between them crosses no ridge. A start that
    fails spoils no other, and a slow one waits until the rest have had their turn.

    Args:
        fun: The objective, or the residuals for `solver=jaxgd.least_squares`.
        x0: The first start, which sets the precision. The others are quasi-random points within
            `bounds`, which must be finite. Or a function that draws a start from a PRNG key;
            return NumPy float64 from it for a float64 search.
        starts: How many there are.
        seed: Chooses them.
        solver: `jaxgd.minimize` or `jaxgd.least_squares`.
        **options: Those of the solver, such as `bounds` and `args`. `progress` counts starts.

    Returns:
        A `Multistart`. If no start converges, a `ConvergenceWarning` says why.

    Raises:
        Interrupted: On Ctrl-C. Its `result` is a `Multistart` of the starts that have finished.
    """
    if under_transformation():
        raise ValueError("multistart needs the host, so it cannot be used under jit, vmap or grad")
    count, seed = checks.count("starts", starts), checks.count("seed", seed, minimum=0)
    task = _task_of(solver, fun, options)
    if takes_key(x0):
        layout, points = drawn(x0, count, seed)
    else:
        layout = layout_of(x0)
        points = within_bounds(layout, options.get("bounds"), count, seed)
    finished: dict[int, Result] = {}
    with precision.scope(layout.float64), in_full_precision(), callback_errors.unlogged():
        prepared = Prepared(layout, task)
        with Driver(count, task.options.progress, unit="start") as driver:
            runs, lowest = Runs(prepared, task.options, driver), np.inf
            driver.end_chunk(0)
            for index, result in runs.finishing(points):
                finished[index] = result
                lowest = min(lowest, float(result.value)) if result.converged else lowest
                driver.end_chunk(len(finished), best=lowest)
            driver.finish(succeeded=len(finished) == count and lowest < np.inf)
        results = [finished[index] for index in sorted(finished)]
        found = _sorted_out(results, points, prepared)
    if driver.interrupted:
        raise Interrupted(found)
    if not found.minima:
        warn_short(_why_none(results, runs.last_error))
    return found


def _task_of(solver: object, fun: Callable[..., PyTree], options: dict[str, PyTree]) -> Task:
    """What `solver(fun, x0, **options)` would do. A partial solver's options join `options`."""
    if isinstance(solver, functools.partial) and not solver.args:
        options.update(solver.keywords | options)
        solver = solver.func
    if not callable(solver) or solver not in _TASKS:
        raise TypeError(f"solver must be jaxgd.minimize or jaxgd.least_squares, got {solver!r}")
    try:
        bound = inspect.signature(solver).bind(fun, None, **options)
    except TypeError as error:
        name = getattr(solver, "__name__", solver)
        raise TypeError(f"multistart passes its options to {name}: {error}") from None
    bound.apply_defaults()
    shared = {field.name for field in dataclasses.fields(Options)}
    given = {name: value for name, value in bound.arguments.items() if name != "x0"}
    own = {name: value for name, value in given.items() if name not in shared}
    common = Options(**{name: value for name, value in given.items() if name in shared})
    return _TASKS[solver](options=checked(common), **own)


def _sorted_out(results: list[Result], starts: list[PyTree], prepared: Prepared) -> Multistart:
    converged = [x for x in results if x.converged]
    if not converged:
        return Multistart([], [], results)
    problem, layout = prepared.solver.method.problem, prepared.start.layout

    def value_at(x: np.ndarray) -> float:
        params = with_entries(starts[0], x)
        return float(launch_hosted(_total, problem, params, on_error=lambda _: None))

    groups = Grouping(
        converged,
        points=[entries_of(layout.split(x.params)) for x in converged],
        starts=np.array(list(map(entries_of, starts))),
        # The way between two points may break the constraints.
        value_at=value_at if converged[0].violation is None else None,
    ).groups()
    return Multistart([converged[x[0]] for x in groups], list(map(len, groups)), results)


def _total(problem: CompositeProblem, params: PyTree) -> jax.Array:
    """The value, from a program that a costly objective has compiled already."""
    flat = Flat(problem, params)
    there = flat.evaluate(flat.ravel(params))
    return flat.total(there.value, there.x)


def _why_none(results: list[Result], last_error: str) -> str:
    """The message for a search that found nothing: how many ended in each way."""
    by_cause = collections.defaultdict(list)
    for result in results:
        by_cause[int(result.cause)].append(result)
    lines = [
        f"None of the {len(results):,} starts converged, so best is None. Their results are kept."
    ]
    for alike in sorted(by_cause.values(), key=len, reverse=True):
        lines.append(
            f"{len(alike):,} ended like this one ({alike[0].status.name}): {alike[0].message}"
        )
    if last_error:
        lines.append(f"The objective raised errors, of which the last was {last_error}")
    return "\n".join(lines)
