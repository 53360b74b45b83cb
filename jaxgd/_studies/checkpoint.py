"""A study's folder: a file that says what the problem is, and one for each finished group."""

import contextlib
import functools
import hashlib
import os
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxgd._core import storage
from jaxgd._core.encoding import pack, unpack
from jaxgd._core.trees import PyTree, in_half_precision, is_array, named_leaves
from jaxgd._jax.digest import Digest
from jaxgd._studies.groups import Group, GroupShape, run_groups
from jaxgd._studies.plan import StudyPlan
from jaxgd._studies.program import StudyProgram
from jaxgd._studies.search import Search
from jaxgd._studies.settings import Settings, describe
from jaxgd._train import CheckpointFolder, Checksum, Lockstep

KIND = "study checkpoint"
VERSION = 1
_REPLAYED_STEPS = 10


@contextlib.contextmanager
def locked(path: str | os.PathLike[str] | None) -> Iterator[Path | None]:
    if path is None:
        yield None
        return
    with CheckpointFolder(storage.local_path("checkpoint", path), Lockstep(None)) as folder:
        yield folder.path


def folder_name(name: str) -> str:
    """Safe on any file system, and different for names that differ only in case or punctuation."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40].strip('-')}_{_hash(name)}"


class StudyCheckpoint:
    """Opening it refuses a folder that holds another problem's runs. Lock the folder first."""

    def __init__(self, path: Path, plan: StudyPlan, plain: StudyProgram) -> None:
        self._path, self._tables = path, plan.problem.tables
        self._budget = plan.problem.budget
        self._knows_problem = True
        self._digests: dict[int, tuple[StudyProgram, Digest]] = {}
        self._warned: set[str] = set()
        self._settings: dict[int, str] = {}
        mine = {"facts": self._facts(plan), "traced_by": _traced_by()}
        mine |= {"start": self._start(plan), "digest": self._digest(plain).text}
        path.mkdir(exist_ok=True)
        for leftover in path.glob("*/.group-*.partial"):
            leftover.unlink()
        file = path / "problem.safetensors"
        # A folder in which nothing was finished is free to be used for a mended problem.
        if not any(path.glob("*/group-*.safetensors")):
            storage.write(file, KIND, VERSION, mine, {})
        elif not file.exists():
            self._knows_problem = False
            self._warn(f"has lost {file.name}, which says what the problem and its data are")
        elif changes := self._changes(mine, _read_problem(file)):
            raise ValueError(
                f"checkpoint {path} holds the runs of another problem: {'; '.join(changes)}. "
                "Choose another folder, or empty this one."
            )

    def groups(
        self, search: Search, programs: list[StudyProgram]
    ) -> Iterator[tuple[StudyProgram, Group]]:
        """A rule's saved groups, each with its program. A rule that has changed is refused."""
        in_doubt: dict[int, list[Group]] = {}  # by program, those for which no digest can vouch
        for saved, arrays in self._read(search):
            self._check_steps(search, saved)
            saved["places"] = self._places(search, saved)
            if not saved["places"]:
                continue
            point, seed = saved["places"][0][:2]
            for i, program in enumerate(programs):
                # The group of a test seed that is no longer asked for may have no program.
                if point in program.points and seed in program.starts.seeds:
                    is_proven = self._check_code(search, program, saved)
                    group = self._group(search, program, saved, arrays)
                    if not is_proven:
                        in_doubt.setdefault(i, []).append(group)
                    yield program, group
        for i, groups in in_doubt.items():
            if not _begins_alike(programs[i], self._tables, groups):
                raise self._refusal(search, "it or the problem now gives other values")

    def add(self, search: Search, program: StudyProgram, group: Group) -> None:
        arrays: dict[str, np.ndarray] = {}
        description = {
            "rule": search.name,
            "settings": _settings(search.points),
            "told_steps": search.takes_steps,
            "traced_by": _traced_by(),
            "digest": self._digest(program).text,
            "starts": self._starts(program, (seed for _, seed in group.places)),
            "places": [[*cell, *place] for cell, place in group.places.items()],
            "seconds": group.seconds,
            "compile_seconds": group.compile_seconds,
            "results": {path: pack(x, arrays) for path, x in named_leaves(group.results, "")},
        }
        (folder := self._folder(search)).mkdir(exist_ok=True)
        file = folder / f"group-{_hash(list(group.places))}.safetensors"
        storage.write(file, KIND, VERSION, description, arrays)

    def _read(self, search: Search) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
        for file in sorted(self._folder(search).glob("group-*.safetensors")):
            try:
                yield storage.read(file, {KIND: VERSION})[1:]
            except storage.DamagedFileError as error:
                warnings.warn(f"{error}. Its runs are made again.", RuntimeWarning, stacklevel=2)
                file.replace(file.with_suffix(".damaged"))

    def _check_steps(self, search: Search, saved: dict[str, Any]) -> None:
        """Refuse the runs that jaxgd 0.2 made with the default `steps` of a rule's function."""
        default = search.default_steps
        if "told_steps" not in saved and default not in (None, repr(self._budget)):
            raise self._refusal(
                search,
                f"it was made with its default steps={default}, and is now given {self._budget}, "
                f"which functools.partial(..., steps={default}) would prevent",
            )

    def _places(self, search: Search, saved: dict[str, Any]) -> list[list[int]]:
        """A saved group's places, with its points numbered as the search numbers them now."""
        if id(search) not in self._settings:
            self._settings[id(search)] = _settings(search.points)
        if saved["settings"] == self._settings[id(search)]:
            return list(saved["places"])
        earlier = search.earlier_points() if search.earlier_points else []
        if saved["settings"] != _settings(earlier):
            raise self._refusal(search, "its settings or its trials differ")
        numbers = {_settings([point]): i for i, point in enumerate(search.points)}
        places = [[numbers.get(_settings([earlier[i]])), *rest] for i, *rest in saved["places"]]
        return [place for place in places if place[0] is not None]

    def _check_code(self, search: Search, program: StudyProgram, saved: dict[str, Any]) -> bool:
        """Refuse a group that other code or starts made. False if that cannot be ruled out."""
        if not self._is_comparable(saved):
            return False
        digest, starts = self._digest(program), self._starts(program, map(int, saved["starts"]))
        if saved["digest"] != digest.text:
            raise self._refusal(search, "it has other code or constants")
        if not starts.items() <= saved["starts"].items():
            raise self._refusal(search, "it ran from another start")
        if digest.calls_host:
            self._warn(f"cannot see the Python in the callbacks of {search.name!r} or its problem")
        return self._knows_problem and not digest.calls_host

    def _group(
        self,
        search: Search,
        program: StudyProgram,
        saved: dict[str, Any],
        arrays: dict[str, np.ndarray],
    ) -> Group:
        if (results := _refilled(program.run.out_shape, saved["results"], arrays)) is None:
            raise self._refusal(search, "its results have another layout")
        places = {(point, seed): (i, j) for point, seed, i, j in saved["places"]}
        return Group(places, results, saved["seconds"], saved["compile_seconds"])

    def _folder(self, search: Search) -> Path:
        return self._path / folder_name(search.name)

    def _refusal(self, search: Search, how: str) -> ValueError:
        return ValueError(
            f"the rule {search.name!r} is not the one in the checkpoint: {how}. "
            f"Give it a new name, or delete {self._folder(search)} to run it again."
        )

    def _facts(self, plan: StudyPlan) -> dict[str, Any]:
        """What can be compared whichever libraries traced the problem."""
        problem = plan.problem
        facts: dict[str, Any] = {"steps": problem.budget, "seeds": plan.seeds}
        facts["validate_every"] = problem.validation_stride
        facts["batch_size"] = problem.batch_size
        trees = problem.tables | {"args": problem.options["args"]}
        return facts | {name: {"checksums": _checksums(tree)} for name, tree in trees.items()}

    def _start(self, plan: StudyPlan) -> list[Any]:
        starts = {s: p for x in plan.starts for s, p in zip(x.seeds, x.params, strict=True)}
        return [_checksums(starts[seed]) for seed in plan.distinct_seeds]

    def _starts(self, program: StudyProgram, seeds: Iterable[int]) -> dict[str, list[int]]:
        """The checksums of the starts of those seeds that the program serves."""
        wanted, pairs = set(seeds), zip(program.starts.seeds, program.starts.params, strict=True)
        return {str(seed): _checksums(params) for seed, params in pairs if seed in wanted}

    def _changes(self, mine: dict[str, Any], saved: dict[str, Any]) -> list[str]:
        now, then = mine["facts"], saved["facts"]
        changes = [
            f"{name} has other values"
            if isinstance(now.get(name) or then.get(name), dict)
            else f"{name} is {now.get(name)}, but was {then.get(name)}"
            for name in now | then
            if now.get(name) != then.get(name)
        ]
        if changes or not self._is_comparable(saved):
            return changes
        if mine["start"] != saved["start"]:
            return ["the start has other values"]
        same = mine["digest"] == saved["digest"]
        return [] if same else ["the objective or an option has other code or constants"]

    def _is_comparable(self, saved: dict[str, Any]) -> bool:
        """Another JAX traces the same code differently, and another device rounds a start."""
        comparable = bool(saved["traced_by"] == _traced_by())
        if not comparable:
            self._warn(f"was saved by {saved['traced_by']}")
        return comparable

    def _warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(
                f"checkpoint {self._path} {cause}. It resumes with no check but that "
                f"a saved run of each rule takes the same first {_REPLAYED_STEPS} steps again.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _digest(self, program: StudyProgram) -> Digest:
        """Of a whole run, so it covers the objective, every option and the rule."""
        if id(program) not in self._digests:
            digest = Digest(program.run, *program.example, self._tables, checksum=_checksum)
            self._digests[id(program)] = program, digest
        return self._digests[id(program)][1]


def _read_problem(file: Path) -> dict[str, Any]:
    try:
        return storage.read(file, {KIND: VERSION})[1]
    except storage.DamagedFileError as error:
        raise storage.DamagedFileError(
            f"{error}. It says which problem the saved runs belong to. If the problem and its data "
            "have not changed, delete that file to resume with those runs. Otherwise, empty "
            f"{file.parent} or choose another folder."
        ) from None


def _begins_alike(program: StudyProgram, tables: PyTree, groups: list[Group]) -> bool:
    """Run the best saved cell again. Only its first steps count, since rounding errors grow."""
    seeds, layout = set(program.starts.seeds), program.starts.layout
    runs = {cell: run for x in groups for cell, run in x.runs(layout).items() if cell[1] in seeds}
    point, seed = cell = min(runs, key=lambda cell: runs[cell].score(None))
    (again,) = run_groups(program, tables, GroupShape(1, 1, None), [point], [seed], ())
    then, now = runs[cell].result.history, again.runs(layout)[cell].result.history
    early = slice(max(2, np.count_nonzero(np.asarray(then.step) <= _REPLAYED_STEPS)))
    old, new = (np.asarray(x.value, float)[early] for x in (then, now))
    slack = 0.05 if in_half_precision(program.starts.params[0]) else 1e-3
    return bool(np.allclose(new, old, rtol=slack, atol=slack * abs(old[0]), equal_nan=True))


def _refilled(shapes: PyTree, saved: dict[str, Any], arrays: dict[str, np.ndarray]) -> PyTree:
    """The saved results in the program's own containers; `None` if they do not fit those."""
    wanted = dict(named_leaves(shapes, ""))
    found = {path: unpack(entry, arrays) for path, entry in saved.items()}
    if not all(path in found and found[path].shape[2:] == x.shape for path, x in wanted.items()):
        return None
    return jax.tree.unflatten(jax.tree.structure(shapes), [found[path] for path in wanted])


def _checksums(tree: PyTree) -> list[int]:
    """Of its arrays. Objects and bytes, like any text in `args`, show in the digest instead."""
    arrays = filter(is_array, jax.tree.leaves(tree))
    return [_checksum(x) for x in arrays if x.dtype.type not in (np.object_, np.bytes_)]


def _checksum(x: Any) -> int:
    return Checksum().add(x).whole


def _settings(points: list[Settings]) -> str:
    """To twelve digits, since the last bits of a draw depend on SciPy's version."""
    return _hash([sorted((k, describe(x, 12)) for k, x in p.items()) for p in points])


def _traced_by() -> str:
    device = jax.default_device.value or jax.local_devices()[0]
    return (
        f"the jaxgd with source {_source()}, JAX {jax.__version__} and optax {optax.__version__} "
        f"on {getattr(device, 'device_kind', device)}"
    )


@functools.cache
def _source() -> str:
    """A digest covers jaxgd's own loops, which can change with no new version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _hash([zlib.crc32(file.read_bytes()) for file in files])


def _hash(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=6).hexdigest()
