"""A study's folder: a file that says what the problem is, and a subfolder for each rule."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from jaxgd._core import storage
from jaxgd._studies import identity
from jaxgd._studies.identity import ProblemIdentity, short_hash
from jaxgd._studies.plan import StudyPlan
from jaxgd._studies.program import PlainProblem
from jaxgd._train import CheckpointFolder, Lockstep

KIND = "study checkpoint"
VERSION = 1
PROBLEM_FILE = "problem.safetensors"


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

    Opening it refuses a folder that holds another problem's runs.
    """

    def __init__(self, path: Path, plan: StudyPlan, plain: PlainProblem) -> None:
        self.path, self.problem = path, plan.problem
        self._warned: set[str] = set()
        path.mkdir(exist_ok=True)
        for leftover in path.rglob(".group-*.partial"):
            leftover.unlink()
        mine = identity.identity_of(plan, plain)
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
