"""Ways to keep a point for later: in memory, in a file, or as the steps that lead to it."""

import dataclasses
import tempfile
import weakref
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxgd._core.shards import Shards
from jaxgd._core.trees import is_key
from jaxgd._train.data.block import Block
from jaxgd._train.state import Point
from jaxgd._train.stepper import Stepper

_LARGE_BYTES = 2**20


def is_large(x: object) -> bool:
    """Whether `x` is an array of numbers that is worth the trouble."""
    return isinstance(x, jax.Array) and not is_key(x) and x.nbytes >= _LARGE_BYTES


def in_memory(x: jax.Array) -> Shards:
    """A copy of this process's shards on the host."""
    return Shards.of(x).on_host()


def in_a_file(x: jax.Array) -> Shards:
    """The same, but for a large array in nameless temporary files, which go when the copy does."""
    if not is_large(x):
        return in_memory(x)
    shards = Shards.of(x)
    try:
        parts = [part._replace(read=_Spilled(part.read()).read) for part in shards.parts]
    except OSError:  # a full disk must not end a run that did not ask for one
        return in_memory(x)
    return dataclasses.replace(shards, parts=parts, is_copy=True)


class _Spilled:
    def __init__(self, values: np.ndarray) -> None:
        self._dtype, self._shape = values.dtype, values.shape
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        values.reshape(-1).view(np.uint8).tofile(self._file)

    def read(self) -> np.ndarray:
        return np.asarray(np.memmap(self._file, self._dtype, "r", shape=self._shape))


def point_from_scratch(
    stepper: Stepper, reread: Callable[[int, int], Iterator[Block]], start: int, more: int
) -> Point[jax.Array]:
    """The point after `start + more` steps, by taking them all again."""
    state, stop = stepper.first_state(), start + more
    for block in reread(0, stop):
        step = block.first
        while step < block.end:
            first, step = step, stepper.reach(block, step, block.end)
            state, report = stepper.advance(state, block, first, step, stop)
            report.failed_at.block_until_ready()  # or blocks would pile up
    return stepper.point(state)
