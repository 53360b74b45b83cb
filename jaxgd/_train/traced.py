"""A run of fixed length with no driver, for use under `jit`, `vmap` and `grad`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.recording import default_stride
from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import all_finite, select
from jaxgd._train import loop, safeguard
from jaxgd._train.data.block import Batches, batch_sizes, take_rows
from jaxgd._train.data.order import Order
from jaxgd._train.data.table import Table
from jaxgd._train.history import RECENT_STEPS, Records, records_touched
from jaxgd._train.report import result_of
from jaxgd._train.settings import Settings
from jaxgd._train.stepper import Leaves, Stepper
from jaxgd._train.validation import Score, Scorer, with_validations

# Small, since `vmap` multiplies a block by the number of runs.
_BLOCK_BYTES = 2**17
_BLOCK_STEPS = 1024


class _Scanned(NamedTuple):
    leaves: Leaves
    aux: Leaves
    records: Records
    fallback: Leaves  # as in `safeguard.Fallback`, among the points at which stretches begin
    fallback_loss: jax.Array
    failed_at: jax.Array


class TracedRun:
    """Scans periods between validations, their blocks of rows, and those blocks' stretches."""

    def __init__(
        self, stepper: Stepper, table: Table, order: Order, words: Any, settings: Settings
    ) -> None:
        self._stepper, self._table, self._order, self._words = stepper, table, order, words
        self._total = total = settings.steps
        self._period = min(total, settings.validate_every or total)
        self._stride = settings.record_every or default_stride(total)
        self._fitting = min(_BLOCK_STEPS, _BLOCK_BYTES // (order.size * table.row_bytes))
        self._stretch, self._length = _lengths(total, self._period, self._fitting)
        reached = order.tail if total > order.epoch_steps - len(order.tail) else ()
        self._plan = dataclasses.replace(
            stepper.plan,
            tail=reached,
            kept=records_touched(self._stretch, self._stride),
            schedule="gaps" if self._period % self._length or total % self._period else "all",
        )

    def execute(self, validate: Callable[[Leaves], Score] | None) -> Result:
        stepper, total, records = self._stepper, self._total, -(-self._total // self._stride) + 1
        start, origin, figures = stepper.start(), stepper.origin(), stepper.outcome.figures
        kept = origin[: stepper.params_count] if stepper.plan.kept else []
        carry = _Scanned(
            start,
            loop.zeros(jax.tree.leaves(stepper.outcome.aux)),
            Records.blank(jnp, records + self._plan.kept, figures, 1, kept),
            origin,
            jnp.array(jnp.inf, figures.dtype),
            jnp.int32(total + 1),
        )
        firsts = jnp.arange(0, total, self._period, dtype=jnp.int32)
        carry, scores = lax.scan(functools.partial(self._take_period, validate), carry, firsts)

        trimmed, end = carry.records.trimmed(records), stepper.point(carry.leaves)
        cause, worsened = self._verdict(trimmed, origin, end, carry.failed_at <= total)
        diverged = cause >= Cause.NOT_FINITE
        point = select(diverged, carry.fallback, end)
        steps = jnp.minimum(carry.failed_at, total) * (cause != Cause.BAD_START)
        history, value = trimmed.history(stepper.outcome.aux, stepper.shapes.params), None
        if validate:
            ends = lax.map(validate, _stacked(origin, point))
            at, value = jnp.append(firsts, total), ends.value[1]
            scores = jax.tree.map(
                lambda a, b: jnp.where(at <= steps, jnp.append(a[0], b), jnp.nan), ends, scores
            )
            history = with_validations(history, at, scores)
        # What a rule has learnt from a divergence is of no use at the point that is returned.
        rule_states = (stepper.structure.unflatten(x).rule_state for x in (start, carry.leaves))
        last_batch = self._table.batch_shapes(int(batch_sizes(self._order, total - 1, 1)[0]))
        return result_of(
            stepper,
            trimmed,
            history,
            point,
            select(cause == Cause.BLOW_UP, end, point),
            value=value,
            steps=steps,
            cause=cause,
            rule_state=select(diverged, *rule_states),
            aux=stepper.unpadded(carry.aux, last_batch),
            worsened=worsened & ~diverged,
        )

    def _take_period(
        self, validate: Any, carry: _Scanned, first: jax.Array
    ) -> tuple[_Scanned, Any]:
        stop = first + jnp.minimum(self._period, self._total - first)

        def take_block(carry: _Scanned, first: jax.Array) -> tuple[_Scanned, None]:
            firsts = first + jnp.arange(0, self._length, self._stretch, dtype=jnp.int32)
            indices = self._indices(first, self._length).reshape(len(firsts), self._stretch, -1)
            is_small = self._length <= self._fitting
            rows = [take_rows(x, indices) for x in self._table.leaves] if is_small else None
            take = functools.partial(self._take_stretch, stop)
            return lax.scan(take, carry, (firsts, indices, rows))

        firsts = first + jnp.arange(0, self._period, self._length, dtype=jnp.int32)
        carry, _ = lax.scan(take_block, carry, firsts)
        return carry, validate and validate(self._stepper.point(carry.leaves))

    def _take_stretch(self, stop: jax.Array, carry: _Scanned, inputs: Any) -> tuple[_Scanned, None]:
        """A few steps, whose losses judge the point that they start from."""
        (first, indices, rows), stepper, order = inputs, self._stepper, self._order
        batches = Batches(self._table.leaves, indices) if rows is None else Batches(rows)
        taken, plan = jnp.clip(stop - first, 0, self._stretch), self._plan
        span = jnp.int32(0), taken, first, jnp.int32(order.epoch_steps), jnp.int32(self._stride)
        steps = stepper.steps(batches, plan)
        leaves, report = loop.take_steps(carry.leaves, steps, batches, span, carry.aux, plan=plan)

        sizes = batch_sizes(order, first, self._stretch, jnp) * (jnp.arange(self._stretch) < taken)
        epoch_start = (self._total - 1) // order.epoch_steps * order.epoch_steps
        records = carry.records.add(first, taken, sizes, report, self._stride, epoch_start)
        loss = lax.stop_gradient(records.recent_loss(self._stretch))
        is_fair = (taken == self._stretch) & (carry.failed_at > self._total) & jnp.isfinite(loss)
        offered, held = (stepper.point(carry.leaves), loss), (carry.fallback, carry.fallback_loss)
        fallback, loss = select(is_fair & (loss < carry.fallback_loss), offered, held)
        failed_at = jnp.where(report.failed < taken, first + report.failed + 1, carry.failed_at)
        failed_at = jnp.minimum(failed_at, carry.failed_at)
        return _Scanned(leaves, report.aux, records, fallback, loss, failed_at), None

    def _verdict(self, records: Records, origin: Leaves, end: Leaves, failed: Any) -> Any:
        """The cause, and whether the run has worsened."""
        stepper, order, count = self._stepper, self._order, min(self._length, RECENT_STEPS)
        records, origin, end = lax.stop_gradient((records, origin, end))
        params = origin[: stepper.params_count], end[: stepper.params_count]

        def mean_loss(point: Leaves) -> jax.Array:
            scorer = Scorer(stepper, self._table.schema, None)
            return scorer.on_slots(point, batches, order.size, (0, count))[:, 0].mean()

        batches = Batches(self._table.leaves, self._indices(0, count))
        losses = lax.stop_gradient(lax.map(mean_loss, _stacked(origin, end)))
        rise = safeguard.rise_of(records, *params, lambda: losses)
        cause = safeguard.verdict(records, *params, rise, Cause.BUDGET_USED)
        first_batch = records.columns.sums[0, 1], records.columns.gauges[0]
        is_sound = all_finite(params[0]) & (all_finite(first_batch) | self._plan.tolerant)
        cause = jnp.where(failed, int(Cause.NOT_FINITE), cause)
        return jnp.where(is_sound, cause, int(Cause.BAD_START)), rise.worsened

    def _indices(self, first: Any, count: int) -> jax.Array:
        return self._order.indices(jnp.asarray(self._words), first, count)


def _lengths(total: int, period: int, fitting: int) -> tuple[int, int]:
    """The steps in a stretch and in a block, which overshoot a period as little as they can."""
    longest, most = min(period, max(4, total // 8), RECENT_STEPS), max(fitting, RECENT_STEPS)
    choices = []
    for stretch in range(longest, longest // 2, -1):
        stretches = -(-period // stretch)
        blocks = -(-stretches // (most // stretch))
        choices.append((stretch, -(-stretches // blocks) * stretch))
    return min(choices, key=lambda choice: -period % choice[1])


def _stacked(*points: Leaves) -> Leaves:
    """For `lax.map`, which compiles its function once."""
    return jax.tree.map(lambda *x: jnp.stack(x), *points)
