"""Test that a loss is a mean over rows, as joining the results of several batches assumes.

There are three tests, each for another way of not being one:

- A mean over tokens divides by a count. It is a mean over rows only if every row has the same.
- A loss whose rows interact, as a contrastive one does, changes when two pieces swap halves. Each
  row keeps its place in its piece, so under one key it also keeps its dropout mask.
- A sum doubles when its piece is repeated.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.trees import Array, PyTree
from jaxgd._jax.dependence import Dependence, normalisers, trace_dependence
from jaxgd._jax.launch import launch
from jaxgd._jax.staging import Staged
from jaxgd._train.data.block import Batches
from jaxgd._train.data.table import Schema
from jaxgd._train.devices.placement import Placement
from jaxgd._train.loss import Evaluation
from jaxgd._train.pieces import is_count
from jaxgd._train.scoring import Scorer
from jaxgd._train.state import Point
from jaxgd._train.stepper import BatchShapes, Stepper

_COUNTED_ROWS = 4096  # the rows whose counts one test compares
_HALVES = 6  # the stretches of rows that one test swaps
_TOLERANCE = 2e-2  # a share of the loss, which may have passed through half precision

_REMEDY = (
    "If it is a mean over something else, such as unmasked tokens, pass weight=, a function that "
    "counts those in a batch."
)
VALIDATION_WARNING = (
    "The validation loss or one of its metrics is not a mean over rows, so the mean of its batches "
    f"is not its value on all of the validation data. {_REMEDY}"
)
LOSS_ERROR = (
    "microbatch would change the gradient, since the loss is not a mean over rows. "
    f"{_REMEDY} To accept the mean of the pieces, let weight= return the number of rows."
)
STATISTICS_WARNING = (
    "With microbatch, this loss differs from that of the whole batch, since its rows interact. "
    "Batch statistics and contrastive pairs see only the rows of a piece. To accept that, let "
    "weight= return the number of rows."
)
COUNTS_ERROR = (
    "with microbatch, the integers in aux are added up over the pieces of a batch, but one of them "
    "is not a sum over rows. Return it with one entry for each row, or as a float to average it."
)


# From the parameters, the model state and some rows as the loss gets them.
Evaluate = Callable[[PyTree, PyTree, PyTree], Evaluation]


class Findings(NamedTuple):
    """What the tests of microbatches have found. Each is a boolean array of no axes.

    Attributes:
        is_no_mean: Whether the loss is a sum, or a mean over something that rows differ in.
        rows_interact: Whether swapping rows has changed the loss.
        counts_differ: Whether it has changed the total of an integer in the aux.
        is_flat: Whether every piece had the same loss, so that swapping shows nothing.
    """

    is_no_mean: Array
    rows_interact: Array
    counts_differ: Array
    is_flat: Array


class CountCheck:
    """Tests whether rows differ in the counts that a loss divides by, for batches of one shape.

    Attributes:
        dependence: That of the loss on a batch of two rows.
    """

    def __init__(
        self, stepper: Stepper, schema: Schema, batch: BatchShapes, evaluate: Evaluate
    ) -> None:
        self.batch = batch
        self._stepper, self._schema, self._evaluate = stepper, schema, evaluate
        row = jax.ShapeDtypeStruct((), np.int32)
        self._counts = stepper.stage(self._counts_of, stepper.point_shapes, list(batch), row)

    @classmethod
    def of_validation(cls, scorer: Scorer, batch: BatchShapes) -> "CountCheck | None":
        """The test that validation needs on such batches, if any."""
        if scorer.stepper.step.loss.weight is not None or jax.config.jax_disable_jit:
            return None
        try:
            check = cls(scorer.stepper, scorer.schema, batch, scorer.evaluation)
        except (TypeError, ValueError):
            return None  # a loss for batches of one size need not take two rows
        return check if check.dependence.has_normalisers else None

    def __call__(self, point: Point, batches: Batches, count: int) -> jax.Array:
        """Whether the rows of the first `count` of `batches` differ, going by a sample."""
        size = self.batch[0].shape[0]
        stride = -(-count // max(1, _COUNTED_ROWS // size))
        inputs = self._counts, point, batches, np.int32(count), np.int32(stride)
        return launch(_any_row_differs, *inputs, size=size, placement=self._stepper.placement)

    def _counts_of(self, point: Point, leaves: list[jax.Array], row: jax.Array) -> list[jax.Array]:
        # The row is taken twice, since in a batch of one row everything would be a scalar.
        pair = _joined(*[self._schema.batch(leaves, row, 1)] * 2)
        evaluate = functools.partial(self._evaluate, *self._stepper.trees_of(point))
        self.dependence: Dependence = trace_dependence(evaluate, pair)
        return normalisers(evaluate, pair) if self.dependence.has_normalisers else []


def _any_row_differs(
    counts_of: Staged,
    point: Point,
    batches: Batches,
    count: jax.Array,
    stride: jax.Array,
    *,
    size: int,
    placement: Placement,
) -> jax.Array:
    """Compare the first row with each row of one batch in every `stride`, up to `count`.

    Both loops stop at the first row that differs, since a normaliser may need the whole model.
    """
    zero = jnp.int32(0)
    first = counts_of(point, batches.read(zero, size, placement), zero)

    def is_even(index: jax.Array) -> jax.Array:
        leaves = batches.read(jnp.minimum(index, count - 1), size, placement)

        def is_like_first(row: jax.Array) -> jax.Array:
            pairs = zip(counts_of(point, leaves, jnp.minimum(row, size - 1)), first, strict=True)
            return (row < size) & jnp.all(jnp.array([jnp.all(a == b) for a, b in pairs], bool))

        return (index < count) & (lax.while_loop(is_like_first, lambda row: row + 1, zero) == size)

    return placement.constrain(lax.while_loop(is_even, lambda index: index + stride, zero) < count)


class _Tested(NamedTuple):
    value: jax.Array
    counts: jax.Array


class MicrobatchTests:
    """The tests that a run's microbatches need, for batches of one shape.

    Attributes:
        has_statistics: Whether the model state is floating, as batch statistics are. Rows that
            interact are then to be expected.
    """

    def __init__(self, stepper: Stepper, batch: BatchShapes, microbatch: int) -> None:
        self._stepper, self._size = stepper, batch[0].shape[0]
        self._half, self._is_odd = max(1, microbatch // 2), microbatch > 1 and microbatch % 2 == 1
        self._is_weighted = stepper.step.loss.weight is not None
        self.has_statistics = any(
            jnp.issubdtype(x.dtype, jnp.inexact) for x in stepper.point_shapes.state
        )
        rows, firsts = list(batch), jax.ShapeDtypeStruct((2,), np.int32)
        examples = stepper.point_shapes, rows, rows, firsts
        self._on_halves = stepper.stage(self._test_piece, *examples)
        self._on_doubled = self._count_check = None
        if self._is_weighted:
            return
        self._on_doubled = stepper.stage(self._value_of_doubled, *examples)
        if self._dependence.has_normalisers:
            self._count_check = CountCheck(stepper, stepper.schema, batch, self._evaluate)

    @classmethod
    def of(cls, stepper: Stepper, batch: BatchShapes) -> "MicrobatchTests | None":
        """The tests for such batches, or `None` if there is nothing to test."""
        step = stepper.step
        if step.microbatch is None or batch[0].shape[0] <= step.microbatch:
            return None
        if step.loss.weight is not None and not step.loss.has_aux:
            return None
        tests = cls(stepper, batch, step.microbatch)
        has_counts = tests._on_halves.out_shape.counts.size > 0
        return tests if has_counts or step.loss.weight is None else None

    def __call__(self, point: Point, batches: Batches, count: int, seed: int = 0) -> Findings:
        """Test at `point`, on rows drawn from the first `count` of `batches`."""
        starts = self._size - self._half + 1
        choices = count * starts
        drawn = np.random.default_rng(seed).choice(choices, min(_HALVES, choices), replace=False)
        halves = np.stack(np.divmod(np.resize(drawn, _HALVES), starts), axis=1)
        others = np.roll(halves, 1, axis=0)
        pairs = (halves, halves), (halves, others), (others, halves)
        pieces = np.concatenate([np.stack(pair, axis=1) for pair in pairs]).astype(np.int32)
        inputs = self._on_halves, self._on_doubled, point, batches, pieces
        found = launch(_swap_halves, *inputs, size=self._size, placement=self._stepper.placement)
        if self._count_check is None:
            return found
        return found._replace(
            is_no_mean=found.is_no_mean | self._count_check(point, batches, count)
        )

    def _evaluate(self, params: PyTree, state: PyTree, piece: PyTree) -> Evaluation:
        step = self._stepper.step
        return step.loss.value(params, state, piece, step.key(0))

    def _piece(self, left: list[jax.Array], right: list[jax.Array], firsts: jax.Array) -> PyTree:
        """A piece whose halves start at the rows `firsts` of two batches."""
        schema = self._stepper.schema
        parts = [
            schema.batch(left, firsts[0], self._half),
            schema.batch(right, firsts[1], self._half),
        ]
        if self._is_odd:
            parts.append(schema.batch(left, firsts[0], 1))
        piece = _joined(*parts)
        return piece if any(schema.sparse) else self._stepper.placement.split_rows(piece)

    def _test_piece(self, point: Point, *source: PyTree) -> _Tested:
        evaluate = functools.partial(self._evaluate, *self._stepper.trees_of(point))
        self._dependence = trace_dependence(evaluate, piece := self._piece(*source))
        shapes, depends = self._dependence.shapes.aux, self._dependence.depends.aux
        is_counts = jax.tree.leaves(jax.tree.map(is_count, shapes, depends))
        seen = evaluate(piece)
        # An entry with a value for each row passes as a count does, since rows keep their places.
        pairs = zip(jax.tree.leaves(seen.aux), is_counts, strict=True)
        counts = jnp.concatenate([jnp.zeros(0, int), *(x.ravel() for x, chosen in pairs if chosen)])
        return _Tested(jnp.zeros(()) if self._is_weighted else seen.value.astype(float), counts)

    def _value_of_doubled(self, point: Point, *source: PyTree) -> jax.Array:
        piece = self._piece(*source)
        return self._evaluate(*self._stepper.trees_of(point), _joined(piece, piece)).value


def _swap_halves(
    on_halves: Staged,
    on_doubled: Staged | None,
    point: Point,
    batches: Batches,
    pieces: jax.Array,
    *,
    size: int,
    placement: Placement,
) -> Findings:
    """`pieces` has, for each half of each piece, the index of its batch and its first row."""

    def on_piece(evaluate: Staged, halves: jax.Array) -> PyTree:
        left, right = (batches.read(index, size, placement) for index in halves[:, 0])
        return evaluate(point, left, right, halves[:, 1])

    def change(x: jax.Array) -> jax.Array:
        own, crossed, crossed_back = jnp.split(x, 3)
        return crossed + crossed_back - own - jnp.roll(own, 1, axis=0)

    values, counts = lax.map(functools.partial(on_piece, on_halves), pieces)
    # A piece with no tokens has the mean 0/0, which compares as false.
    limit = _TOLERANCE * jnp.nanmax(abs(values))
    is_sum = jnp.array(False)
    if on_doubled is not None:
        # Dropout changes the value of a longer piece too, but not to twice as much each time.
        doubled = lax.map(functools.partial(on_piece, on_doubled), pieces[:_HALVES])
        gaps = abs(doubled - 2 * values[:_HALVES])
        is_sum = jnp.all(gaps <= _TOLERANCE * abs(doubled)) & jnp.any(doubled != 0)
    found = Findings(
        is_no_mean=is_sum,
        rows_interact=jnp.any(abs(change(values)) > limit),
        counts_differ=jnp.any(change(counts) != 0),
        is_flat=jnp.nanmax(values) - jnp.nanmin(values) <= limit,
    )
    return placement.constrain(found)


def _joined(*batches: PyTree) -> PyTree:
    """The rows of several batches, as one."""

    def joined(*parts: PyTree) -> PyTree:
        if isinstance(parts[0], jax.Array):
            return jnp.concatenate(parts)
        from jax.experimental.sparse import bcoo_concatenate

        # An empty place points just past its matrix, so puts a zero in the next one's first row.
        return bcoo_concatenate(parts, dimension=0)

    return jax.tree.map(joined, *batches, is_leaf=lambda x: hasattr(x, "nse"))
