"""A study's folder: a file that says what the problem is, and one for each finished group."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict, cast

import jax
import numpy as np

from jaxgd._core import storage
from jaxgd._core.encoding import Entry, pack, unpack
from jaxgd._core.result import Result
from jaxgd._core.trees import named_leaves
from jaxgd._jax.digest import Digest
from jaxgd._studies import identity
from jaxgd._studies.groups import Cell, Group
from jaxgd._studies.identity import ProblemIdentity, hash_of_points, short_hash
from jaxgd._studies.plan import StudyPlan
from jaxgd._studies.program import StudyProgram
from jaxgd._studies.run import Place
from jaxgd._studies.search import Search
from jaxgd._train import CheckpointFolder, Lockstep

KIND = "study checkpoint"
VERSION = 1
PROBLEM_FILE = "problem.safetensors"


class _GroupDescription(TypedDict):
    rule: str
    settings: str  # a hash of all the points of the search
    told_steps: NotRequired[bool]  # jaxgd 0.2 lacks it
    traced_by: str
    digest: str
    starts: dict[str, list[int]]  # checksums, by seed
    places: list[list[int]]  # for each run: point, seed, row, column
    seconds: float
    compile_seconds: float
    results: dict[str, Entry]  # by the path of each leaf


class _GroupFile(NamedTuple):
    description: _GroupDescription
    arrays: dict[str, np.ndarray]


@contextlib.contextmanager
def locked(path: str | os.PathLike[str] | None) -> Iterator[Path | None]:
    """Make the folder, and keep other runs out of it. With no path, do nothing."""
    if path is None:
        yield None
        return
    with CheckpointFolder(storage.local_path("checkpoint", path), Lockstep(None)) as folder:
        yield folder.path


def folder_name(name: str) -> str:
    """A name that any file system takes, and that differs even if only case or punctuation does."""
    letters = re.sub(r"[^A-Za-z0-9]+", "-", name)[:40].strip("-")
    return f"{letters}_{short_hash(name)}"


class StudyCheckpoint:
    """The folder of one problem's runs, which must be `locked`.

    Opening it refuses a folder that holds another problem's runs. `plain` is the problem's
    `plain_program`.
    """

    def __init__(self, path: Path, plan: StudyPlan, plain: StudyProgram) -> None:
        self.path, self.problem = path, plan.problem
        self._warned: set[str] = set()
        path.mkdir(exist_ok=True)
        for leftover in path.glob("*/.group-*.partial"):
            leftover.unlink()
        mine = identity.identity_of(plan, identity.digest_of(plain, self.problem.tables))
        file = path / PROBLEM_FILE
        # A folder in which nothing was finished is free to be used for a mended problem.
        if not any(path.glob("*/group-*.safetensors")):
            storage.write(file, KIND, VERSION, dict(mine), {})
        self.knows_problem = file.exists()
        if self.knows_problem:
            self._check_problem(mine, _read_problem(file))
        else:
            self.warn(f"has lost {file.name}, which says what the problem and its data are")

    def _check_problem(self, mine: ProblemIdentity, saved: ProblemIdentity) -> None:
        changes = identity.changed_facts(mine, saved)
        if not changes and self.can_compare(saved["traced_by"]):
            changes = identity.changed_code(mine, saved)
        if changes:
            raise ValueError(
                f"checkpoint {self.path} holds the runs of another problem: {'; '.join(changes)}. "
                "Choose another folder, or empty this one."
            )

    def can_compare(self, traced_by: str) -> bool:
        """Whether digests and starts that were saved so can be compared. If not, it warns."""
        if traced_by == identity.traced_by():
            return True
        self.warn(f"was saved by {traced_by}")
        return False

    def warn(self, cause: str) -> None:
        """Say, once for each cause, that the saved runs cannot be checked in full."""
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(
                f"checkpoint {self.path} {cause}. It resumes with no check but that a saved run "
                f"of each rule takes the same first {identity.REPLAYED_STEPS} steps again.",
                RuntimeWarning,
                stacklevel=2,
            )


class RuleFolder:
    """The saved groups of one rule, whose runs are those of `programs`."""

    def __init__(
        self, checkpoint: StudyCheckpoint, search: Search, programs: list[StudyProgram]
    ) -> None:
        self._checkpoint, self._search, self._programs = checkpoint, search, programs
        self._path = checkpoint.path / folder_name(search.name)
        self._settings = hash_of_points(search.points)
        self._digests: dict[int, Digest] = {}  # by the `id` of one of the programs

    def add(self, program: StudyProgram, group: Group) -> None:
        """Save a finished group."""
        arrays: dict[str, np.ndarray] = {}
        description = _GroupDescription(
            rule=self._search.name,
            settings=self._settings,
            told_steps=self._search.takes_steps,
            traced_by=identity.traced_by(),
            digest=self._digest(program).text,
            starts=_start_checksums(program, (cell.seed for cell in group.places)),
            places=[[*cell, *place] for cell, place in group.places.items()],
            seconds=group.seconds,
            compile_seconds=group.compile_seconds,
            results={path: pack(x, arrays) for path, x in named_leaves(group.results, "")},
        )
        self._path.mkdir(exist_ok=True)
        name = f"group-{short_hash(list(map(tuple, group.places)))}.safetensors"
        storage.write(self._path / name, KIND, VERSION, dict(description), arrays)

    def groups(self) -> Iterator[tuple[StudyProgram, Group]]:
        """The saved groups, each with its program. A rule that has changed is refused."""
        in_doubt: dict[int, list[Group]] = {}  # by program, those for which no digest can vouch
        for file in self._files():
            saved = file.description
            self._check_steps(saved)
            places = self._places(saved)
            for i, program in enumerate(self._programs):
                if _serves(program, places):
                    is_proven = self._check_code(program, saved)
                    results = self._results(program, file)
                    group = Group(places, results, saved["seconds"], saved["compile_seconds"])
                    if not is_proven:
                        in_doubt.setdefault(i, []).append(group)
                    yield program, group
        tables = self._checkpoint.problem.tables
        for i, groups in in_doubt.items():
            if not identity.begins_alike(self._programs[i], tables, groups):
                raise self._refusal("it or the problem now gives other values")

    def _files(self) -> Iterator[_GroupFile]:
        """The files that are whole. The others are set aside, with a warning."""
        for path in sorted(self._path.glob("group-*.safetensors")):
            try:
                _, description, arrays = storage.read(path, {KIND: VERSION})
            except storage.DamagedFileError as error:
                warnings.warn(f"{error}. Its runs are made again.", RuntimeWarning, stacklevel=2)
                path.replace(path.with_suffix(".damaged"))
            else:
                yield _GroupFile(cast(_GroupDescription, description), arrays)

    def _check_steps(self, saved: _GroupDescription) -> None:
        """Refuse the runs that jaxgd 0.2 made with the default `steps` of a rule's function."""
        default, budget = self._search.default_steps, self._checkpoint.problem.budget
        if "told_steps" not in saved and default not in (None, repr(budget)):
            raise self._refusal(
                f"it was made with its default steps={default}, and is now given {budget}, "
                f"which functools.partial(..., steps={default}) would prevent"
            )

    def _places(self, saved: _GroupDescription) -> dict[Cell, Place]:
        """A saved group's places, with its points numbered as the search numbers them now."""
        places = {Cell(point, seed): Place(i, j) for point, seed, i, j in saved["places"]}
        if saved["settings"] == self._settings:
            return places
        search = self._search
        earlier = search.earlier_points() if search.earlier_points else []
        if saved["settings"] != hash_of_points(earlier):
            raise self._refusal("its settings or its trials differ")
        return {
            Cell(search.points.index(earlier[cell.point]), cell.seed): place
            for cell, place in places.items()
            if earlier[cell.point] in search.points
        }

    def _check_code(self, program: StudyProgram, saved: _GroupDescription) -> bool:
        """Refuse a group that other code or starts made. Return whether that is ruled out."""
        if not self._checkpoint.can_compare(saved["traced_by"]):
            return False
        digest = self._digest(program)
        if saved["digest"] != digest.text:
            raise self._refusal("it has other code or constants")
        starts = _start_checksums(program, map(int, saved["starts"]))
        if not starts.items() <= saved["starts"].items():
            raise self._refusal("it ran from another start")
        if digest.calls_host:
            self._checkpoint.warn(
                f"cannot see the Python in the callbacks of {self._search.name!r} or its problem"
            )
        return self._checkpoint.knows_problem and not digest.calls_host

    def _results(self, program: StudyProgram, file: _GroupFile) -> Result:
        """The saved results, in the containers that the program's own have."""
        entries, leaves = file.description["results"], []
        for path, like in named_leaves(program.run.out_shape, ""):
            leaf = unpack(entries[path], file.arrays) if path in entries else None
            if leaf is None or leaf.shape[2:] != like.shape:
                raise self._refusal("its results have another layout")
            leaves.append(leaf)
        return jax.tree.unflatten(jax.tree.structure(program.run.out_shape), leaves)

    def _digest(self, program: StudyProgram) -> Digest:
        if id(program) not in self._digests:
            tables = self._checkpoint.problem.tables
            self._digests[id(program)] = identity.digest_of(program, tables)
        return self._digests[id(program)]

    def _refusal(self, how: str) -> ValueError:
        return ValueError(
            f"the rule {self._search.name!r} is not the one in the checkpoint: {how}. "
            f"Give it a new name, or delete {self._path} to run it again."
        )


def _read_problem(file: Path) -> ProblemIdentity:
    try:
        _, description, _ = storage.read(file, {KIND: VERSION})
    except storage.DamagedFileError as error:
        raise storage.DamagedFileError(
            f"{error}. It says which problem the saved runs belong to. If the problem and its data "
            "have not changed, delete that file to resume with those runs. Otherwise, empty "
            f"{file.parent} or choose another folder."
        ) from None
    return cast(ProblemIdentity, description)


def _serves(program: StudyProgram, places: dict[Cell, Place]) -> bool:
    """Whether a group is of this program. That of a test seed that was dropped is of none."""
    first = next(iter(places), None)
    return bool(first and first.point in program.points and first.seed in program.starts.params)


def _start_checksums(program: StudyProgram, seeds: Iterable[int]) -> dict[str, list[int]]:
    """The checksums of the starts of those seeds that the program serves."""
    starts = program.starts.params
    return {str(x): identity.checksums(starts[x]) for x in dict.fromkeys(seeds) if x in starts}
