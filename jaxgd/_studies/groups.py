"""Map a program over its settings and seeds, in groups of one shape that bound the memory."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Container, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._core import hardware
from jaxgd._core.layout import Layout
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree, to_numpy
from jaxgd._jax.launch import prepare
from jaxgd._jax.staging import Staged
from jaxgd._studies.program import StudyProgram
from jaxgd._studies.runs import StudyRun

# The test seeds reuse the executable, so one setting is padded out to whole groups. These are kept
# small enough for that to add about this share to the tuning.
_TESTING_SHARE = 1 / 6

Cell = tuple[int, int]  # a point of the search, and a seed


@dataclasses.dataclass(frozen=True)
class GroupShape:
    """A group has `rows`, split over the devices. A row is one seed, with `width` settings."""

    rows: int
    width: int
    mesh: Mesh | None


@dataclasses.dataclass(frozen=True)
class Group:
    """Finished runs. Each leaf of `results` starts with the two axes of their `places`."""

    places: dict[Cell, tuple[int, int]]
    results: Result
    seconds: float  # of one device, for each run
    compile_seconds: float

    def runs(self, layout: Layout) -> dict[Cell, StudyRun]:
        return {
            cell: StudyRun(cell[1], self.seconds, self.compile_seconds, self.results, place, layout)
            for cell, place in self.places.items()
        }


def shape_of(
    program: StudyProgram, tables: PyTree, seeds: int, test_seeds: int, runs_at_once: int | None
) -> GroupShape:
    """The shape in which to run all of a program's points on `seeds`, and one on `test_seeds`."""
    jaxpr, points = program.run.program.jaxpr, len(program.points)
    if not seeds:
        points, seeds, test_seeds = 1, test_seeds, 0
    mapped = len(jaxpr.invars) - len(jax.tree.leaves(tables))
    kind = hardware.computing_on((program.run, tables))
    room = runs_at_once or max(1, kind.mapped_bytes // _footprint(jaxpr, jaxpr.invars[:mapped]))
    devices = _free_devices(program, tables)[: points * seeds]
    room = min(room, -(-points * seeds // len(devices)))
    spare = int(points * seeds * _TESTING_SHARE)
    if test_seeds and kind.is_host:  # on an accelerator, a padded group takes little longer
        room = min(room, max(test_seeds, spare))
    # Mapped over keys of the `rbg` kinds, JAX draws all of the numbers from the first key.
    most_rows = 1 if tables and "rbg" in jax.default_prng_impl.value else room
    # The runs of a row fetch each batch only once. Without batches, one flat axis is quickest.
    widest = room // min(seeds, most_rows) if tables else 1
    width = _even_share(points, min(widest, max(1, spare // test_seeds)) if test_seeds else widest)
    rows = -(-points // width) * seeds
    each = _even_share(-(-rows // len(devices)), min(most_rows, room // width))
    mesh = Mesh(np.array(devices), ("rows",)) if len(devices) > 1 else None
    return GroupShape(each * len(devices), width, mesh)


def run_groups(
    program: StudyProgram,
    tables: PyTree,
    shape: GroupShape,
    points: list[int],
    seeds: list[int],
    finished: Container[Cell],
) -> Iterator[Group]:
    """Run each point on each seed, but for the groups that are `finished`."""
    position = {point: i for i, point in enumerate(program.points)}
    start = dict(zip(program.starts.seeds, program.starts.params, strict=True))
    # The seeds vary fastest, so that a study that is interrupted has whole settings to show.
    rows = list(itertools.product(_blocks(points, shape.width), seeds))
    shared = None
    for block in _blocks(rows, shape.rows):
        places: dict[Cell, tuple[int, int]] = {}
        for i, (members, seed) in enumerate(block):
            for j, point in enumerate(members):
                places.setdefault((point, seed), (i, j))
        if all(cell in finished for cell in places):
            continue
        began = time.perf_counter()
        chosen = np.array([[position[point] for point in members] for members, _ in block])
        own = (
            jax.tree.map(lambda *x: np.stack(x), *(start[seed] for _, seed in block)),
            np.array([seed for _, seed in block], np.uint32),
            {key: x[chosen] for key, x in program.numbers.items()},
        )
        shared = shared or _placed((program.run, tables), shape.mesh)
        own = _placed(own, shape.mesh, "rows")
        call = prepare(_run_group, *shared, *own, width=shape.width, mesh=shape.mesh)
        compiled = time.perf_counter()
        results = to_numpy(jax.block_until_ready(call()))
        runs_on_a_device = chosen.size / (shape.mesh.size if shape.mesh else 1)
        seconds = (time.perf_counter() - compiled) / runs_on_a_device
        yield Group(places, results, seconds, (compiled - began) / len(places))


def _run_group(run: Staged, tables: PyTree, *own: PyTree, width: int, mesh: Mesh | None) -> Result:
    if mesh is not None:  # each device runs its rows alone, and waits for no other
        specs = PartitionSpec(), PartitionSpec(), *[PartitionSpec("rows")] * len(own)
        local = functools.partial(_run_group, width=width, mesh=None)
        spread = jax.shard_map(
            local, mesh=mesh, in_specs=specs, out_specs=specs[2], check_vma=False
        )
        return spread(run, tables, *own)
    params, seeds, numbers = own
    if width > 1:
        row = jax.vmap(run, (None, None, 0, None), axis_size=width)
        return jax.vmap(row, (0, 0, 0, None))(params, seeds, numbers, tables)
    numbers = {key: x[:, 0] for key, x in numbers.items()}
    results = jax.vmap(run, (0, 0, 0, None))(params, seeds, numbers, tables)
    return jax.tree.map(lambda x: x[:, None], results)


def _free_devices(program: StudyProgram, tables: PyTree) -> list[Any]:
    """Every local device, unless the caller has said where the work is to be done."""
    arrays = [x for x in jax.tree.leaves((program.run, tables)) if isinstance(x, jax.Array)]
    devices = jax.local_devices()
    is_placed = len(devices) > 1 and (
        jax.default_device.value is not None
        or jax.config.jax_disable_jit
        or not jax.sharding.get_abstract_mesh().empty
        or any(x.committed for x in arrays)
        or _names_a_mesh(program.run.program.jaxpr)
    )
    return devices[:1] if is_placed else devices


def _names_a_mesh(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name in ("shard_map", "sharding_constraint")
        or any(map(_names_a_mesh, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _placed(tree: PyTree, mesh: Mesh | None, *axes: str) -> PyTree:
    return tree if mesh is None else jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*axes)))


def _even_share(count: int, most: int) -> int:
    """The size, at most `most`, of the fewest equal blocks that cover `count`."""
    return -(-count // -(-count // most))


def _blocks(items: list[Any], size: int) -> list[list[Any]]:
    """The last block is filled with repeats, to keep its shape."""
    padded = items + items[-1:] * (-len(items) % size)
    return [padded[i : i + size] for i in range(0, len(items), size)]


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
