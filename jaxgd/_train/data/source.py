"""What a run needs from its data, whether that is arrays, a data set of rows or an iterable."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax

from jaxgd._train.data.block import Block
from jaxgd._train.data.position import Position
from jaxgd._train.data.table import Schema
from jaxgd._train.devices.checksums import Checksum


class Comparison(NamedTuple):
    """How a run differs from a saved one, by topic, and what could not be compared, in words."""

    differences: dict[str, str]
    unchecked: list[str]


class Source(Protocol):
    """Gives a run its minibatches, in blocks that one compiled loop steps through.

    Attributes:
        schema: How a batch's leaves become what the loss gets.
        batch_shapes: The leaves of a full batch, in the run's precision.
    """

    schema: Schema
    batch_shapes: tuple[jax.ShapeDtypeStruct, ...]

    def prepare(self) -> None:
        """Check and move what can be before the first step. It runs while the loss is traced."""

    def blocks(self, step: int, stop: int, epoch: int = 0, epoch_start: int = 0) -> Iterator[Block]:
        """The batches of the steps from `step` up to `stop`.

        A source whose epochs have no known length is told that `epoch` began at step `epoch_start`.
        """

    def one_pass(self) -> Iterator[Block]:
        """Every row once, for a validation. Within a block, all batches have one size."""

    def in_background(self, steps: int) -> bool:
        """Whether a second thread should read the blocks of a run of this many steps."""

    def facts(self) -> dict[str, Any]:
        """The shapes and settings that a resumed run must share, as JSON."""

    def checksums(self) -> tuple[dict[str, Checksum], list[str]]:
        """Checksums that a resumed run must share, by path, and words for what they leave out."""

    def resume(self) -> tuple[Position | None, Comparison]:
        """Move to where the saved run was, and say how the batches on the way differed from its.

        There is no position if a step's number is enough to find its batch.
        """
