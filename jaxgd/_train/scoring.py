"""Score a point on batches without training it: for validation, and to compare two points."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import checks
from jaxgd._core.scalars import is_metric
from jaxgd._core.trees import PyTree, at_least_float32, is_array
from jaxgd._jax.launch import launch
from jaxgd._jax.staging import Staged
from jaxgd._train.data.block import Batches
from jaxgd._train.data.table import Schema, Table
from jaxgd._train.devices.placement import Placement
from jaxgd._train.loop import put_row
from jaxgd._train.loss import Batch, Evaluation
from jaxgd._train.pieces import Pieces
from jaxgd._train.state import Point
from jaxgd._train.stepper import BatchShapes, Stepper

Scores = TypeVar("Scores", jax.Array, np.ndarray)


class Score(NamedTuple):
    """A mean loss and its metrics by name. Each is a float, a traced scalar or a column of them."""

    value: PyTree
    metrics: dict[str, PyTree]


class Scorer:
    """Evaluates `validation_loss` at a point, or without one the training loss."""

    def __init__(
        self, stepper: Stepper, schema: Schema, function: Callable[..., PyTree] | None
    ) -> None:
        self.stepper, self.schema, self._function = stepper, schema, function
        self._staged: dict[BatchShapes, Staged] = {}
        self._names: list[str] | None = None

    def score(self, params: PyTree, state: PyTree, batch: PyTree) -> Score:
        """The score of one batch, whatever its weight."""
        step = self.stepper.step
        if self._function is not None:
            return checked_score(step.loss.call(self._function, params, state, batch, None))
        value, (_, aux) = step.loss.evaluate(params, state, batch, step.key(0))
        full = self.stepper.outcome.aux
        names = [k for k, x in full.items() if _is_scalar(x)] if isinstance(full, dict) else []
        return Score(at_least_float32(value), {str(name): aux[name] for name in names})

    def on_batches(self, point: Point, batches: Batches, size: int, span: PyTree) -> jax.Array:
        """A row for each batch: its weight, then its value and its metrics. See `means`.

        The batches have `size` rows, and those outside the `span` of indices get a row of zeros.
        """
        stepper, batch = self.stepper, batches.shapes(size)
        if batch not in self._staged:
            self._staged[batch] = stepper.stage(self._evaluate, stepper.point_shapes, list(batch))
            names = sorted(self._staged[batch].out_shape.aux)
            if self._names not in (None, names):
                raise ValueError(
                    "validation_loss must return the same metrics for each batch, "
                    f"got {self._names} and then {names}"
                )
            self._names = names
        staged, placement = self._staged[batch], stepper.placement
        return launch(score_batches, staged, point, batches, span, size=size, placement=placement)

    def _evaluate(self, point: Point, rows: list[jax.Array]) -> Evaluation:
        """A batch's score, in microbatches if the run's steps use them."""
        stepper, (params, state) = self.stepper, self.stepper.trees_of(point)
        batch, most = Batch(rows, self.schema, stepper.placement), stepper.step.microbatch
        evaluate = functools.partial(self.evaluation, params, state)
        if most is None or batch.size <= most:
            return evaluate(batch.whole())

        def evaluate_piece(_state: None, piece: PyTree, _key: jax.Array | None) -> Evaluation:
            return evaluate(piece)

        pieces = Pieces(evaluate_piece, None, batch, None, most, gives_scalars=True)
        return pieces.evaluate(evaluate_piece)

    def evaluation(self, params: PyTree, state: PyTree, batch: PyTree) -> Evaluation:
        """The score of one batch with its weight. The metrics are the aux."""
        value, metrics = self.score(params, state, batch)
        return self.stepper.step.loss.weighed(Evaluation(value, None, metrics), None, batch)

    def named(self, scalars: PyTree) -> Score:
        """The score whose value and metrics are these scalars, in the order of their names."""
        return Score(scalars[0], dict(zip(self._names or (), scalars[1:], strict=True)))

    def over_table(self, point: Point, table: Table, batch_size: int) -> Score:
        """Under a transformation, the weighted mean over a table on the device."""
        size = min(batch_size, table.rows)
        count, rest = divmod(table.rows, size)
        scores = [self._on_rows(point, table, 0, count, size)]
        if rest:
            scores.append(self._on_rows(point, table, count * size, 1, rest))
        return self.named(means(jnp.concatenate(scores)))

    def _on_rows(self, point: Point, table: Table, first: int, count: int, size: int) -> jax.Array:
        parts = (x[first : first + count * size] for x in table.leaves)
        batches = Batches([x.reshape(count, size, *x.shape[1:]) for x in parts])
        return self.on_batches(point, batches, size, (0, count))


def means(scores: Scores) -> Scores:
    """The weighted mean of each scalar, from rows that start with their weight."""
    shares = scores[:, :1] / scores[:, 0].sum()
    return (shares * scores[:, 1:]).sum(0)


def score_batches(
    evaluate: Staged,
    point: Point,
    batches: Batches,
    span: PyTree,
    *,
    size: int,
    placement: Placement,
) -> jax.Array:
    """The compiled loop behind `Scorer.on_batches`."""

    def score(index: jax.Array, scores: jax.Array) -> jax.Array:
        seen = evaluate(point, batches.read(index, size, placement))
        weight = size if seen.weight is None else seen.weight
        row = jnp.array([weight, seen.value, *jax.tree.leaves(seen.aux)], scores.dtype)
        return put_row(scores, row, index)

    scalars = [evaluate.out_shape.value, *jax.tree.leaves(evaluate.out_shape.aux)]
    blank = jnp.zeros((batches.capacity, 1 + len(scalars)), jnp.result_type(jnp.float32, *scalars))
    return placement.constrain(lax.fori_loop(span[0], span[1], score, blank))


def _is_scalar(x: PyTree) -> bool:
    return hasattr(x, "dtype") and is_metric(x)


def checked_score(out: PyTree) -> Score:
    """What `validation_loss` returned, or an error if that has the wrong form."""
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
