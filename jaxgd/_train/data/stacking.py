"""Join a stream's batches of equal shape into a block, on the host or where they already are."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._jax.launch import launch
from jaxgd._train.data import block as blocks
from jaxgd._train.data.block import Batches, Block
from jaxgd._train.data.prefetch import in_parts
from jaxgd._train.data.sparse import SparseRows
from jaxgd._train.data.table import Table, run_dtype
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.placement import Placement
from jaxgd._train.devices.shards import empty_aligned

_STEPS_ON_DEVICE = 16  # batches that are stacked there are each an input of a program


def ready_to_stack(x: Any, placement: Placement) -> Any:
    """A batch's leaf in NumPy, unless the host could read it only by a transfer."""
    if isinstance(x, SparseRows):
        return x.pack(np.arange(x.shape[0])[None], np.array([x.shape[0]]), 1)[0]
    return x if blocks.is_off_host(x, placement) else np.asarray(x)


def stacked(tables: Iterator[Table], step: int, placement: Placement) -> Iterator[Block]:
    """The batches of the steps from `step` on. Those before an error still count."""
    errors = []

    def until_error() -> Iterator[Table]:
        try:
            yield from tables
        except Exception as error:
            errors.append(error)

    for _, alike in itertools.groupby(until_error(), _kinds):
        for head in alike:
            yield (block := _block(head, alike, step, placement))  # noqa: B031
            step = block.end
    if errors:
        raise errors.pop()


def _block(head: Table, rest: Iterator[Table], first: int, placement: Placement) -> Block:
    """`head`, and as much of the `rest` as there is room and time for."""
    on_device = any(isinstance(x, jax.Array) for x in head.leaves)
    deadline = time.perf_counter() + (np.inf if placement.spans_processes else blocks.FILL_SECONDS)
    width = placement.padded(head.rows)
    slots = blocks.streamed_block_steps(head.rows * head.row_bytes, placement)
    if on_device:
        slots = min(slots, _STEPS_ON_DEVICE)
    stacks: list[Any] = [
        [] if on_device else empty_aligned((slots, *x.shape), x.dtype)
        for x in head.batch_shapes(width)
    ]
    positions, checksums = [], []
    for count, table in enumerate(itertools.chain([head], rest), 1):
        # A host batch is copied at once, as its buffer may be reused.
        for stack, x in zip(stacks, table.leaves, strict=True):
            if on_device:
                own = x if isinstance(x, jax.Array) else np.array(x, run_dtype(x))
                stack.append(placement.put(own))
            else:
                _copy(x, stack[count - 1], placement)
        positions.append(table.position)
        if placement.spans_processes:
            on_host = (x for x in table.leaves if isinstance(x, np.ndarray))
            checksums.append(Checksum().add_rows(on_host).whole)
        if count == slots or time.perf_counter() > deadline:
            break
    if on_device:
        filled = [x + x[-1:] * (slots - count) for x in stacks]  # for one compilation
        batches = Batches(launch(_stack_each, filled))
    else:
        batches = blocks.send_rows(placement, width, lambda at: [x[:, at] for x in stacks], count)
    return Block(batches, first, count, head.rows, checksums=checksums, positions=positions)


def _copy(x: np.ndarray, slot: np.ndarray, placement: Placement) -> None:
    in_parts(lambda at: np.copyto(slot[at], x[at], "unsafe"), len(x), x.nbytes, placement)
    if len(slot) > len(x):
        slot[len(x) :] = x[-1]


def _kinds(table: Table) -> list[Any]:
    return [(x.shape, x.dtype, getattr(x, "sharding", None)) for x in table.leaves]


def _stack_each(leaves: list[list[jax.Array]]) -> list[jax.Array]:
    return list(map(jnp.stack, leaves))
