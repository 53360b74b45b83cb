"""Bring a split array to the host a few megabytes at a time, also from other processes."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._core.shards import Region, Shards, is_split_among_processes
from jaxgd._core.trees import Array

PIECE_BYTES = 2**22


def pieces(x: Array) -> Iterator[np.ndarray]:
    """The numbers of `x` in row-major order. A PRNG key gives its data.

    If `x` is split among processes, each of them must take every piece.
    """
    shards, is_shared = Shards.of(x), is_split_among_processes(x)
    if len(shards.parts) == 1 and not is_shared:
        yield shards.parts[0].read()
        return
    # Each part leaves its device once, however many pieces it has a share in.
    own = [part for part in shards.parts if part.is_first or not is_shared]
    shards = dataclasses.replace(
        shards, parts=[part._replace(read=functools.cache(part.read)) for part in own]
    )
    for region in _regions(shards.shape, max(1, PIECE_BYTES // shards.dtype.itemsize)):
        piece = np.zeros([at.stop - at.start for at in region], shards.dtype)
        shards.read_into(piece, region)
        yield merged(piece, processes_of([x])) if is_shared else piece


def processes_of(arrays: Iterable[Array]) -> Mesh:
    """A mesh of one device from each process that has a part of these arrays."""
    devices = {at for x in arrays if isinstance(x, jax.Array) for at in x.devices()}
    first = {at.process_index: at for at in sorted(devices, key=lambda at: -at.id)}
    return Mesh(np.array([first[process] for process in sorted(first)]), ("processes",))


def merged(mine: np.ndarray, processes: Mesh) -> np.ndarray:
    """Each process's array laid over the others', of which at most one is not zero at any byte."""
    # Whole words keep every bit, and a length that is a power of two compiles few programs.
    words = np.zeros((1, 2 ** ((mine.nbytes - 1) // 4).bit_length()), np.uint32)
    words.view(np.uint8)[0, : mine.nbytes] = mine.ravel().view(np.uint8)
    with jax.set_mesh(None):
        by_process = NamedSharding(processes, PartitionSpec("processes"))
        shape = processes.size, words.size
        spread = jax.make_array_from_callback(shape, by_process, lambda _: words)
        total = jax.jit(_sum, out_shardings=NamedSharding(processes, PartitionSpec()))(spread)
    return np.asarray(total).view(np.uint8)[: mine.nbytes].view(mine.dtype).reshape(mine.shape)


def _sum(words: jax.Array) -> jax.Array:
    return jnp.sum(words, 0, dtype=words.dtype)


def _regions(shape: tuple[int, ...], most: int) -> Iterator[Region]:
    """Regions of at most so many numbers, which follow each other in row-major order."""
    if not math.prod(shape):
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    length, rest = most // math.prod(shape[axis + 1 :]), [slice(0, n) for n in shape[axis + 1 :]]
    for index in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], length):
            span = slice(start, min(start + length, shape[axis]))
            yield *(slice(i, i + 1) for i in index), span, *rest
