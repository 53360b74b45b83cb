"""Map a program over its settings and seeds, in groups of one shape that bound the memory."""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxgd._core.launch import on_cpu, prepare
from jaxgd._core.result import Result
from jaxgd._core.staging import Staged
from jaxgd._core.trees import PyTree, to_numpy
from jaxgd._runs.study.program import Program

# By `_footprint`, which counts every intermediate array as if it were kept. On a CPU larger groups
# are no faster, and they would make the progress bar and Ctrl-C wait.
CPU_GROUP_BYTES = 2**28
ACCELERATOR_GROUP_BYTES = 2**32


@dataclasses.dataclass(frozen=True)
class Group:
    """Finished runs. Each leaf of `results` has an axis for the seeds, then one for the points."""

    seeds: list[int]
    points: list[int]
    results: Result
    seconds: float
    compile_seconds: float


def run_groups(program: Program, tables: PyTree, runs_at_once: int | None) -> Iterator[Group]:
    starts, jaxpr = program.starts, program.run.program.jaxpr
    mapped = len(jaxpr.invars) - len(jax.tree.leaves(tables))
    budget = CPU_GROUP_BYTES if on_cpu((program.run, tables)) else ACCELERATOR_GROUP_BYTES
    room = runs_at_once or max(1, budget // _footprint(jaxpr, jaxpr.invars[:mapped]))
    # Seeds come first, so that a study that is interrupted has whole settings to show.
    # Mapped over keys of the `rbg` kinds, JAX draws all of the numbers from the first key.
    maps_keys = not tables or "rbg" not in jax.default_prng_impl.value
    seed_blocks = _blocks(len(starts.seeds), room if maps_keys else 1)
    point_blocks = _blocks(len(program.points), room // len(seed_blocks[0]))
    for points in point_blocks:
        for seeds in seed_blocks:
            began = time.perf_counter()
            params = jax.tree.map(lambda *x: np.stack(x), *(starts.params[i] for i in seeds))
            seed_numbers = np.array(starts.seeds, np.uint32)[seeds]
            numbers = {key: x[points] for key, x in program.numbers.items()}
            call = prepare(
                _run_group, program.run, params, seed_numbers, numbers, tables, width=len(points)
            )
            compiled = time.perf_counter()
            results = to_numpy(jax.block_until_ready(call()))
            yield Group(
                [starts.seeds[i] for i in np.unique(seeds)],
                [program.points[i] for i in np.unique(points)],
                results,
                seconds=time.perf_counter() - compiled,
                compile_seconds=compiled - began,
            )


def _run_group(
    run: Staged, params: PyTree, seeds: jax.Array, numbers: PyTree, tables: PyTree, width: int
) -> Result:
    if tables:  # with the settings innermost, the runs of a seed fetch each batch only once
        over_settings = jax.vmap(run, (None, None, 0, None), axis_size=width)
        return jax.vmap(over_settings, (0, 0, None, None))(params, seeds, numbers, tables)
    # One flat axis gives the plain matrix products that XLA is quickest at.
    by_seed = jax.tree.map(lambda x: jnp.repeat(x, width, axis=0), (params, seeds))
    by_setting = {key: jnp.tile(x, len(seeds)) for key, x in numbers.items()}
    results = jax.vmap(run)(*by_seed, by_setting, tables)
    return jax.tree.map(lambda x: x.reshape(len(seeds), width, *x.shape[1:]), results)


def _blocks(count: int, most: int) -> np.ndarray:
    """Rows of indices that cover `count`. The last is filled with repeats, to keep its shape."""
    rows = -(-count // most)
    width = -(-count // rows)
    return np.minimum(np.arange(rows * width), count - 1).reshape(rows, width)


def _footprint(jaxpr: Any, mapped: list[Any]) -> int:
    """Bytes of the arrays that depend on `mapped`, of which each run needs its own."""
    own, total = set(mapped), 0
    for equation in jaxpr.eqns:
        flags = [not isinstance(x, Literal) and x in own for x in equation.invars]
        if not any(flags):
            continue
        own.update(equation.outvars)
        total += sum(map(_bytes, equation.outvars))
        for inner in jaxprs_in_params(equation.params):
            pairs = zip(reversed(inner.invars), reversed(flags), strict=False)
            total += _footprint(inner, [x for x, flag in pairs if flag])
    return total


def _bytes(variable: Any) -> int:
    aval = variable.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
