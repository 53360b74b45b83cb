"""What the sources share whose rows can be read in any order."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxgd._train.data.block import Batches, Block
from jaxgd._train.data.order import Order
from jaxgd._train.data.permutation import Words
from jaxgd._train.data.position import Position
from jaxgd._train.data.source import Comparison
from jaxgd._train.devices.placement import Placement


class OrderedSource(abc.ABC):
    """A `Source` whose batches an `Order` picks, so that a step's number is all its position."""

    def __init__(
        self, order: Order, seed_words: Words, placement: Placement, capacity: int
    ) -> None:
        self.order, self._placement, self._capacity = order, placement, capacity
        self._words = np.asarray(seed_words)

    def blocks(self, step: int, stop: int, epoch: int = 0, epoch_start: int = 0) -> Iterator[Block]:
        return self._blocks(step, stop, self._capacity, self.order.size)

    def one_pass(self) -> Iterator[Block]:
        """An epoch in blocks of equal batches; the short batch is a block of its own."""
        order, full = self.order, self.order.rows // self.order.size
        yield from self._blocks(0, full, min(self._capacity, full), order.size)
        yield from self._blocks(full, order.epoch_steps, 1, order.short_size)

    def resume(self) -> tuple[Position | None, Comparison]:
        return None, Comparison({}, [])

    @abc.abstractmethod
    def _blocks(self, step: int, stop: int, capacity: int, size: int) -> Iterator[Block]:
        """Blocks with room for `capacity` batches of `size` rows, from `step` up to `stop`."""

    def _block(
        self, batches: Batches, first: int, count: int, size: int, checksums: Sequence[int]
    ) -> Block:
        tail, epoch_steps = self.order.tail, self.order.epoch_steps
        return Block(
            batches, first, count, size, tail=tail, epoch_steps=epoch_steps, checksums=checksums
        )

    def _facts(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, Any]:
        """The `facts` for whole data with leaves of these shapes."""
        return {
            "data's shape": [list(shape) for shape in shapes],
            "batch_size": self.order.batch_size,
            "sampling": self.order.sampling,
        }

    def _padded_indices(self, first: int, count: int) -> np.ndarray:
        """The row numbers of `count` steps, filled to a width that the devices share evenly."""
        indices, size = np.asarray(self.order.indices(self._words, first, count)), self.order.size
        spare = self._placement.padded(size) - size
        return np.pad(indices, ((0, 0), (0, spare)), mode="edge") if spare else indices
