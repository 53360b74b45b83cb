"""Test that a loss is a mean over rows, as joining the results of several batches assumes.

Cut two pieces of equal size in half, and swap their second halves. A mean over rows gives the same
sum for the two new pieces as for the old ones, and so does a count. A mean over unmasked tokens
does not. Each row keeps its place in its piece, so under one key it also keeps its dropout mask.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.trees import Array, PyTree
from jaxgd._jax.dependence import Dependence, trace_dependence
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

_HALVES = 6  # the stretches of rows that one test draws

# The tolerances are shares of the loss. An untrained model has much the same loss on every token,
# so a loss that is seen to divide by a count gets a tight one. Any other loss may have passed
# through half precision or cancellation, and must be far off to fail.
_TIGHT, _LOOSE = 2e-5, 2e-2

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
COUNTS_ERROR = (
    "with microbatch, the integers in aux are added up over the pieces of a batch, but one of them "
    "is not a sum over rows. Return it with one entry for each row, or as a float to average it."
)


class Findings(NamedTuple):
    """What a test has found. Each is a boolean array of no axes.

    Attributes:
        is_flat: Whether every piece had the same loss, which shows nothing.
    """

    mean_differs: Array
    counts_differ: Array
    is_flat: Array


class _Tested(NamedTuple):
    means: jax.Array
    counts: jax.Array


class MeanCheck:
    """The test for one loss, and for batches of one shape."""

    def __init__(
        self,
        stepper: Stepper,
        schema: Schema,
        batch: BatchShapes,
        piece_size: int,
        evaluate: Callable[[PyTree, PyTree, PyTree], Evaluation],
        is_validation: bool,
    ) -> None:
        self.batch = batch
        self._placement, self._schema = stepper.placement, schema
        self._evaluate, self._is_validation = evaluate, is_validation
        self._stepper = stepper
        self._half, self._is_odd = max(1, piece_size // 2), piece_size > 1 and piece_size % 2 == 1
        rows, firsts = list(batch), jax.ShapeDtypeStruct((2,), np.int32)
        self._examples = stepper.point_shapes, rows, rows, firsts
        self._staged: Staged | None = None
        # Only the dependence is wanted, but tracing through the stepper keeps captured values fresh.
        stepper.stage(self._trace_dependence, *self._examples)

        dtypes = self._dependence.nonlinear_dtypes
        self.is_suspect = bool(dtypes)
        self._tolerance = _TIGHT if dtypes and min(x.itemsize for x in dtypes) >= 4 else _LOOSE
        has_statistics = any(jax.tree.leaves(jax.tree.map(_is_floating, stepper.shapes.state)))
        # Batch statistics are those of each piece, as microbatches have them by their nature.
        excused = is_validation or has_statistics
        self._tests_mean = stepper.step.loss.weight is None and (self.is_suspect or not excused)

    @classmethod
    def of_microbatches(cls, stepper: Stepper, batch: BatchShapes) -> "MeanCheck | None":
        """The test that a run's steps need on such batches, if any."""
        step = stepper.step
        if step.microbatch is None or batch[0].shape[0] <= step.microbatch:
            return None
        if step.loss.weight is not None and not step.loss.has_aux:
            return None

        def evaluate(params: PyTree, state: PyTree, piece: PyTree) -> Evaluation:
            return step.loss.value(params, state, piece, step.key(0))

        check = cls(stepper, stepper.schema, batch, step.microbatch, evaluate, False)
        return check if check._tests_mean or any(check._is_count) else None

    @classmethod
    def of_validation(cls, scorer: Scorer, batch: BatchShapes) -> "MeanCheck | None":
        """The test that validation needs on such batches, if any."""
        step, size = scorer.stepper.step, batch[0].shape[0]
        if step.loss.weight is not None or jax.config.jax_disable_jit:
            return None
        piece_size = min(size, step.microbatch or size)
        try:
            check = cls(scorer.stepper, scorer.schema, batch, piece_size, scorer.evaluation, True)
        except (TypeError, ValueError):
            if size > 1:
                raise
            return None  # a loss for single rows need not take the two that the test joins
        return check if check._tests_mean else None

    def __call__(self, point: Point, batches: Batches, count: int, seed: int = 0) -> Findings:
        """Test at `point`, on rows drawn from the first `count` of `batches`."""
        size = self.batch[0].shape[0]
        starts = size - self._half + 1
        drawn = np.random.default_rng(seed).choice(
            count * starts, min(_HALVES, count * starts), False
        )
        halves = np.stack(np.divmod(np.resize(drawn, _HALVES), starts), axis=1)
        others = np.roll(halves, 1, axis=0)
        pieces = np.array([[halves, halves], [halves, others], [others, halves]], np.int32)
        self._staged = self._staged or self._stepper.stage(self._on_piece, *self._examples)
        return launch(
            _swap_halves,
            self._staged,
            point,
            batches,
            pieces.transpose(0, 2, 1, 3).reshape(-1, 2, 2),
            size=size,
            placement=self._placement,
            tolerance=self._tolerance if self._tests_mean else np.inf,
        )

    def _piece(self, left: list[jax.Array], right: list[jax.Array], firsts: jax.Array) -> PyTree:
        """A piece whose halves start at the rows `firsts` of two batches."""
        parts = [
            self._schema.batch(left, firsts[0], self._half),
            self._schema.batch(right, firsts[1], self._half),
        ]
        if self._is_odd:
            parts.append(self._schema.batch(left, firsts[0], 1))
        piece = jax.tree.map(_joined, *parts, is_leaf=lambda x: hasattr(x, "nse"))
        return self._placement.split_rows(piece) if not any(self._schema.sparse) else piece

    def _trace_dependence(self, point: Point, *source: PyTree) -> None:
        evaluate = functools.partial(self._evaluate, *self._stepper.trees_of(point))
        self._dependence: Dependence = trace_dependence(evaluate, self._piece(*source))
        shapes, depends = self._dependence.shapes.aux, self._dependence.depends.aux
        self._is_count = jax.tree.leaves(jax.tree.map(is_count, shapes, depends))

    def _on_piece(self, point: Point, *source: PyTree) -> _Tested:
        seen = self._evaluate(*self._stepper.trees_of(point), self._piece(*source))
        aux = jax.tree.leaves(seen.aux)
        if self._is_validation:
            return _Tested(jnp.array([seen.value, *aux], float), jnp.zeros(0, int))
        # An entry with a value for each row passes as a count does, since rows keep their places.
        counts = [x.ravel() for x, chosen in zip(aux, self._is_count, strict=True) if chosen]
        return _Tested(
            jnp.array([seen.value], float), jnp.concatenate([jnp.zeros(0, int), *counts])
        )


