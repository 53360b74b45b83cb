"""One rule's part of a study's checkpoint: a file for each finished group of runs."""

import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NotRequired, TypedDict, cast

import jax
import numpy as np

from jaxgd._core import storage
from jaxgd._core.encoding import Entry, pack, unpack
from jaxgd._core.result import Result
from jaxgd._core.trees import named_leaves
from jaxgd._jax.digest import Digest
from jaxgd._studies import identity
from jaxgd._studies.checkpoint import KIND, VERSION, StudyCheckpoint, folder_name
from jaxgd._studies.groups import Cell, Group
from jaxgd._studies.identity import hash_of_points, names_of_points, short_hash
from jaxgd._studies.program import StudyProgram, Tracer
from jaxgd._studies.run import Place
from jaxgd._studies.search import Search

_METRICS = ".history.metrics"


class _GroupDescription(TypedDict):
    """jaxgd 0.2 wrote none of the entries that are not required."""

    rule: str
    settings: str  # a hash of all the points of the search
    points: NotRequired[dict[str, str]]  # by its number in `places`, the name of each point
    traced: NotRequired[list[str]]  # the settings that were inputs of the program
    told_steps: NotRequired[bool]
    traced_by: str
    digest: str
    starts: dict[str, list[int]]  # checksums, by seed, and by point if that sets the start
    places: list[list[int]]  # for each run: point, seed, row, column
    seconds: float
    compile_seconds: float
    results: dict[str, Entry]  # by the path of each leaf


class _GroupFile(NamedTuple):
    description: _GroupDescription
    arrays: dict[str, np.ndarray]


class SavedGroup(NamedTuple):
    """Saved runs that a program serves. They are `inherited` if a smaller search made them."""

    program: StudyProgram
    group: Group
    inherited: bool


