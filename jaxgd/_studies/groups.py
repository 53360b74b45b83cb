"""Map a program over its settings and seeds, in groups of one shape that bound the memory."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Container, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._core import hardware
from jaxgd._core.hardware import Hardware
from jaxgd._core.layout import Layout
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree, to_numpy
from jaxgd._jax import mapping
from jaxgd._jax.launch import prepare
from jaxgd._jax.staging import Staged
from jaxgd._studies.problem import StudyProblem
from jaxgd._studies.program import StudyProgram
from jaxgd._studies.runs import StudyRun

# The test seeds reuse the executable, so one setting is padded out to whole groups. These are kept
# small enough for that to add about this share to the tuning.
_TESTING_SHARE = 1 / 6
# A kill loses a group, and Ctrl-C waits for one. This is an estimate and no timing, so that a
# resumed study has the shapes of an unbroken one, and so rounds like it.
_GROUP_SECONDS = 20.0
_WASTED_SHARE = 1 / 4  # of a run's time, on branches that it need not take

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
    program: StudyProgram,
    problem: StudyProblem,
    *,
    seeds: int,
    test_seeds: int,
    runs_at_once: int | None,
) -> GroupShape:
    """The shape in which to run all of a program's points on `seeds`, and one on `test_seeds`."""
    tables, points = problem.tables, len(program.points)
    if not seeds:
        points, seeds, test_seeds = 1, test_seeds, 0
    kind = hardware.computing_on((program.run, tables))
    room = runs_at_once or _runs_at_once(program, problem, kind)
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


def _runs_at_once(program: StudyProgram, problem: StudyProblem, kind: Hardware) -> int:
    """How many runs one device should make together, for its memory and for the time they take."""
    mapped = len(jax.tree.leaves(program.example))
    fitting = kind.mapped_bytes // mapping.mapped_bytes(program.run, mapped)
    # `train` scans its steps, and `minimize` may take them in a `while`.
    steps = 1 if problem.tables else problem.budget
    time = mapping.mapped_time(program.run, mapped, steps, kind)
    if time.wasted > max(time.shared, _WASTED_SHARE * time.each):
        return 1  # alone, a run pays only for the branches that it takes
    # If one run is long, smaller groups would slow the study and save little from a kill.
    seconds = max(_GROUP_SECONDS, 1.5 * time.of(1))
    return max(1, min(fitting, int((seconds - time.shared) / time.each)))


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
    if len(seeds) == width == 1:  # without `vmap`, a `cond` runs one branch
        params, seed = jax.tree.map(lambda x: x[0], (params, seeds))
        result = run(params, seed, {key: x[0, 0] for key, x in numbers.items()}, tables)
        return jax.tree.map(lambda x: x[None, None], result)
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
        or mapping.names_a_mesh(program.run)
    )
    return devices[:1] if is_placed else devices


def _placed(tree: PyTree, mesh: Mesh | None, *axes: str) -> PyTree:
    return tree if mesh is None else jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*axes)))


def _even_share(count: int, most: int) -> int:
    """The size, at most `most`, of the fewest equal blocks that cover `count`."""
    return -(-count // -(-count // most))


def _blocks(items: list[Any], size: int) -> list[list[Any]]:
    """The last block is filled with repeats, to keep its shape."""
    padded = items + items[-1:] * (-len(items) % size)
    return [padded[i : i + size] for i in range(0, len(items), size)]