def _is_floating(x: jax.ShapeDtypeStruct) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _joined(*parts: PyTree) -> PyTree:
    """The rows of several arrays, or of several sparse matrices."""
    if isinstance(parts[0], jax.Array):
        return jnp.concatenate(parts)
    from jax.experimental.sparse import bcoo_concatenate

    # An empty place points just past its matrix, and so holds a zero in the next one's first row.
    return bcoo_concatenate(parts, dimension=0)


def _swap_halves(
    evaluate: Staged,
    point: Point,
    batches: Batches,
    pieces: jax.Array,
    *,
    size: int,
    placement: Placement,
    tolerance: float,
) -> Findings:
    """`pieces` has, for each half of each piece, the index of its batch and its first row."""

    def on_piece(halves: jax.Array) -> _Tested:
        left, right = (batches.read(index, size, placement) for index in halves[:, 0])
        return evaluate(point, left, right, halves[:, 1])

    def change(x: jax.Array) -> jax.Array:
        own, crossed, crossed_back = x.reshape(3, _HALVES, x.shape[1])
        return crossed + crossed_back - own - jnp.roll(own, 1, axis=0)

    means, counts = lax.map(on_piece, pieces)
    # A piece with no tokens has the mean 0/0, which compares as false.
    limit = tolerance * jnp.nanmax(abs(means), axis=0)
    return placement.constrain(
        Findings(
            mean_differs=jnp.any(abs(change(means)) > limit),
            counts_differ=jnp.any(change(counts) != 0),
            is_flat=jnp.nanmax(means[:, 0]) - jnp.nanmin(means[:, 0]) <= limit[0],
        )
    )
