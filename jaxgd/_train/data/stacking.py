"""Join a stream's batches of equal shape into a block, on the host or where they already are."""

import dataclasses
import itertools
import time
from collections.abc import Iterator

import jax
import numpy as np

from jaxgd._core.shards import empty_aligned
from jaxgd._train.data import block as blocks
from jaxgd._train.data.block import Batches, Block
from jaxgd._train.data.device_stack import DeviceStack
from jaxgd._train.data.prefetch import in_parts
from jaxgd._train.data.sparse import SparseRows
from jaxgd._train.data.table import Table
from jaxgd._train.data.values import Leaf, check_values
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.placement import Placement


def ready_to_stack(x: Leaf, placement: Placement) -> np.ndarray | jax.Array:
    """A batch's leaf in NumPy, unless the host could read it only by a transfer."""
    if isinstance(x, SparseRows):
        rows = x.shape[0]
        return x.pack(np.arange(rows)[None], np.array([rows]), capacity=1)[0]
    return x if blocks.is_off_host(x, placement) else np.asarray(x)


def check_before_stacking(table: Table, placement: Placement, allow_nan: bool) -> None:
    """Check a batch's values, but leave it to `stacked` to look for NaN on the devices."""
    for path, x in zip(table.paths, table.leaves, strict=True):
        check_values(path, x, allow_nan or blocks.is_off_host(x, placement))


def stacked(
    tables: Iterator[Table], step: int, placement: Placement, allow_nan: bool
) -> Iterator[Block]:
    """Blocks of the batches of the steps from `step` on. Those before an error still count."""
    errors = []

    def until_error() -> Iterator[Table]:
        try:
            yield from tables
        except Exception as error:
            errors.append(error)

    for _, alike in itertools.groupby(until_error(), _kinds):
        while (head := next(alike, None)) is not None:
            is_on_device = any(isinstance(x, jax.Array) for x in head.leaves)
            stack = DeviceStack(head, placement) if is_on_device else _HostStack(head, placement)
            block = _block(stack, head, alike, step, placement)  # noqa: B031
            if isinstance(stack, DeviceStack) and not allow_nan:
                count = stack.count_before_nan()
                if count < block.count:
                    if count:
                        yield _shortened(block, count)
                    stack.table(count).check_values(allow_nan)
            step = block.end
            yield block
    if errors:
        raise errors.pop()


def _block(
    stack: "DeviceStack | _HostStack",
    head: Table,
    rest: Iterator[Table],
    first: int,
    placement: Placement,
) -> Block:
    """A block of `head`, and as much of the `rest` as there is room and time for."""
    deadline = time.perf_counter() + (np.inf if placement.spans_processes else blocks.FILL_SECONDS)
    positions, checksums = [], []
    for table in itertools.chain([head], rest):
        stack.add(table)
        positions.append(table.position)
        if placement.spans_processes:
            on_host = (x for x in table.leaves if isinstance(x, np.ndarray))
            checksums.append(Checksum().add_rows(on_host).whole)
        if stack.count == stack.capacity or time.perf_counter() > deadline:
            break
    return Block(
        stack.send(), first, stack.count, head.rows, checksums=checksums, positions=positions
    )


def _shortened(block: Block, count: int) -> Block:
    checksums, positions = block.checksums[:count], block.positions[:count]
    return dataclasses.replace(block, count=count, checksums=checksums, positions=positions)


class _HostStack:
    """Batches like `head` in NumPy. Each is copied at once, as its buffer may be reused."""

    def __init__(self, head: Table, placement: Placement) -> None:
        self.count = 0
        self.capacity = blocks.streamed_block_steps(head.rows * head.row_bytes, placement)
        self._placement, self._width = placement, placement.padded(head.rows)
        shapes = head.batch_shapes(self._width)
        self._leaves = [empty_aligned((self.capacity, *x.shape), x.dtype) for x in shapes]

    def add(self, table: Table) -> None:
        for stack, x in zip(self._leaves, table.leaves, strict=True):
            self._copy(x, stack[self.count])
        self.count += 1

    def send(self) -> Batches:
        def rows_of(at: slice) -> list[np.ndarray]:
            return [x[:, at] for x in self._leaves]

        return blocks.send_rows(self._placement, self._width, rows_of, self.count)

    def _copy(self, x: np.ndarray, out: np.ndarray) -> None:
        in_parts(lambda at: np.copyto(out[at], x[at], "unsafe"), len(x), x.nbytes, self._placement)
        if len(out) > len(x):
            out[len(x) :] = x[-1]


def _kinds(table: Table) -> list[object]:
    """What batches must share to be stacked."""
    return [(x.shape, x.dtype, getattr(x, "sharding", None)) for x in table.leaves]