class RuleFolder:
    """The saved groups of one rule. Those of a shorter `length` have a subfolder of their own."""

    def __init__(self, checkpoint: StudyCheckpoint, search: Search, length: int | None) -> None:
        self._checkpoint, self._search = checkpoint, search
        self._rule_path = checkpoint.path / folder_name(search.name)
        self._path = self._rule_path / f"steps-{length}" if length else self._rule_path
        self._settings, self._names = hash_of_points(search.points), names_of_points(search.points)
        self._numbers = {name: i for i, name in enumerate(self._names)}
        self._earlier_names: dict[str, list[str]] = {}  # by the hash of a search of jaxgd 0.2
        self._digests: dict[int, Digest] = {}  # by the `id` of a program

    def add(self, program: StudyProgram, group: Group) -> None:
        """Save a finished group."""
        arrays: dict[str, np.ndarray] = {}
        description = _GroupDescription(
            rule=self._search.name,
            settings=self._settings,
            points={str(cell.point): self._names[cell.point] for cell in group.places},
            traced=list(program.numbers),
            told_steps=self._search.takes_steps,
            traced_by=identity.traced_by(),
            digest=self._digest(program).text,
            starts=self._start_checksums(program, group.places),
            places=[[*cell, *place] for cell, place in group.places.items()],
            seconds=group.seconds,
            compile_seconds=group.compile_seconds,
            results={path: pack(x, arrays) for path, x in named_leaves(group.results, "")},
        )
        self._path.mkdir(parents=True, exist_ok=True)
        name = short_hash([(self._names[cell.point], cell.seed) for cell in group.places])
        file = self._path / f"group-{name}.safetensors"
        storage.write(file, KIND, VERSION, dict(description), arrays)

    def groups(self, programs: list[StudyProgram]) -> Iterator[SavedGroup]:
        """The saved runs that these programs serve. A rule that has changed is refused."""
        in_doubt: dict[int, list[Group]] = {}  # by program, those for which no digest can vouch
        for file in self._files():
            saved = file.description
            all_places = self._places(saved)
            for i, program in enumerate(programs):
                if places := _served(program, all_places):
                    self._check_steps(program, saved)
                    is_proven = self._check_code(program, saved, places)
                    results = self._results(program, file)
                    group = Group(places, results, saved["seconds"], saved["compile_seconds"])
                    if not is_proven:
                        in_doubt.setdefault(i, []).append(group)
                    yield SavedGroup(program, group, saved["settings"] != self._settings)
        for i, groups in in_doubt.items():
            if not identity.begins_alike(programs[i], self._checkpoint.problem.tables, groups):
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

    def _check_steps(self, program: StudyProgram, saved: _GroupDescription) -> None:
        """Refuse the runs in which jaxgd 0.2 made a rule for other `steps` than the run had."""
        if "told_steps" in saved:
            return
        point, problem = self._search.points[program.points[0]], self._checkpoint.problem
        if "steps" not in point:
            if (default := self._search.default_steps) not in (None, repr(program.steps)):
                raise self._refusal(
                    f"it was made with its default steps={default}, and is now given "
                    f"{program.steps}, which functools.partial(..., steps={default}) would prevent"
                )
        elif program.steps != problem.budget:
            raise self._refusal(
                f"its setting steps={program.steps} now sets the length of a run too, which a "
                "parameter with another name would not"
            )

    def _places(self, saved: _GroupDescription) -> dict[Cell, Place]:
        """A saved group's places, with its points numbered as the search numbers them now."""
        places = {Cell(point, seed): Place(i, j) for point, seed, i, j in saved["places"]}
        if saved["settings"] == self._settings:
            return places
        renumbered: dict[Cell, Place] = {}
        for cell, place in places.items():
            number = self._numbers.get(self._name_in(saved, cell.point))
            if number is None:
                raise self._refusal("its settings or its trials leave out a setting that was run")
            renumbered.setdefault(Cell(number, cell.seed), place)
        return renumbered

    def _name_in(self, saved: _GroupDescription, point: int) -> str:
        """The name of a saved group's point. It is empty if this search cannot have drawn it."""
        if "points" in saved:
            return saved["points"][str(point)]
        settings = saved["settings"]
        if settings not in self._earlier_names:
            matches = (x for x in self._search.earlier_points() if hash_of_points(x) == settings)
            self._earlier_names[settings] = [names_of_points([x])[0] for x in next(matches, [])]
        return self._earlier_names[settings][point] if self._earlier_names[settings] else ""

    def _check_code(
        self, program: StudyProgram, saved: _GroupDescription, places: dict[Cell, Place]
    ) -> bool:
        """Refuse a group that other code or starts made. Return whether that is ruled out."""
        if not self._checkpoint.can_compare(saved["traced_by"]):
            return False
        digest = self._digest(program)
        if saved["digest"] != digest.text and not self._was_traced_apart(program, saved, places):
            raise self._refusal("it has other code or constants")
        if not self._start_checksums(program, places).items() <= saved["starts"].items():
            raise self._refusal("it ran from another start")
        if digest.calls_host:
            self._checkpoint.warn(
                f"cannot see the Python in the callbacks of {self._search.name!r} or its problem"
            )
        return self._checkpoint.knows_problem and not digest.calls_host

    def _was_traced_apart(
        self, program: StudyProgram, saved: _GroupDescription, places: dict[Cell, Place]
    ) -> bool:
        """Whether the digests differ only because more trials have made a constant vary."""
        if saved["traced"] == list(program.numbers):
            return False
        problem, point = self._checkpoint.problem, next(iter(places)).point
        try:
            as_then = Tracer(problem, self._search, program.starts).trace([point], saved["traced"])
        except Exception:  # it could be traced so then, so its code has changed
            return False
        return identity.digest_of(as_then, problem.tables).text == saved["digest"]

    def _start_checksums(
        self, program: StudyProgram, cells: Iterable[Cell]
    ) -> dict[str, list[int]]:
        """The checksums of the starts of these runs."""
        search, starts = self._search, {}
        for point, seed in cells:
            is_shared = search.routes.start.isdisjoint(search.points[point])
            key = str(seed) if is_shared else f"{seed} {self._names[point]}"
            starts[key] = program.starts[point].params[seed]
        return {key: identity.checksums(params) for key, params in starts.items()}

    def _results(self, program: StudyProgram, file: _GroupFile) -> Result:
        """The saved results, in the containers that the program's own have."""
        entries, leaves = file.description["results"], []
        group_shape = unpack(entries[".value"], file.arrays).shape
        for path, like in named_leaves(program.run.out_shape, ""):
            leaf = unpack(entries[path], file.arrays) if path in entries else None
            if leaf is None and path.startswith(_METRICS) and "points" not in file.description:
                # jaxgd 0.2 kept no hyperparameters, and so no metrics under "aux".
                entry = entries.get(path.replace(f"{_METRICS}['aux']", _METRICS))
                unknown = np.full(group_shape + like.shape, np.nan)
                leaf = unknown if entry is None else unpack(entry, file.arrays)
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
            f"Give it a new name, or delete {self._rule_path} to run it again."
        )


def _served(program: StudyProgram, places: dict[Cell, Place]) -> dict[Cell, Place]:
    """The places of the runs that are of this program. A test seed that was dropped is of none."""
    seeds, points = program.seeds, program.starts
    return {x: place for x, place in places.items() if x.point in points and x.seed in seeds}
