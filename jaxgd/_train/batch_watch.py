"""What an eager run notes of the blocks that pass: their rows, and how many shapes they have."""

import warnings
from collections.abc import Iterator

import numpy as np

from jaxgd._train.data.block import Block, batch_sizes
from jaxgd._train.stepper import BatchShapes

MANY_SHAPES = 10  # more than a few lengths to pad to, with an epoch's short batch


class RowCounter:
    """Counts the rows that the steps since `first_step` have had."""

    def __init__(self, first_step: int) -> None:
        # The count is known at these steps, and grows evenly between them.
        self._steps, self._rows = [np.array([first_step])], [np.zeros(1)]

    def counting(self, blocks: Iterator[Block | None]) -> Iterator[Block | None]:
        """The same blocks, each counted as it passes."""
        for block in blocks:
            if block is not None and block.count:
                self._add(block)
            yield block

    def _add(self, block: Block) -> None:
        if block.tail:
            steps = block.first + 1 + np.arange(block.count)
            rows = np.cumsum(batch_sizes(block, block.first, block.count), dtype=float)
        else:
            steps, rows = np.array([block.end]), np.array([block.count * block.size], float)
        self._steps.append(steps)
        self._rows.append(self._rows[-1][-1] + rows)

    def rows_at(self, steps: np.ndarray) -> np.ndarray:
        """The count after each of these steps."""
        return np.interp(steps, np.concatenate(self._steps), np.concatenate(self._rows))

    def forget_before(self, step: int) -> None:
        """Free what is needed only for earlier steps."""
        while len(self._steps) > 1 and self._steps[1][0] <= step:
            del self._steps[0], self._rows[0]


def warning_of_many_shapes(blocks: Iterator[Block | None]) -> Iterator[Block | None]:
    """The same blocks, with one warning if an iterable's batches keep changing shape."""
    seen: dict[BatchShapes, None] = {}
    for block in blocks:
        if block is not None and block.count and block.epoch_steps is None:
            seen[block.batches.shapes(block.size)] = None
        if len(seen) == MANY_SHAPES:
            warnings.warn(_many_shapes(list(seen)), RuntimeWarning, stacklevel=2)
        yield block
        if len(seen) == MANY_SHAPES:
            break
    yield from blocks


def _many_shapes(batches: list[BatchShapes]) -> str:
    most_varied = max((dict.fromkeys(x) for x in zip(*batches, strict=True)), key=len)
    examples = ", ".join(str(x.shape) for x in list(most_varied)[:3])
    return (
        f"The batches have had {len(batches)} different shapes so far, such as {examples}, and "
        "the step is compiled again for each new one. Pad them to one shape or a few, such as "
        "lengths that are powers of two, and mask the padding in the loss."
    )
