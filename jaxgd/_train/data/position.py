"""Where an iterable is after a batch, and how a checkpoint holds that."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxgd._core.shards import is_split_among_processes
from jaxgd._train.data.loader_parts import RandomStates
from jaxgd._train.data.loader_state import Json, decoded, encoded
from jaxgd._train.data.values import run_dtype
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.lockstep import Lockstep

_FINGERPRINT_BYTES = 2**16

# For each leaf of a batch, a CRC of its first rows, or `None` if other processes hold some of it.
# A leaf on a device stands for its own CRC until that is needed, to spare a transfer.
Fingerprint: TypeAlias = Sequence[int | jax.Array | None]


def fingerprint(leaves: Sequence[np.ndarray | jax.Array]) -> Fingerprint:
    """A cheap mark by which to know a batch again."""
    return [x if isinstance(x, jax.Array) else _crc(x) for x in leaves]


def crcs(batch: Fingerprint) -> list[int | None]:
    """A fingerprint with every CRC computed."""
    return [_crc(x) if isinstance(x, jax.Array) else x for x in batch]


def _crc(x: np.ndarray | jax.Array) -> int | None:
    if is_split_among_processes(x):
        return None
    dtype, values = run_dtype(x), np.asarray(x)
    rows = max(1, _FINGERPRINT_BYTES // max(1, values[0].size * dtype.itemsize))
    return zlib.crc32(np.asarray(values[:rows], dtype).tobytes())


class Bookmark(NamedTuple):
    """A loader's own state, taken during the pass of this `number`.

    `state` has the encoded state as its one item, or is empty for a loader as it was given.
    """

    state: list[Json]
    number: int


class Position(NamedTuple):
    """Where an iterable is after a batch: enough to get there again, and to know that it has.

    Attributes:
        number: Of the pass, from 0.
        used: The batches read in this pass.
        first, last: The fingerprints of the first and the last of those, or empty if unknown.
        start: For a loader with a state, where the pass begins.
        bookmark: For such a loader, a state from shortly before the last batch.
        since_bookmark: The batches read after `bookmark`.
        random: For any other, the random generators that had moved when the pass began.
        summed: For any other, the batches of the first pass in `checksum`, plus one for its end.
        checksum: Of those batches.
        is_from_0_2: Whether the run was begun by jaxgd 0.2 or earlier, which set no epochs.
    """

    number: int = 0
    used: int = 0
    first: Fingerprint = ()
    last: Fingerprint = ()
    start: Bookmark | None = None
    bookmark: Bookmark | None = None
    since_bookmark: int = 0
    random: RandomStates | None = None
    summed: int = 0
    checksum: Checksum = Checksum()
    is_from_0_2: bool = False

    def to_json(self, lockstep: Lockstep) -> dict[str, Any]:
        """This process's position, for a checkpoint. Every process must ask."""
        return self._asdict() | {
            "first": crcs(self.first),
            "last": crcs(self.last),
            "random": encoded(self.random),
            "checksum": self.checksum.total(lockstep),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Position":
        """The inverse of `to_json`."""
        marks = {name: stored[name] and Bookmark(*stored[name]) for name in ("start", "bookmark")}
        rest = {"random": decoded(stored["random"]), "checksum": Checksum(stored["checksum"])}
        fields: dict[str, Any] = stored | marks | rest
        return cls(**fields)
