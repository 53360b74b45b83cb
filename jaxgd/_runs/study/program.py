"""Trace a rule's run once for many settings. Those that JAX cannot trace split it into several."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxgd._core.result import Result
from jaxgd._core.staging import Staged, stage
from jaxgd._core.trees import PyTree
from jaxgd._runs.study.grid import Grid, identity, is_number
from jaxgd._runs.study.starts import Starts
from jaxgd._runs.study.task import Task

_LARGEST_WHOLE = 2**24  # float32 holds every whole number up to here


@dataclasses.dataclass(frozen=True)
class Program:
    """`run(params, seed, numbers, tables)` serves these points of a grid and these starts."""

    run: Staged
    points: list[int]
    numbers: dict[str, np.ndarray]  # an entry for each point
    starts: Starts


def programs_of(task: Task, grid: Grid, families: list[Starts]) -> Iterator[Program]:
    """Programs that cover the grid, traced as they are asked for."""
    points = grid.points()
    # Whole numbers are mapped as floats too: with a JAX integer, `10**-k` is 0 and `2**k` wraps.
    dtype = jax.dtypes.canonicalize_dtype(float)
    mapped = [key for key, axis in grid.axes.items() if _is_mapped(axis)]

    def trace(members: list[int], keys: list[str], starts: Starts) -> Program:
        numbers = {key: np.array([points[i][key] for i in members], dtype) for key in keys}
        run = functools.partial(_run, task, grid, points[members[0]], starts)
        examples = starts.params[0], np.uint32(0), {key: x[0] for key, x in numbers.items()}
        staged = stage(run, *examples, task.tables)
        first = len(jax.tree.leaves(examples[:2]))
        if not _uses(staged.program.jaxpr, slice(first, first + len(keys))):
            # As after `isinstance(decay, float)`. The plain number may well be used.
            raise TypeError(f"the rule passes over a traced value among {keys}")
        return Program(staged, members, numbers, starts)

    def can_trace(members: list[int], key: str, starts: Starts) -> bool:
        try:
            trace(members, [key], starts)
        except Exception:  # an error that is not about tracing comes back with the plain number
            return False
        return True

    def cover(members: list[int], keys: list[str], starts: Starts) -> Iterator[Program]:
        for part in _split(points, members, keys):
            varied = [key for key in keys if is_number(points[part[0]][key])]
            try:
                program = trace(part, varied, starts)
            except Exception as error:
                if not varied:
                    error.add_note(f"while running the rule {grid.name!r} with {points[part[0]]}")
                    raise
                program = None
            if program is not None:
                yield program
                continue
            alone = [key for key in varied if len(varied) > 1 and can_trace(part, key, starts)]
            yield from cover(part, [] if alone == varied else alone, starts)

    for starts in families:
        yield from cover(list(range(len(points))), mapped, starts)


def _run(
    task: Task,
    grid: Grid,
    settings: dict[str, Any],
    starts: Starts,
    params: PyTree,
    seed: jax.Array,
    numbers: dict[str, jax.Array],
    tables: PyTree,
) -> Result:
    # Weakly typed, like the Python numbers that they stand for, so that they widen no parameter.
    weak = {key: jax.lax.full_like(0.0, x) for key, x in numbers.items()}
    return task.run(grid.make(**settings | weak), starts.layout, params, seed, tables)


def _uses(jaxpr: Any, inputs: slice) -> bool:
    """Whether the outputs depend on each of these inputs."""
    live = {x for x in jaxpr.outvars if not isinstance(x, Literal)}
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(equation.outvars):
            live.update(x for x in equation.invars if not isinstance(x, Literal))
    return live.issuperset(jaxpr.invars[inputs])


def _is_mapped(axis: list[Any]) -> bool:
    """Whether a setting has several numbers, and a float can stand for each."""
    numbers = list(filter(is_number, axis))
    too_long = any(isinstance(x, int) and abs(x) > _LARGEST_WHOLE for x in numbers)
    return len(numbers) > 1 and not too_long


def _split(points: list[dict[str, Any]], members: list[int], keys: list[str]) -> list[list[int]]:
    """Gather the points that differ only in numbers under `keys`."""
    parts: dict[tuple[Any, ...], list[int]] = {}
    for i in members:
        fixed = [(k, identity(x)) for k, x in points[i].items() if not (k in keys and is_number(x))]
        parts.setdefault(tuple(fixed), []).append(i)
    return list(parts.values())
