"""The rows that are at risk at each event, arranged so that sums over them take no differences.

Each row is one or more *pieces*, which lie in *runs*. A risk set is the tails of a few runs,
so a running sum over the pieces serves every event. With no late entry, a piece is a row and a run
is a stratum, in order of time.

Subtracting the rows that have yet to enter would lose every digit where their hazard is far larger.
So with late entry the event times are halved again and again, and a row is cut at the coarsest
split that it spans. One piece then reaches the end of its half and the other the start of its half.
The pieces of a half form a run, and an event's risk set has a tail from each level of halving.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

#: The columns of a response. Without late entry `START` is -inf. `STRATUM` may be absent.
STOP, EVENT, START, STRATUM = range(4)


class Events(NamedTuple):
    """The `case`, `mass` and `tails` of the events that have weight, and each tail's `parts`."""

    case: np.ndarray
    mass: np.ndarray
    tails: np.ndarray
    parts: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Survival:
    """A response as pieces and risk sets. Its shapes do not depend on the weights.

    In compiled code the arrays are JAX's. The last piece has no share, and serves as an empty tail.

    Attributes:
        event, stratum: For each row of X. `stratum` is `None` if there are none.
        pieces: Where each row's pieces lie, as pieces by rows.
        owner, share, run: For each piece: its row, that row's share of the weight, and the number
            of its run. `run` is `None` if there is just one.
        case: The rows in order of stratum and time, with the events first among equal times. The
            other fields follow this order.
        mass: The share of the weight that an event has, or 0. Efron's tied events have their mean.
        tails: The first piece of each tail of the risk set, as tails by rows.
        last_parts: How much of the last tails counts. By Efron's rule, the events that an event
            ties with are in its risk set only in part. The other tails count in full.
    """

    event: np.ndarray
    stratum: np.ndarray | None
    pieces: np.ndarray
    owner: np.ndarray
    share: np.ndarray
    run: np.ndarray | None
    case: np.ndarray
    mass: np.ndarray
    tails: np.ndarray
    last_parts: np.ndarray

    @functools.cached_property
    def events(self) -> Events:
        """What sums on the host need, which need no fixed shapes."""
        own = np.flatnonzero(self.mass)
        tails = self.tails.take(own, 1).astype(np.intp)
        parts = np.ones(tails.shape)
        parts[len(tails) - len(self.last_parts) :] = self.last_parts[:, own]
        return Events(self.case[own], self.mass[own], tails, parts)


class _Times(NamedTuple):
    """The rows in the order `case`, and for each place there, the rows that share its time.

    Attributes:
        slot: Counts the distinct strata and times.
        first: The first place of that slot.
        tied: How many events with weight it has, or 1 if it has none.
        left: The share of those that come before this event, and 0 for any other row.
    """

    case: np.ndarray
    slot: np.ndarray
    first: np.ndarray
    tied: np.ndarray
    left: np.ndarray


class _Layout(NamedTuple):
    """`order` sorts the pieces, where piece k belongs to the row k modulo the number of rows."""

    order: np.ndarray
    is_used: np.ndarray | bool
    run: np.ndarray | None
    tails: np.ndarray
    last_parts: np.ndarray


def arrange(y: np.ndarray, share: np.ndarray, efron: bool) -> Survival:
    """Sort the rows into risk sets."""
    rows, is_event = len(y), (y[:, EVENT] > 0) & (share > 0)
    times = _sort_times(y, is_event)
    mass = (share * is_event)[times.case]
    if efron:
        mass = np.bincount(times.slot, mass)[times.slot] / times.tied * (mass > 0)
    lay_out = _by_halving if _has_late_entry(y) else _by_stratum
    layout = lay_out(y, times, efron)
    owner, pieces = layout.order % rows, np.empty_like(layout.order)
    pieces[layout.order] = np.arange(len(pieces))
    return Survival(
        event=y[:, EVENT],
        stratum=np.unique(y[:, STRATUM], return_inverse=True)[1] if y.shape[1] > STRATUM else None,
        pieces=pieces.reshape(-1, rows),
        owner=np.append(owner, owner[-1]),
        share=np.append(share[owner] * layout.is_used, 0),
        run=None if layout.run is None else _counted(np.append(layout.run, -1)),
        case=times.case,
        mass=mass,
        tails=layout.tails,
        last_parts=layout.last_parts,
    )


def linked_sets(y: np.ndarray, share: np.ndarray) -> np.ndarray:
    """A label for each row that rows share if risk sets link them; -1 for a row that is in none."""
    spans = _spans(y, (y[:, EVENT] > 0) & (share > 0))
    counted = (spans.first < spans.end) & (share > 0)
    entering = np.bincount(spans.first[counted], minlength=spans.slots + 1)
    leaving = np.bincount(spans.end[counted] - 1, minlength=spans.slots + 1)
    is_linked_to_next = np.cumsum(entering - leaving) > 0
    return np.where(counted, np.append(0, np.cumsum(~is_linked_to_next))[spans.first], -1)


