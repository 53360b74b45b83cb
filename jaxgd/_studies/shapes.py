"""Choose the shape of a program's groups: how many runs are made at once, and on which devices."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import Mesh

from jaxgd._core import hardware
from jaxgd._core.hardware import Hardware
from jaxgd._core.trees import PyTree
from jaxgd._jax import mapping
from jaxgd._jax.convolutions import convolves
from jaxgd._studies.problem import StudyProblem
from jaxgd._studies.program import StudyProgram

# The test seeds reuse the executable, so one setting is padded out to whole groups. These are kept
# small enough for that to add about this share to the tuning.
_TESTING_SHARE = 1 / 6
# A kill loses a group, and Ctrl-C waits for one. This is an estimate and no timing, so that a
# resumed study has the shapes of an unbroken one, and so rounds like it.
_GROUP_SECONDS = 20.0
# If one run takes longer, a group may take this many times as long, to keep some gain of `vmap`.
_GROUP_RUNS = 1.5
_WASTED_SHARE = 1 / 4  # of a run's time, on branches that it need not take
# From this time on, a step's own arithmetic fills a CPU, and mapping it only spoils the caches.
_COSTLY_STEP_SECONDS = 2.5e-4


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupShape:
    """A group has `rows`, split over the `mesh`. A row is one seed, with `width` settings."""

    rows: int
    width: int
    mesh: Mesh | None = None


def shape_of(
    program: StudyProgram,
    problem: StudyProblem,
    *,
    points: int,
    seeds: int,
    test_seeds: int,
    runs_at_once: int | None,
) -> GroupShape:
    """The shape in which to run so many `points` on `seeds`, and one of them on `test_seeds`."""
    tables = problem.tables
    if not seeds:
        points, seeds, test_seeds = 1, test_seeds, 0
    runs, kind = points * seeds, hardware.computing_on((program.run, tables))
    devices = _free_devices(program, tables)[:runs]
    padding = int(runs * _TESTING_SHARE)

    most_runs = runs_at_once or (_runs_at_once(program, problem, kind) if runs > 1 else 1)
    most_runs = min(most_runs, math.ceil(runs / len(devices)))
    if test_seeds and kind.is_host:  # on an accelerator, a padded group takes little longer
        most_runs = min(most_runs, max(test_seeds, padding))
    # Mapped over keys of the `rbg` kinds, JAX draws all of the numbers from the first key.
    most_rows = 1 if tables and "rbg" in jax.default_prng_impl.value else most_runs

    # The runs of a row fetch each batch only once. Without batches, one flat axis is quickest.
    widest = most_runs // min(seeds, most_rows) if tables and program.has_one_start else 1
    if test_seeds:
        widest = min(widest, max(1, padding // test_seeds))
    width = _even_share(points, widest)
    all_rows = math.ceil(points / width) * seeds
    rows = _even_share(math.ceil(all_rows / len(devices)), min(most_rows, most_runs // width))
    mesh = Mesh(np.array(devices), ("rows",)) if len(devices) > 1 else None
    return GroupShape(rows=rows * len(devices), width=width, mesh=mesh)


def _runs_at_once(program: StudyProgram, problem: StudyProblem, kind: Hardware) -> int:
    """How many runs one device should make together, for its memory and for the time they take."""
    mapped = len(jax.tree.leaves(program.example))
    # `train` scans its steps, and `minimize` may take them in a `while`.
    steps = 1 if problem.tables else program.steps
    time = mapping.mapped_time(program.run, mapped, steps, kind)
    if time.wasted > max(time.shared, _WASTED_SHARE * time.each):
        return 1  # alone, a run pays only for the branches that it takes
    if kind.is_host and convolves(program.run.program.jaxpr):
        return 1  # mapped kernels make a grouped convolution, which a CPU is slow at
    if kind.is_host and time.each > _COSTLY_STEP_SECONDS * program.steps:
        # The runs of one seed may yet share most of the work, as with a frozen part of a model.
        of_one_seed = mapping.mapped_time(program.run, mapped - 1, steps, kind)
        if of_one_seed.each > of_one_seed.shared:
            return 1
    in_memory = kind.mapped_bytes // mapping.mapped_bytes(program.run, mapped)
    seconds = max(_GROUP_SECONDS, _GROUP_RUNS * time.of(1))
    in_time = int((seconds - time.shared) / time.each)
    return max(1, min(in_memory, in_time))


def _free_devices(program: StudyProgram, tables: PyTree) -> list[jax.Device]:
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


def _even_share(count: int, most: int) -> int:
    """The size, at most `most`, of the fewest equal blocks that cover `count`."""
    return math.ceil(count / math.ceil(count / most))
