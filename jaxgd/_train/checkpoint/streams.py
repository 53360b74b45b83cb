"""Read from a checkpoint of any format where its run's iterable was."""

from typing import Any

from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.data.position import Bookmark, Position
from jaxgd._train.data.stream import SavedStream
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.lockstep import Lockstep


def saved_stream(
    saved: Checkpoint, lockstep: Lockstep, repeats: bool, is_forced: bool
) -> SavedStream:
    """This process's part of what `saved` says of the iterable, which `repeats` or has one pass."""
    description = saved.description
    positions = [_position(x, description, repeats) for x in saved.loaders or [None]]
    position = positions[lockstep.rank % len(positions)]
    if len(positions) != lockstep.size and any(x.bookmark != position.bookmark for x in positions):
        if not is_forced:
            raise ValueError(
                f"the checkpoint holds different loader states for {len(positions)} processes, and "
                f'this run has {lockstep.size}. Pass resume="force" to go on with the loaders as '
                "they are given."
            )
        number = description["epoch"] if repeats else 0
        position = Position(number, bookmark=Bookmark([], number), is_from_0_2=position.is_from_0_2)
    return SavedStream(
        position,
        step=description["step"],
        is_between_passes=repeats and description["epoch"] > position.number,
        first_batch=description["first_batch"] if position.bookmark else None,
    )


def _position(
    stored: dict[str, Any] | list[Any] | None, description: dict[str, Any], repeats: bool
) -> Position:
    """Before format 3 there was a loader's state after the last batch, or else only a checksum."""
    if isinstance(stored, dict):
        return Position.from_json(stored)
    number = description["epoch"] if repeats else 0
    used = description["step"] - (description["epoch_start"] if repeats else 0)
    if stored:
        bookmark = Bookmark(stored, number if used else number - 1)
        return Position(number, used, bookmark=bookmark, is_from_0_2=True)
    summed, checksum = description.get("batches") or (0, 0)
    return Position(number, used, summed=summed, checksum=Checksum(checksum), is_from_0_2=True)