def _strata_of(y: np.ndarray) -> np.ndarray:
    """Each row's stratum, which is 0 if there are none."""
    return y[:, STRATUM].astype(np.int64) if y.shape[1] > STRATUM else np.zeros(len(y), np.int64)


def _has_late_entry(y: np.ndarray) -> bool:
    return bool((y[:, START : START + 1] >= y[:, STOP].min()).any())


def _counted(labels: np.ndarray) -> np.ndarray:
    """A number from 0 for each stretch of equal labels."""
    return np.cumsum(np.diff(labels, prepend=labels[0]) != 0)


def _sort_times(y: np.ndarray, is_event: np.ndarray) -> _Times:
    case = np.lexsort((~is_event, y[:, STOP], _strata_of(y)))
    time, stratum, is_event = y[case, STOP], _strata_of(y)[case], is_event[case]
    begins_slot = np.append(True, (time[1:] != time[:-1]) | (stratum[1:] != stratum[:-1]))
    slot = np.cumsum(begins_slot) - 1
    first = np.flatnonzero(begins_slot)[slot]
    tied = np.maximum(np.bincount(slot, is_event), 1).astype(np.int64)[slot]
    return _Times(case, slot, first, tied, left=(np.arange(len(y)) - first) / tied * is_event)


def _by_stratum(y: np.ndarray, times: _Times, efron: bool) -> _Layout:
    """The layout where every row is at risk from the beginning."""
    rows, stratum = len(y), _strata_of(y)[times.case]
    tails, parts = times.first[None], np.zeros((0, rows))
    if efron:  # a mean of the risk set with the tied events, and that without them
        after = times.first + times.tied
        after[np.append(stratum, -1)[after] != stratum] = rows
        tails, parts = np.array([times.first, after]), np.array([1 - times.left, times.left])
    run = stratum if y.shape[1] > STRATUM else None
    return _Layout(times.case, is_used=True, run=run, tails=tails, last_parts=parts)


class _Spans(NamedTuple):
    """Each row is at risk from the slot `first` until before `end`, of so many `slots`."""

    first: np.ndarray
    end: np.ndarray
    slots: int


def _spans(y: np.ndarray, is_event: np.ndarray) -> _Spans:
    """The rows' spans among the distinct strata and times of these events."""
    distinct, ranks = np.unique(y[:, [START, STOP]].ravel(), return_inverse=True)
    start, stop = ranks.reshape(-1, 2).T + _strata_of(y) * len(distinct)
    slots = np.unique(stop[is_event])
    first, end = np.searchsorted(slots, [start, stop], "right")
    return _Spans(first, end, len(slots))


def _by_halving(y: np.ndarray, times: _Times, efron: bool) -> _Layout:
    """The layout for late entry. By Efron's rule, an event's own time is a third piece."""
    is_event = y[:, EVENT] > 0
    first, end, slots = _spans(y, is_event)
    last, levels = end - 1 - (is_event & efron), max(slots - 1, 1).bit_length()
    level = np.maximum(np.frexp(first ^ last)[1] - 1, 0).astype(np.int64)

    def key(level: np.ndarray | int, slot: np.ndarray) -> np.ndarray:
        """What sorts the pieces. First halves are mirrored, so that every tail runs forwards."""
        is_first_half = (slot >> level) % 2 == 0
        return (level << levels) + np.where(is_first_half, slot ^ ((1 << level) - 1), slot)

    def run_of(keys: np.ndarray) -> np.ndarray:
        size = (
            1 << (keys >> levels) % levels
        )  # the ties' level, which is the last, has single slots
        return keys - keys % size

    each = [np.where(first <= last, key(level, first), -1)]
    each += [np.where(first < last, key(level, last), -1)]
    if efron:
        each += [np.where(is_event, (levels << levels) + end - 1, -1)]
    order = np.argsort(np.ravel(each), kind="stable")
    keys = np.ravel(each)[order]
    run = np.where(keys < 0, -2, run_of(keys))
    is_case = is_event[times.case]
    tails = np.full((levels + efron, len(y)), len(keys), np.int32)
    every = np.arange(slots)
    for k, own in enumerate(tails):
        wanted = key(k, every) if k < levels else (levels << levels) + every
        found = np.searchsorted(keys, wanted)
        found[np.append(run, -1)[found] != run_of(wanted)] = len(keys)
        own[is_case] = found[end[times.case[is_case]] - 1]
    parts = 1 - times.left[None] if efron else np.zeros((0, len(y)))
    return _Layout(order, is_used=keys >= 0, run=run, tails=tails, last_parts=parts)
