"""What becomes of the short batch that ends an iterable's pass."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from jaxgd._train.data.order import evened_out
from jaxgd._train.data.table import Table


def dropped(batches: Iterator[Table], full_rows: Callable[[], int]) -> Iterator[Table]:
    """The batches, but for a last one of under `full_rows()`. Only a short one is read past."""
    held: list[Table] = []
    for table in batches:
        yield from held
        held = [table.copy()] if table.rows < full_rows() else []
        if not held:
            yield table


def evened(batches: Iterator[Table]) -> Iterator[Table]:
    """The batches. If they are equal but for a tiny last one, the last two share their rows.

    Batches that vary in any other way may each be a unit, such as an episode, and stay whole.
    """
    held: list[Table] = []  # a full batch, and then perhaps a tiny one
    for table in batches:
        held.append(table.copy())
        if any(table.schema.sparse) or not all(isinstance(x, np.ndarray) for x in table.leaves):
            break  # packed sparse rows cannot be cut
        if len(held) == 1:
            continue
        if len(held) > 2 or _kinds(held[0]) != _kinds(table):
            break
        if table.rows == held[0].rows:
            yield held.pop(0)
        elif not evened_out(held[0].rows, table.rows):
            break
    else:
        held = _shared(*held) if len(held) == 2 else held
    yield from held
    yield from batches


def _kinds(table: Table) -> list[object]:
    return [(x.shape[1:], x.dtype) for x in table.leaves]


def _shared(full: Table, tiny: Table) -> list[Table]:
    """Two batches of nearly one size, with the rows of these and the position of the first."""
    sizes = evened_out(full.rows, tiny.rows)
    assert sizes is not None
    joined = [np.concatenate(pair) for pair in zip(full.leaves, tiny.leaves, strict=True)]
    parts = slice(sizes[0]), slice(sizes[0], None)
    return [dataclasses.replace(full, leaves=[x[part] for x in joined]) for part in parts]
