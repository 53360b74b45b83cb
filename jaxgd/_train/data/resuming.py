"""Bring an iterable back to a saved position, and check by its batches that it is there."""

from jaxgd._train.data.cursor import Cursor
from jaxgd._train.data.position import Bookmark, Fingerprint, Position, crcs
from jaxgd._train.data.source import Comparison
from jaxgd._train.devices.lockstep import Lockstep

# Earlier epochs are read again in full up to this size, for which no batch counts as tiny.
REREAD_BYTES = 2**30
_LEAST_BATCH_BYTES = 2**16


def replay(
    cursor: Cursor, saved: Position, earlier_steps: int, batch_bytes: int, lockstep: Lockstep
) -> Comparison:
    """Read a loader with no state of its own from its beginning, where `cursor` is, up to `saved`.

    The first pass is compared batch by batch, and the last by the last batch that the run used.
    """
    differences, unchecked = _compare_first_pass(cursor, saved, lockstep)
    very_first = _here(cursor).first
    if saved.number > 0 and cursor.loader.repeats:
        in_full = earlier_steps * max(batch_bytes, _LEAST_BATCH_BYTES) <= REREAD_BYTES
        if in_full:
            cursor.skip()
        for _ in range(1, saved.number):
            cursor.open_next()
            cursor.skip(None if in_full else 1)  # one batch makes most loaders reshuffle
        cursor.open_next()
        if saved.random and not differences:
            cursor.restore_generators(saved.random)
        if not (in_full or saved.last):
            unchecked.append("the order of the data in this epoch")
        cursor.peek()
        cursor.skip(saved.used)
    else:
        cursor.skip(saved.used - _here(cursor).used)
    found = _here(cursor).last
    if differences or not _differ(found, saved.last):
        return Comparison(differences, unchecked)
    if _has_same_rows(found, saved.last, very_first):
        return Comparison({}, [*unchecked, "the random changes that the loader makes to its rows"])
    words = (
        f"the data does not come back to batch {saved.used:,} of epoch {saved.number + 1:,} as the "
        "run had it (seed each epoch afresh, or give the loader get_state and set_state)"
    )
    return Comparison({"data": words}, unchecked)


def seek(cursor: Cursor, saved: Position) -> Comparison:
    """Go on from a loader's own state, at which `cursor` has been opened.

    That state is from before the last batch that the run used, which must come again. If it does
    not, the state may leave something out, such as a shuffle buffer, or `__iter__` may ignore it.
    The pass is then read from its start.
    """
    if not saved.last:
        cursor.position = saved
        return Comparison({}, ["the data (its loader's state was saved without a batch)"])
    cursor.skip(saved.since_bookmark)
    found = _here(cursor).last
    could_be_first = saved.used > saved.since_bookmark and _match(saved.last, saved.first)
    if _match(found, saved.last) and not could_be_first:
        _adopt(cursor, saved, saved.first)
        return Comparison({}, [])

    first = _reread(cursor, saved.number, saved.start, 1)
    state_after_first = cursor.loader.bookmark
    if _read_on_to(cursor, saved):
        return Comparison({}, [])
    if saved.start and saved.start.number < saved.number and _differ(first, saved.first):
        cursor.skip()  # a loader that rewinds gives the pass before once more
        _reread(cursor, saved.number, None, 1)
        if _read_on_to(cursor, saved):
            return Comparison({}, [])

    again = _reread(cursor, saved.number, saved.bookmark, saved.since_bookmark)
    has_moved = saved.used > saved.since_bookmark and saved.start != saved.bookmark
    if has_moved and cursor.loader.bookmark == state_after_first:
        raise ValueError(
            f"{cursor.loader.name} cannot be resumed: it gives other batches than the checkpoint's "
            "run had, and it went back to its start after its state was set. After set_state or "
            "load_state_dict, __iter__ must go on with the batch that follows that state."
        )
    _adopt(cursor, saved, first)
    if _differ(again, saved.last) and not _differ(again, found):
        words = f"the data has other values, in batch {saved.used:,} of epoch {saved.number + 1:,}"
        return Comparison({"data": words}, [])
    reason = "are random beyond its state" if _differ(again, found) else "are split among processes"
    return Comparison({}, [f"the data (its loader's batches {reason})"])


def _compare_first_pass(cursor: Cursor, saved: Position, lockstep: Lockstep) -> Comparison:
    if not saved.summed:
        return Comparison({}, [])
    count = cursor.skip(saved.summed)
    if _here(cursor).checksum.total(lockstep) == saved.checksum.whole:
        too_long = cursor.is_past_checksums
        return Comparison({}, [f"the data after batch {saved.summed:,}"] if too_long else [])
    if count < saved.summed - 1:
        words = (
            f"{cursor.loader.name} ended after {count:,} batches, fewer than the run had used "
            "(pass the iterable from its beginning)"
        )
    else:
        words = (
            f"the data has other values, among its first {saved.summed:,} batches (a loader that "
            "shuffles needs the same seed)"
        )
    return Comparison({"data": words}, [])


def _reread(cursor: Cursor, number: int, bookmark: Bookmark | None, count: int) -> Fingerprint:
    """The fingerprint of the last of `count` batches from a bookmark."""
    cursor.open(number, bookmark)
    cursor.skip(count)
    return _here(cursor).last


def _read_on_to(cursor: Cursor, saved: Position) -> bool:
    """Whether the pass that `cursor` has begun is the saved one. If so, it is read up to there."""
    if not _match(_here(cursor).first, saved.first):
        return False
    cursor.skip(saved.used - 1)
    return _match(_here(cursor).last, saved.last)


def _adopt(cursor: Cursor, saved: Position, first: Fingerprint) -> None:
    """Tell a cursor that was opened within a pass what came before."""
    cursor.position = _here(cursor)._replace(used=saved.used, start=saved.start, first=first)


def _here(cursor: Cursor) -> Position:
    assert cursor.position is not None
    return cursor.position


def _differ(found: Fingerprint, saved: Fingerprint) -> bool:
    """Whether two batches are known to differ. Nothing is known if `saved` is empty."""
    if len(found) != len(saved):
        return bool(saved)
    return any(a != b for a, b in zip(crcs(found), crcs(saved), strict=True) if None not in (a, b))


def _match(found: Fingerprint, saved: Fingerprint) -> bool:
    """Whether two batches are known to be the same."""
    pairs = zip(crcs(found), crcs(saved), strict=False)
    return any(None not in pair for pair in pairs) and not _differ(found, saved)


def _has_same_rows(found: Fingerprint, saved: Fingerprint, other: Fingerprint) -> bool:
    """Whether two batches share a leaf, such as the labels, that an `other` batch does not."""
    leaves = zip(crcs(found), crcs(saved), crcs(other), strict=False)
    return any(mine == theirs != elsewhere for mine, theirs, elsewhere in leaves)
