"""Validation over a whole source, its record over a run, and the best point so far."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from jaxgd._core.driver import Pacer
from jaxgd._core.result import History
from jaxgd._core.shards import Shards
from jaxgd._core.trees import Array, PyTree
from jaxgd._train.data.block import Block
from jaxgd._train.data.ordered import OrderedSource
from jaxgd._train.data.prefetch import prefetch
from jaxgd._train.data.source import Source
from jaxgd._train.devices.consensus import agreed
from jaxgd._train.mean_check import VALIDATION_WARNING, CountCheck
from jaxgd._train.scoring import Score, Scorer, means
from jaxgd._train.state import Point
from jaxgd._train.stepper import Stepper

_KEPT_BLOCKS_BYTES = 2**27

# Scores a point, or gives `None` once its second argument says that the run is interrupted.
Validate = Callable[[Point[jax.Array], Callable[[], bool]], Score | None]


class Validator:
    """Scores a point on all of a source, in chunks between which Ctrl-C is heard."""

    def __init__(
        self, stepper: Stepper, source: Source, loss: Callable[..., PyTree] | None
    ) -> None:
        self.source, self.scorer = source, Scorer(stepper, source.schema, loss)
        self._kept_blocks: list[Block] | None = None
        self._pacer = Pacer()  # counts rows, as a short batch says little of a full one's time
        self._lockstep = stepper.placement.lockstep
        self._passes = 0
        self._count_check: CountCheck | None = None

    def __call__(self, point: Point[jax.Array], interrupted: Callable[[], bool]) -> Score | None:
        """The weighted mean over all batches, or `None` if the run is interrupted first."""
        with self._blocks(interrupted) as blocks:
            return self._mean(point, blocks, interrupted)

    @contextlib.contextmanager
    def _blocks(self, interrupted: Callable[[], bool]) -> Iterator[Iterable[Block]]:
        """The blocks of one pass. Rows that are slow to read are read ahead by a thread."""
        source = self.source
        if self._kept_blocks:
            yield self._kept_blocks
        elif isinstance(source, OrderedSource) and source.in_background(source.order.epoch_steps):
            with prefetch(source.one_pass(), interrupted) as blocks:
                yield agreed(self._lockstep, filter(None, blocks))
        else:
            yield agreed(self._lockstep, source.one_pass())

    def _mean(
        self, point: Point[jax.Array], blocks: Iterable[Block], interrupted: Callable[[], bool]
    ) -> Score | None:
        scores, kept, kept_bytes, shapes = [], [], 0, set()
        largest: Block | None = None
        for block in blocks:
            shapes.add(block.batches.shapes(1))
            if largest is None or block.count * block.size > largest.count * largest.size:
                largest = block
            kept_bytes += block.batches.own_bytes
            if kept_bytes <= _KEPT_BLOCKS_BYTES:
                kept.append(block)
            if (found := self._on_block(point, block, interrupted)) is None:
                return None
            scores.append(found)
        if largest is None:
            raise ValueError("validation gave no batch this time; it must be able to start again")
        if kept_bytes <= _KEPT_BLOCKS_BYTES:
            self._kept_blocks = kept
        # One sum at the end, as the clock decides where chunks part, and must not change a bit.
        table = np.concatenate(scores)
        check_weights(table[:, 0], "a batch of validation")
        if not table[:, 0].any():
            raise ValueError("weight is 0 for every batch of validation, so it has no mean")
        if len(table) > 1 or largest.size > (self.scorer.stepper.step.microbatch or largest.size):
            self._warn_unless_mean(point, largest, is_ragged=len(shapes) > 1)
        return self.scorer.named(means(table).tolist())

    def _on_block(
        self, point: Point[jax.Array], block: Block, interrupted: Callable[[], bool]
    ) -> np.ndarray | None:
        """The rows of `Scorer.on_batches`. Processes take a block whole, to stay in step."""
        scores, start, is_alone = [], 0, self._lockstep.size == 1
        while start < block.count:
            if interrupted() and is_alone:
                return None
            chunk = max(1, self._pacer.start_chunk() // block.size)
            stop = min(block.count, start + chunk) if is_alone else block.count
            span = np.array([start, stop], np.int32)
            found = self.scorer.on_batches(point, block.batches, block.size, span)
            scores.append(np.asarray(found, np.float64)[start:stop])
            self._pacer.end_chunk((stop - start) * block.size)
            start = stop
        return np.concatenate(scores)

    def _warn_unless_mean(self, point: Point[jax.Array], block: Block, is_ragged: bool) -> None:
        """Warn, once, of a loss that is not a mean over rows.

        An untrained model may hide that, so the first, second, fourth pass and so on are tested.
        Rows of different shapes are taken to differ in their counts.
        """
        self._passes += 1
        batch = block.batches.shapes(block.size)
        if self._passes == 1:
            self._count_check = CountCheck.of_validation(self.scorer, batch)
        check = self._count_check
        if check is None or check.batch != batch or self._passes.bit_count() > 1:
            return
        if is_ragged or check(point, block.batches, block.count):
            self._count_check = None
            warnings.warn(VALIDATION_WARNING, RuntimeWarning, stacklevel=2)


def check_weights(weights: np.ndarray, batch: str) -> None:
    """Refuse the weights that compiled code has marked as invalid."""
    if np.isnan(weights).any():
        raise ValueError(f"weight must be finite and not negative, but is not so for {batch}")


@dataclasses.dataclass
class Validations:
    """The validations of a run so far.

    Attributes:
        counted: Whether each counts against patience: the rule has made an update since the last.
        best_point: The point of the one at `best_index`, if the run keeps that.
        best_rule_state: The rule's state there, if the run may return that point.
    """

    steps: list[int] = dataclasses.field(default_factory=list)
    scores: list[Score] = dataclasses.field(default_factory=list)
    counted: list[bool] = dataclasses.field(default_factory=list)
    best_index: int = 0
    best_point: Point[Shards] | None = None
    best_rule_state: list[Shards] | None = None

    def add(self, step: int, score: Score, idle_steps: int = 0) -> bool:
        """Note a validation. If it is the best, forget the old best point and return `True`."""
        best = self.scores[self.best_index].value if self.scores else np.nan
        if is_best := score.value < (np.inf if np.isnan(best) else best):
            self.best_index, self.best_point, self.best_rule_state = len(self.scores), None, None
        self.counted.append(not self.steps or idle_steps < step - self.steps[-1])
        self.steps.append(step)
        self.scores.append(score)
        return is_best

    def value_at(self, step: int) -> float | None:
        """The latest validation loss, if it is of this step."""
        return self.scores[-1].value if self.steps and self.steps[-1] == step else None

    def columns(self) -> Score:
        """The values and each metric, as arrays with an entry for each validation."""
        names = dict.fromkeys(name for score in self.scores for name in score.metrics)
        metrics = {k: np.array([x.metrics.get(k, np.nan) for x in self.scores]) for k in names}
        return Score(np.array([x.value for x in self.scores], np.float64), metrics)

    def joined_to(self, history: History) -> History:
        """`history` with these validations in it."""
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
        """Words for any losses that were not finite, except that of the untrained model."""
        pairs = zip(self.steps, self.scores, strict=True)
        bad = [(step, value) for step, (value, _) in pairs if step and not np.isfinite(value)]
        if not bad:
            return None
        return (
            f"The validation loss was NaN or infinite at {len(bad):,} of {len(self.steps):,} "
            f"validations, first at step {bad[0][0]:,} ({bad[0][1]}). Such a point is never taken "
            "as the best. Check validation, and validation_loss if there is one."
        )


def with_validations(history: History, steps: Array, scores: Score) -> History:
    """`history` with the columns of `scores`, which were taken at `steps`."""
    fields = {"validation": scores.value, "validation_metrics": scores.metrics or None}
    return dataclasses.replace(history, validation_step=steps, **fields)
