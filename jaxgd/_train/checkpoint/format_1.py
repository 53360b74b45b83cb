"""Read a checkpoint of format 1, which told runs apart by weighted sums.

Those of the loss and the rule came from running both on made-up input, and are left unchecked.
"""

from typing import Any

import jax
import numpy as np

from jaxgd._core.shards import Shards, is_split_among_processes
from jaxgd._core.trees import PyTree, Shaped, host_array, is_array, is_key_dtype, total_bytes
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.identity import ARRAYS, METRICS, Identity, differing_facts
from jaxgd._train.data.arrays import ArraySource
from jaxgd._train.data.source import Comparison, Source
from jaxgd._train.data.stream import StreamSource
from jaxgd._train.data.values import run_dtype
from jaxgd._train.history import RECENT_STEPS

_PARTS = 64
_TOLERANCES = {"start": 1e-5, "data": 1e-6, "validation": 1e-6}
_SAMPLE_ROWS, _SAMPLE_BYTES = 1024, 2**24
_NOT_SHARED = ("record_every", "record_params", "the key")


def is_format_1(saved: Checkpoint) -> bool:
    """Whether jaxgd 0.1 wrote it."""
    return "identity" not in saved.description


def facts(saved: Checkpoint) -> dict[str, Any]:
    """The settings and shapes in a checkpoint of any format."""
    return (saved.description if is_format_1(saved) else saved.description["identity"])["facts"]


def migrated(saved: Checkpoint) -> Checkpoint:
    """A checkpoint of any format, with all that format 2 added bar the identity."""
    if not is_format_1(saved):
        return saved
    last_batches = np.zeros((RECENT_STEPS, 2))
    last_batches[-1] = saved.arrays["history/sums"].read()[-1, :2]
    counted = np.ones(saved.arrays["validation/step"].shape, bool)
    arrays = {"last_batches": Shards.of(last_batches), "validation/counted": Shards.of(counted)}
    count = facts(saved)[METRICS]
    added = {"last_batch": "keep", "worsened": False, "closing": None, "validation_metrics": []}
    added["metrics"] = [f"aux/{i}" for i in range(count)]
    return Checkpoint(saved.description | added, saved.arrays | arrays)


def compare(
    mine: Identity, saved: Checkpoint, start: PyTree, sources: dict[str, Source]
) -> Comparison:
    """How this run, with its `start` and `sources`, differs from one of format 1."""
    differences = differing_facts(mine.facts, facts(saved))
    found = {topic: words for topic, words in differences.items() if topic not in _NOT_SHARED}
    unchecked = ["the loss", "args", "the rule"]
    values = {"start": start}
    for topic, source in sources.items():
        values[topic], is_whole = _sample(source)
        if not is_whole:
            unchecked.append(f"most of {ARRAYS[topic]}")
    for topic, tolerance in _TOLERANCES.items():
        theirs = saved.arrays.get(f"identity/{topic}", Shards.of(np.empty((0, 2)))).read()
        if any(map(is_split_among_processes, jax.tree.leaves(values.get(topic)))):
            unchecked.append(ARRAYS[topic])
        elif not _close(_sketch(values.get(topic)), theirs, tolerance):
            found[topic] = f"{ARRAYS[topic]} has other values"
    return Comparison(found, [f"{', '.join(unchecked)} (saved in format 1)"])


def changed_at_start(saved: Checkpoint, x0: dict[str, object], paths: list[str]) -> list[str]:
    """Those of `paths` at which `x0`, given as all its leaves by path, is not the saved run's."""
    theirs, first, changed = saved.arrays["identity/start"].read(), 0, []
    for path, x in x0.items():
        last = first + _part_count(x)
        if path in paths and not is_split_among_processes(x):
            is_close = _close(_sketch(x), theirs[first:last], _TOLERANCES["start"])
            if not is_close:
                changed.append(path)
        first = last
    return changed


def _part_count(x: object) -> int:
    """The stretches into which `_sketch` cuts a leaf."""
    if not isinstance(x, Shaped):
        return 0
    data = jax.eval_shape(jax.random.key_data, x) if is_key_dtype(x.dtype) else x
    return 0 if data.dtype.kind in "OSU" else max(1, min(_PARTS, data.size // 16))


def _sample(source: Source) -> tuple[list[np.ndarray], bool]:
    """The rows that were summed, and whether they are all of the source's."""
    if isinstance(source, StreamSource):
        return [x.astype(run_dtype(x)) for x in source.first.leaves], False
    if not isinstance(source, ArraySource):
        return [], False
    table, rows, row_bytes = source.table, source.table.rows, source.table.row_bytes
    count = min(rows, _SAMPLE_ROWS, max(2, _SAMPLE_BYTES // row_bytes))
    if total_bytes(table.leaves) <= _SAMPLE_BYTES:
        count = rows
    chosen = np.linspace(0, rows - 1, count).round().astype(np.int64)
    return [x[chosen].astype(run_dtype(x)) for x in table.leaves], count == rows


def _close(mine: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    """Whether two sketches agree, relative to the norms in the second."""
    if mine.shape != theirs.shape:
        return False
    with np.errstate(invalid="ignore"):
        near = np.abs(mine - theirs) <= tolerance * theirs[:, 1:]
    return bool(np.all(near | (~np.isfinite(mine) & ~np.isfinite(theirs))))


def _sketch(tree: PyTree) -> np.ndarray:
    """The weighted sum and the norm of up to 64 stretches of each array."""
    rows = [np.empty((0, 2))]
    for leaf in filter(is_array, jax.tree.leaves(tree)):
        if not (count := _part_count(leaf)):
            continue
        for part in np.array_split(host_array(leaf).ravel(), count):
            real = np.concatenate([part.real, part.imag]) if np.iscomplexobj(part) else part
            values = np.nan_to_num(real.astype(np.float64), nan=0, posinf=1, neginf=-1)
            weighted = np.sum(values * _weights(values.size))
            rows.append(np.array([[weighted, np.sqrt(np.sum(values * values))]]))
    return np.concatenate(rows)


def _weights(size: int) -> np.ndarray:
    x = np.arange(1, size + 1, dtype=np.uint32) * 0x9E3779B9
    x = (x ^ (x >> 15)) * 0x85EBCA6B
    return (x >> 16).astype(np.float32) / 32768 - 1
