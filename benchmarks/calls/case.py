"""What a case is, and the helpers that all cases share."""

import dataclasses
import functools
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Peer, installed


@dataclasses.dataclass(frozen=True)
class Contest:
    """Our call and its peer's at one size. `agree(ours, theirs)` checks them, and is not timed."""

    ours: Callable[[], Any]
    peer: Peer | None = None
    agree: Callable[[Any, Any], bool] | None = None


@dataclasses.dataclass(frozen=True)
class Case:
    """One line of the table. Each public name that it times is a word of its `name`.

    `prepare(size)` makes the data, and is called with `size` and with ten times that.
    """

    name: str
    size: int
    unit: str
    prepare: Callable[[int], Contest]


def from_module(module: str, run: Callable[[Any], Any]) -> Peer:
    """The peer `run(module)`. The module is imported now, so that its import is not timed."""
    package = module.partition(".")[0]
    if not installed(package):
        return Peer(package, None)
    return Peer(package, functools.partial(run, importlib.import_module(module)))


def close(ours: Any, theirs: Any, share: float = 1e-4) -> bool:
    """Whether no entry differs by more than a share of the largest one."""
    ours, theirs = np.ravel(ours), np.ravel(theirs)
    return ours.shape == theirs.shape and np.abs(ours - theirs).max() <= share * np.abs(ours).max()


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="jaxgd-calls-")


def new_folder() -> Path:
    """An empty folder, which is removed when the process ends."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))
