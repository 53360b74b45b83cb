"""The validation loss and its metrics, their record over a run, and the best point so far."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._core import checks
from jaxgd._core.driver import Pacer
from jaxgd._core.result import History
from jaxgd._core.trees import PyTree, at_least_float32, is_array
from jaxgd._jax.launch import launch
from jaxgd._jax.staging import Staged
from jaxgd._train.data.block import Batches, Block
from jaxgd._train.data.table import Schema, Table
from jaxgd._train.devices.consensus import agreed
from jaxgd._train.devices.shards import Shards
from jaxgd._train.loop import score_batches
from jaxgd._train.microbatch import in_pieces, is_metric
from jaxgd._train.stepper import Leaves, Stepper

_KEPT_BLOCKS_BYTES = 2**27


class Score(NamedTuple):
    value: Any
    metrics: dict[str, Any]


class Scorer:
    """Evaluates `validation_loss` at a point, or without one the training loss."""

    def __init__(self, stepper: Stepper, schema: Schema, loss: Callable[..., Any] | None) -> None:
        self._stepper, self._schema, self._loss = stepper, schema, loss
        self._staged: dict[Any, Staged] = {}
        self._names: list[str] | None = None

    def score(self, params: PyTree, state: PyTree, batch: PyTree) -> Score:
        step = self._stepper.step
        if self._loss is not None:
            return _checked(step.call(self._loss, params, state, batch, None))
        value, (_, aux) = step.evaluate(params, state, batch, step.key(0))
        full = self._stepper.outcome.aux
        names = [k for k, x in full.items() if _is_scalar(x)] if isinstance(full, dict) else []
        return Score(at_least_float32(value), {str(name): aux[name] for name in names})

    def on_slots(self, point: Leaves, batches: Batches, size: int, span: Any) -> Any:
        """For batches of `size` rows in the `span` of slots, a row of scalars for each slot."""

        stepper, batch = self._stepper, batches.shapes(size)
        if batch not in self._staged:
            self._staged[batch] = stepper.stage(self._on_rows, stepper.point_shapes, list(batch))
            names = sorted(self._staged[batch].out_shape.metrics)
            if self._names not in (None, names):
                raise ValueError(
                    "validation_loss must return the same metrics for each batch, "
                    f"got {self._names} and then {names}"
                )
            self._names = names
        options: Any = {"size": size, "placement": stepper.placement}
        return launch(score_batches, self._staged[batch], point, batches, span, **options)

    def _on_rows(self, point: Leaves, rows: Leaves) -> Score:
        """In microbatches, as a batch that is too large for a step may be so here too."""
        stepper, size, most = self._stepper, len(rows[0]), self._stepper.step.microbatch
        score = functools.partial(self.score, *stepper.unflatten_point(point))
        if most is None or size <= most:
            return score(self._schema.batch(rows))

        def piece(_: None, first: Any, count: int) -> Any:
            batch = stepper.placement.split_rows(self._schema.batch(rows, first, count))
            value, metrics = score(batch)
            return (value, (None, metrics)), None

        shapes = jax.eval_shape(lambda: piece(None, 0, most)[0])
        (value, (_, metrics)), _ = in_pieces(piece, None, None, shapes, size, most)
        return Score(value, metrics)

    def named(self, scalars: Any) -> Score:
        return Score(scalars[0], dict(zip(self._names or (), scalars[1:], strict=True)))

    def over_table(self, point: Leaves, table: Table, batch_size: int) -> Score:
        """Under a transformation, the row-weighted mean over a table on the device."""
        size, total = min(batch_size, table.rows), 0
        whole, rest = divmod(table.rows, size)
        for first, count, rows in [(0, whole, size)] + [(whole * size, 1, rest)] * bool(rest):
            parts = (x[first : first + count * rows] for x in table.leaves)
            batches = Batches([x.reshape(count, rows, *x.shape[1:]) for x in parts])
            total += self.on_slots(point, batches, rows, (0, count)).sum(0) * (rows / table.rows)
        return self.named(total)


def _is_scalar(x: Any) -> bool:
    return hasattr(x, "dtype") and is_metric(x)


def _checked(out: Any) -> Score:
    expected = "a scalar, or (value, metrics) with a dict of real scalars by name"
    if not isinstance(out, tuple):
        return Score(checks.validation_value(out), {})
    value, metrics = checks.pair("validation_loss", out, expected)
    if not isinstance(metrics, Mapping):
        got = type(metrics).__name__
        raise TypeError(f"validation_loss must return {expected}, got {got} as the metrics")
    for name, x in metrics.items():
        if not (isinstance(name, str) and (isinstance(x, int | float) or _is_scalar(x))):
            got = f"{x.dtype} of shape {x.shape}" if is_array(x) else type(x).__name__
            raise TypeError(f"validation_loss must return {expected}, but {name!r} is {got}")
    return Score(checks.validation_value(value), dict(metrics))


class Validator:
    """The row-weighted mean of a scorer over a source, in chunks that Ctrl-C can part."""

    def __init__(self, stepper: Stepper, source: Any, loss: Callable[..., Any] | None) -> None:
        self.source, self.scorer = source, Scorer(stepper, source.schema, loss)
        self._blocks: list[Block] | None = None
        self._pacer = Pacer()  # counts rows, as a short batch says little of a full one's time
        self._lockstep = stepper.placement.lockstep

    def __call__(self, point: Leaves, interrupted: Callable[[], bool]) -> Score | None:
        """`None` if the run is interrupted first."""
        weighted, rows, seen, seen_bytes = [], 0, [], 0
        is_alone = self._lockstep.size == 1
        for block in self._blocks or agreed(self._lockstep, self.source.one_pass()):
            seen_bytes += block.batches.own_bytes
            if seen_bytes <= _KEPT_BLOCKS_BYTES:
                seen.append(block)
            lo = 0
            while lo < block.count:
                if interrupted() and is_alone:
                    return None
                hi = min(block.count, lo + max(1, self._pacer.start_chunk() // block.size))
                hi = hi if is_alone else block.count
                scores = self.scorer.on_slots(point, block.batches, block.size, np.int32([lo, hi]))
                weighted.append(np.asarray(scores, np.float64)[lo:hi] * block.size)
                self._pacer.end_chunk((hi - lo) * block.size)
                rows, lo = rows + (hi - lo) * block.size, hi
        if not rows:
            raise ValueError("validation gave no batch this time; it must be able to start again")
        if seen_bytes <= _KEPT_BLOCKS_BYTES:
            self._blocks = seen
        # One sum at the end, as the clock decides where chunks part, and must not change a bit.
        return self.scorer.named((np.concatenate(weighted).sum(0) / rows).tolist())


@dataclasses.dataclass
class Validations:
    """A validation is `counted` against patience if the rule has made an update since the last."""

    steps: list[int] = dataclasses.field(default_factory=list)
    scores: list[Score] = dataclasses.field(default_factory=list)
    counted: list[bool] = dataclasses.field(default_factory=list)
    best_index: int = 0
    best_point: list[Shards] | None = None

    def add(self, step: int, score: Score, idle_steps: int = 0) -> bool:
        """Whether it is the best. The best point is then dropped, for the caller to replace."""
        best = self.scores[self.best_index].value if self.scores else np.nan
        if is_best := score.value < (np.inf if np.isnan(best) else best):
            self.best_index, self.best_point = len(self.scores), None
        self.counted.append(not self.steps or idle_steps < step - self.steps[-1])
        self.steps.append(step)
        self.scores.append(score)
        return is_best

    def value_at(self, step: int) -> float | None:
        return self.scores[-1].value if self.steps and self.steps[-1] == step else None

    def columns(self) -> Score:
        names = dict.fromkeys(name for score in self.scores for name in score.metrics)
        metrics = {k: np.array([x.metrics.get(k, np.nan) for x in self.scores]) for k in names}
        return Score(np.array([x.value for x in self.scores], np.float64), metrics)

    def joined_to(self, history: History) -> History:
        if not self.steps:
            return history
        return with_validations(history, np.array(self.steps), self.columns())

    @property
    def checks_since_best(self) -> int:
        return sum(self.counted[self.best_index + 1 :])

    @property
    def longest_wait(self) -> int:
        """The most checks without improvement that the run has gone on after."""
        best, wait, longest = np.inf, -1, 0
        for (value, _), counted in zip(self.scores[:-1], self.counted, strict=False):
            best, wait = (value, 0) if value < best else (best, wait + counted)
            longest = max(longest, wait)
        return longest

    def warning(self) -> str | None:
        """An untrained model may well have no finite loss, so step 0 is let off."""
        pairs = zip(self.steps, self.scores, strict=True)
        bad = [(step, value) for step, (value, _) in pairs if step and not np.isfinite(value)]
        if not bad:
            return None
        return (
            f"The validation loss was NaN or infinite at {len(bad):,} of {len(self.steps):,} "
            f"validations, first at step {bad[0][0]:,} ({bad[0][1]}). Such a point is never taken "
            "as the best. Check the validation data and validation_loss."
        )


def with_validations(history: History, steps: Any, scores: Score) -> History:
    fields = {"validation": scores.value, "validation_metrics": scores.metrics or None}
    return dataclasses.replace(history, validation_step=steps, **fields)
