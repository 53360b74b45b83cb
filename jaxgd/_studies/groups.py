"""Map a program over its settings and seeds, in groups of one shape."""

import dataclasses
import functools
import time
from collections.abc import Container, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._core.layout import Layout
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree, to_numpy
from jaxgd._jax.launch import prepare
from jaxgd._jax.staging import Staged
from jaxgd._studies.program import RunInputs, StudyProgram
from jaxgd._studies.run import Place, StudyRun
from jaxgd._studies.shapes import GroupShape

T = TypeVar("T")


class Cell(NamedTuple):
    """Which run of a rule this is: the number of a point of its search, and a seed."""

    point: int
    seed: int


class _Row(NamedTuple):
    points: list[int]
    seed: int


@dataclasses.dataclass(frozen=True)
class Group:
    """Finished runs. Each leaf of `results` starts with the two axes of their `places`."""

    places: dict[Cell, Place]
    results: Result
    seconds: float  # of one device, for each run
    compile_seconds: float  # for each run

    def runs(self, layout: Layout) -> dict[Cell, StudyRun]:
        """A view of each run. `layout` is that of their starts."""
        return {
            cell: StudyRun(
                seed=cell.seed,
                seconds=self.seconds,
                compile_seconds=self.compile_seconds,
                _results=self.results,
                _place=place,
                _layout=layout,
            )
            for cell, place in self.places.items()
        }


def run_groups(
    program: StudyProgram,
    tables: PyTree,
    shape: GroupShape,
    points: list[int],
    seeds: list[int],
    finished: Container[Cell],
) -> Iterator[Group]:
    """Run each point on each seed, a group at a time, but for the groups that are `finished`."""
    # The seeds vary fastest, so that a study that is interrupted has whole settings to show.
    all_rows = [_Row(block, seed) for block in _blocks(points, shape.width) for seed in seeds]
    runs_on_a_device = shape.rows * shape.width / (shape.mesh.size if shape.mesh else 1)
    shared = None
    for rows in _blocks(all_rows, shape.rows):
        places = _places(rows)
        if all(cell in finished for cell in places):
            continue
        began = time.perf_counter()
        shared = shared or _placed((program.run, tables), shape.mesh)
        inputs = program.inputs_of([row.seed for row in rows], [row.points for row in rows])
        inputs = _placed(inputs, shape.mesh, "rows")
        call = prepare(_run_group, *shared, inputs, width=shape.width, mesh=shape.mesh)
        compiled = time.perf_counter()
        results = to_numpy(jax.block_until_ready(call()))
        yield Group(
            places,
            results,
            seconds=(time.perf_counter() - compiled) / runs_on_a_device,
            compile_seconds=(compiled - began) / len(places),
        )


def _places(rows: list[_Row]) -> dict[Cell, Place]:
    """Where each cell lies in a group. One that is repeated as padding has its first place."""
    places: dict[Cell, Place] = {}
    for i, row in enumerate(rows):
        for j, point in enumerate(row.points):
            places.setdefault(Cell(point, row.seed), Place(i, j))
    return places


def _run_group(
    run: Staged, tables: PyTree, inputs: RunInputs, *, width: int, mesh: Mesh | None
) -> Result:
    """The results of a group, with an axis of rows and one of `width` settings."""
    if mesh is not None:  # each device runs its rows alone, and waits for no other
        whole, by_rows = PartitionSpec(), PartitionSpec("rows")
        spread = jax.shard_map(
            functools.partial(_run_group, width=width, mesh=None),
            mesh=mesh,
            in_specs=(whole, whole, by_rows),
            out_specs=by_rows,
            check_vma=False,
        )
        return spread(run, tables, inputs)
    if width > 1:
        along_a_row = RunInputs(params=None, seed=None, numbers=0)  # type: ignore[arg-type]
        run_row = jax.vmap(run, (along_a_row, None), axis_size=width)
        return jax.vmap(run_row, (0, None))(inputs, tables)
    inputs = inputs._replace(numbers={key: x[:, 0] for key, x in inputs.numbers.items()})
    if np.size(inputs.seed) == 1:  # without `vmap`, a `cond` runs one branch
        result = run(jax.tree.map(lambda x: x[0], inputs), tables)
        return jax.tree.map(lambda x: x[None, None], result)
    return jax.tree.map(lambda x: x[:, None], jax.vmap(run, (0, None))(inputs, tables))


def _placed(tree: PyTree, mesh: Mesh | None, *axes: str) -> PyTree:
    return tree if mesh is None else jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*axes)))


def _blocks(items: list[T], size: int) -> list[list[T]]:
    """The items in blocks of one size. The last is filled with repeats of the last item."""
    padded = items + items[-1:] * (-len(items) % size)
    return [padded[i : i + size] for i in range(0, len(items), size)]
