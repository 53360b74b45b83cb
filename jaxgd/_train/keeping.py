"""Keep a large array's values without a second copy in memory."""

import dataclasses
import tempfile
import weakref

import jax
import numpy as np

from jaxgd._core.trees import is_key
from jaxgd._train.devices.shards import Shards

_LARGE_BYTES = 2**20


def is_large(x: object) -> bool:
    """Whether `x` is an array of numbers that is worth the trouble."""
    return isinstance(x, jax.Array) and not is_key(x) and x.nbytes >= _LARGE_BYTES


def in_a_file(x: jax.Array) -> Shards:
    """A copy of this process's shards in nameless temporary files, which go when it does."""
    shards = Shards.of(x)
    try:
        parts = [part._replace(read=_Spilled(part.read()).read) for part in shards.parts]
    except OSError:  # a full disk must not end a run that did not ask for one
        return shards.on_host()
    return dataclasses.replace(shards, parts=parts)


class _Spilled:
    def __init__(self, values: np.ndarray) -> None:
        self._dtype, self._shape = values.dtype, values.shape
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        values.reshape(-1).view(np.uint8).tofile(self._file)

    def read(self) -> np.ndarray:
        return np.asarray(np.memmap(self._file, self._dtype, "r", shape=self._shape))
