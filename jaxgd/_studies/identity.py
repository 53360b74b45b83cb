"""What makes a study's problem the same problem, and its saved runs the same runs.

The checksums, the digests and the comparison of settings are those of `train`'s checkpoints.
"""

import collections
import functools
import hashlib
import zlib
from pathlib import Path
from typing import TypedDict

import jax
import numpy as np
import optax

from jaxgd._core.trees import Array, PyTree, in_half_precision, is_array
from jaxgd._jax.digest import Digest
from jaxgd._studies.groups import Group, run_groups
from jaxgd._studies.plan import StudyPlan
from jaxgd._studies.program import PlainProblem, StudyProgram
from jaxgd._studies.settings import Settings, describe
from jaxgd._studies.shapes import GroupShape
from jaxgd._train import Checksum, differing_facts

REPLAYED_STEPS = 10
_ARRAYS = ("data", "validation", "args")
_PACKAGE = Path(__file__).parents[1]


class ProblemIdentity(TypedDict):
    """The description in a folder's `problem.safetensors`."""

    facts: dict[str, object]  # settings, and checksums for each of `_ARRAYS`
    traced_by: str  # the rest can be compared only where this is equal
    start: list[list[int]]  # checksums for each seed
    # Of a whole run under a fixed rule, so of the objective and every option. It is empty, like
    # `start`, if the problem is not known without settings. Each rule's digest covers it even then.
    digest: str


def identity_of(plan: StudyPlan, plain: PlainProblem) -> ProblemIdentity:
    """The identity of a plan's problem."""
    problem = plan.problem
    facts: dict[str, object] = {
        "steps": problem.budget if problem.has_budget else None,
        "seeds": plan.seeds,
        "validate_every": problem.validation_stride if problem.has_budget else None,
        "batch_size": problem.batch_size,
        "patience": problem.options.get("patience"),
    }
    for name, tree in (problem.tables | {"args": problem.options["args"]}).items():
        facts[name] = {"checksums": checksums(tree)}
    if plain.has_settings:
        return ProblemIdentity(facts=facts, traced_by=traced_by(), start=[], digest="")
    starts = {seed: params for each in plain.starts for seed, params in each.params.items()}
    return ProblemIdentity(
        facts=facts,
        traced_by=traced_by(),
        start=[checksums(starts[seed]) for seed in plan.distinct_seeds],
        digest=digest_of(plain.program, problem.tables).text,
    )


def changed_facts(mine: ProblemIdentity, saved: ProblemIdentity) -> list[str]:
    """Words for each setting or array that differs, whichever libraries traced the problem."""
    changes = differing_facts(mine["facts"], saved["facts"])
    return [f"{name} has other values" if name in _ARRAYS else changes[name] for name in changes]


def changed_code(mine: ProblemIdentity, saved: ProblemIdentity) -> list[str]:
    """Words for a start or an objective that differs. Both must have one `traced_by`."""
    if not (mine["digest"] and saved["digest"]):
        return []
    if mine["start"] != saved["start"]:
        return ["the start has other values"]
    if mine["digest"] != saved["digest"]:
        return ["the objective or an option has other code or constants"]
    return []


def digest_of(program: StudyProgram, tables: PyTree) -> Digest:
    """The digest of a whole run, which covers the objective, every option and the rule."""
    return Digest(program.run, program.example, tables, checksum=_checksum)


def begins_alike(program: StudyProgram, tables: PyTree, groups: list[Group]) -> bool:
    """Whether the best saved run, made again, takes the same first steps.

    Later steps are not compared, since rounding errors grow.
    """
    layout = program.layout
    runs = {cell: run for group in groups for cell, run in group.runs(layout).items()}
    best = min(runs, key=lambda cell: runs[cell].score(None))
    alone = GroupShape(rows=1, width=1)
    (again,) = run_groups(program, tables, alone, [best.point], [best.seed], finished=())
    then, now = runs[best].result.history, again.runs(layout)[best].result.history
    records = max(2, np.count_nonzero(np.asarray(then.step) <= REPLAYED_STEPS))
    old, new = (np.asarray(history.value, float)[:records] for history in (then, now))
    tolerance = 0.05 if in_half_precision(program.example.params) else 1e-3
    return bool(np.allclose(new, old, rtol=tolerance, atol=tolerance * abs(old[0]), equal_nan=True))


def checksums(tree: PyTree) -> list[int]:
    """A checksum for each array. Objects and bytes, like any text, show in the digest instead."""
    arrays = filter(is_array, jax.tree.leaves(tree))
    return [_checksum(x) for x in arrays if x.dtype.type not in (np.object_, np.bytes_)]


def _checksum(x: Array) -> int:
    return Checksum().add(x).whole


def hash_of_points(points: list[Settings]) -> str:
    """A hash of the settings to twelve digits, as a draw's last bits depend on SciPy's version."""
    return short_hash([sorted((k, describe(x, 12)) for k, x in point.items()) for point in points])


def names_of_points(points: list[Settings]) -> list[str]:
    """A name for each point, which does not change when others are added to the search."""
    names, seen = [], collections.Counter[str]()
    for point in points:
        name = hash_of_points([point])
        names.append(f"{name}-{seen[name]}")  # two schedules may be described alike
        seen[name] += 1
    return names


def traced_by() -> str:
    """Words for the libraries and the device, on which a digest and a start's rounding depend."""
    device = jax.default_device.value or jax.local_devices()[0]
    return (
        f"the jaxgd with source {_hash_of_source()}, JAX {jax.__version__} and optax "
        f"{optax.__version__} on {getattr(device, 'device_kind', device)}"
    )


@functools.cache
def _hash_of_source() -> str:
    """A hash of jaxgd's files. A digest covers its loops, which can change within a version."""
    return short_hash([zlib.crc32(file.read_bytes()) for file in sorted(_PACKAGE.rglob("*.py"))])


def short_hash(value: object) -> str:
    """Twelve hexadecimal digits that depend only on the `repr` of a value."""
    return hashlib.blake2b(repr(value).encode(), digest_size=6).hexdigest()
