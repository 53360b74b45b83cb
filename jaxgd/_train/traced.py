"""A run of fixed length with no driver, for use under `jit`, `vmap` and `grad`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core import in_study
from jaxgd._core.recording import default_stride
from jaxgd._core.result import Result
from jaxgd._core.scalars import hyperparameters
from jaxgd._core.status import Cause
from jaxgd._core.trees import Array, PyTree, all_finite, select, total_bytes
from jaxgd._train import loop, safeguard
from jaxgd._train.data.block import Batches, batch_sizes, take_rows
from jaxgd._train.data.order import Order
from jaxgd._train.data.table import Table
from jaxgd._train.history import RECENT_STEPS, Records, records_touched
from jaxgd._train.loop import Schedule
from jaxgd._train.mean_check import VALIDATION_WARNING, CountCheck, MicrobatchTests
from jaxgd._train.report import result_of
from jaxgd._train.scoring import Score, Scorer, means
from jaxgd._train.settings import Settings
from jaxgd._train.state import FlatState, Point
from jaxgd._train.stepper import Stepper
from jaxgd._train.validation import with_validations

# Small, since `vmap` multiplies a block by the number of runs.
_BLOCK_BYTES = 2**17
_BLOCK_STEPS = 1024
_COPIED_TABLE_BYTES = 2**20  # with more, a lazy run falls back on its start


Validate = Callable[[Point], Score]


class _Stretch(NamedTuple):
    """A few steps' inputs: the first step, the row numbers, and the rows if those are small."""

    first: jax.Array
    indices: jax.Array
    rows: list[jax.Array] | None


class _Scanned(NamedTuple):
    state: FlatState
    aux: list[jax.Array]
    records: Records
    fallback: Point  # as in `safeguard.Fallback`, among the points at which stretches begin
    fallback_loss: jax.Array
    failed_at: jax.Array


class TracedRun:
    """Scans periods between validations, their blocks of rows, and those blocks' stretches."""

    def __init__(
        self, stepper: Stepper, table: Table, order: Order, words: Array, settings: Settings
    ) -> None:
        self._stepper, self._table, self._order, self._words = stepper, table, order, words
        self._total = total = settings.steps
        self._period = min(total, settings.validate_every or total)
        self._stride = settings.record_every or default_stride(total)
        self._fitting = min(_BLOCK_STEPS, _BLOCK_BYTES // (order.size * table.row_bytes))
        self._stretch, self._length = _lengths(total, self._period, self._fitting)
        has_gaps = self._period % self._length or total % self._period
        reached = order.tail if total > order.epoch_steps - len(order.tail) else ()
        tables = [stepper.point_shapes.params[index] for index in stepper.tables]
        self._renews_fallback = total_bytes(tables) <= _COPIED_TABLE_BYTES
        self._injected = hyperparameters(stepper.shapes.rule_state) if in_study.is_active() else {}
        self._plan = dataclasses.replace(
            stepper.plan,
            hyperparameters=tuple(self._injected.values()) or None,
            tail=reached,
            max_records=records_touched(self._stretch, self._stride),
            schedule=Schedule.WHOLE_BLOCK_WITH_GAPS if has_gaps else Schedule.WHOLE_BLOCK,
        )

    def execute(self, validate: Validate | None) -> Result:
        """Take all of the run's steps."""
        first, take_period = self._first_carry(), functools.partial(self._take_period, validate)
        firsts = jnp.arange(0, self._total, self._period, dtype=jnp.int32)
        carry, scores = lax.scan(take_period, first, firsts)
        return self._result(first.state, carry, validate, scores)

    def _first_carry(self) -> _Scanned:
        stepper, total, records = self._stepper, self._total, -(-self._total // self._stride) + 1
        start, origin, scalars = stepper.first_state(), stepper.origin(), stepper.outcome.scalars
        room = records + self._plan.max_records
        kept = stepper.point_shapes.params if stepper.plan.max_records else []
        return _Scanned(
            start,
            loop.zeros(jax.tree.leaves(stepper.outcome.aux)),
            Records.blank(jnp, room, scalars, self._plan.diagnostics_count, kept),
            origin,
            jnp.array(jnp.inf, scalars.dtype),
            jnp.int32(total + 1),
        )

    def _result(
        self, start: FlatState, carry: _Scanned, validate: Validate | None, scores: Score | None
    ) -> Result:
        """The result of the steps from `start` to `carry`. `scores` are those after each period."""
        stepper, total, records = self._stepper, self._total, -(-self._total // self._stride) + 1
        origin, firsts = stepper.origin(), jnp.arange(0, total, self._period, dtype=jnp.int32)
        trimmed, end = carry.records.trimmed(records), stepper.point(carry.state)
        cause, worsened = self._verdict(trimmed, origin, end, carry.failed_at <= total)
        diverged = cause >= Cause.NOT_FINITE
        point = select(diverged, carry.fallback, end)
        steps = jnp.minimum(carry.failed_at, total) * (cause != Cause.BAD_START)
        history, value = trimmed.history(stepper.outcome.aux, stepper.shapes.params), None
        injected = dict(zip(self._injected, trimmed.columns.diagnostics.T[2:], strict=True))
        metrics = in_study.with_injected(history.metrics, injected)
        history = dataclasses.replace(history, metrics=metrics)
        if validate:
            ends = lax.map(validate, _stacked(origin, point))
            at, value = jnp.append(firsts, total), ends.value[1]
            scores = jax.tree.map(
                lambda a, b: jnp.where(at <= steps, jnp.append(a[0], b), jnp.nan), ends, scores
            )
            history = with_validations(history, at, scores)
        # What a rule has learnt from a divergence is of no use at the point that is returned.
        rule_states = (stepper.rule_state_of(x.rule_state) for x in (start, carry.state))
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
        self, validate: Validate | None, carry: _Scanned, first: jax.Array
    ) -> tuple[_Scanned, Score | None]:
        """The steps from `first` up to the next validation, and that validation."""
        stop = first + jnp.minimum(self._period, self._total - first)

        def take_block(carry: _Scanned, first: jax.Array) -> tuple[_Scanned, None]:
            firsts = first + jnp.arange(0, self._length, self._stretch, dtype=jnp.int32)
            indices = self._indices(first, self._length).reshape(len(firsts), self._stretch, -1)
            is_small = self._length <= self._fitting
            rows = [take_rows(x, indices) for x in self._table.leaves] if is_small else None
            take = functools.partial(self._take_stretch, stop)
            return lax.scan(take, carry, _Stretch(firsts, indices, rows))

        firsts = first + jnp.arange(0, self._period, self._length, dtype=jnp.int32)
        carry, _ = lax.scan(take_block, carry, firsts)
        return carry, validate(self._stepper.point(carry.state)) if validate else None

    def _take_stretch(
        self, stop: jax.Array, carry: _Scanned, inputs: _Stretch
    ) -> tuple[_Scanned, None]:
        """Take a few steps, whose losses judge the point that they start from."""
        (first, indices, rows), stepper, order = inputs, self._stepper, self._order
        batches = Batches(self._table.leaves, indices) if rows is None else Batches(rows)
        taken, plan = jnp.clip(stop - first, 0, self._stretch), self._plan
        span = loop.Span(
            start=jnp.int32(0),
            stop=taken,
            first_step=first,
            epoch_steps=jnp.int32(order.epoch_steps),
            stride=jnp.int32(self._stride),
        )
        steps = stepper.steps(batches, plan)
        take = _steps_in_place if stepper.tables else _steps
        state, report = take(plan, (carry.state, steps, batches, span, carry.aux))

        sizes = batch_sizes(order, first, self._stretch, jnp)
        is_taken = jnp.arange(self._stretch) < taken
        weights = (sizes if report.weights is None else report.weights) * is_taken
        epoch_start = (first + taken - 1) // order.epoch_steps * order.epoch_steps
        records = carry.records.add(first, taken, weights, report, self._stride, epoch_start)
        fallback, loss = held = carry.fallback, carry.fallback_loss
        if self._renews_fallback:
            loss = lax.stop_gradient(records.recent_loss(self._stretch))
            is_whole = (taken == self._stretch) & (carry.failed_at > self._total)
            is_better = is_whole & jnp.isfinite(loss) & (loss < carry.fallback_loss)
            fallback, loss = select(is_better, (stepper.point(carry.state), loss), held)
        failed_at = jnp.where(
            report.failed_at < taken, first + report.failed_at + 1, carry.failed_at
        )
        failed_at = jnp.minimum(failed_at, carry.failed_at)
        return _Scanned(state, report.aux, records, fallback, loss, failed_at), None

    def _verdict(
        self, records: Records, origin: Point, end: Point, failed: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The cause, and whether the run has worsened."""
        stepper, order, count = self._stepper, self._order, min(self._length, RECENT_STEPS)
        records, origin, end = lax.stop_gradient((records, origin, end))
        params = origin.params, end.params

        def mean_loss(point: Point) -> jax.Array:
            scorer = Scorer(stepper, self._table.schema, None)
            return means(scorer.on_batches(point, batches, order.size, (0, count)))[0]

        batches = Batches(self._table.leaves, self._indices(0, count))
        losses = lax.stop_gradient(lax.map(mean_loss, _stacked(origin, end)))
        rise = safeguard.rise_of(records, *params, lambda: losses)
        cause = safeguard.verdict(records, *params, rise, Cause.BUDGET_USED)
        first_batch = records.columns.sums[0, 1], records.columns.diagnostics[0]
        is_sound = all_finite(params[0]) & (all_finite(first_batch) | self._plan.skips_bad_steps)
        cause = jnp.where(failed, int(Cause.NOT_FINITE), cause)
        if check := MicrobatchTests.of(stepper, batches.shapes(order.size)):
            test = functools.partial(check, batches=batches, count=count)
            found = lax.map(test, _stacked(origin, end))
            # Nothing can be raised from inside a transformation, so the status must say it.
            interact = found.rows_interact & (not check.has_statistics)
            is_refused = jnp.any(found.is_no_mean | interact | found.counts_differ)
            cause = jnp.where(is_refused, int(Cause.NOT_A_MEAN), cause)
        return jnp.where(is_sound, cause, int(Cause.BAD_START)), rise.worsened

    def _indices(self, first: jax.Array | int, count: int) -> jax.Array:
        return jnp.asarray(self._order.indices(jnp.asarray(self._words), first, count))


def _steps(plan: loop.Plan, inputs: PyTree) -> tuple[FlatState, loop.BlockReport]:
    return loop.take_steps(*inputs, plan=plan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _steps_in_place(plan: loop.Plan, inputs: PyTree) -> tuple[FlatState, loop.BlockReport]:
    """The same steps in loops with no branch, since XLA copies a table that passes through one.

    Such loops have no reverse mode, so a derivative is that of the scan.
    """
    return _steps(dataclasses.replace(plan, schedule=Schedule.BETWEEN_LIMITS), inputs)


@_steps_in_place.defjvp
def _scanned_jvp(plan: loop.Plan, primals: PyTree, tangents: PyTree) -> PyTree:
    return jax.jvp(functools.partial(_steps, plan), primals, tangents)


def validation_of(scorer: Scorer, table: Table, batch_size: int) -> Validate:
    """The function that scores a point on a table.

    A transformed run cannot warn of what it computes, so it goes by the form of the loss alone.
    """
    size = min(batch_size, table.rows)
    is_split = table.rows > min(size, scorer.stepper.step.microbatch or size)
    if is_split and CountCheck.of_validation(scorer, table.batch_shapes(size)):
        warnings.warn(VALIDATION_WARNING, RuntimeWarning, stacklevel=4)
    return functools.partial(scorer.over_table, table=table, batch_size=batch_size)


def _lengths(total: int, period: int, fitting: int) -> tuple[int, int]:
    """The steps in a stretch and in a block, which overshoot a period as little as they can."""
    longest, most = min(period, max(4, total // 8), RECENT_STEPS), max(fitting, RECENT_STEPS)
    choices = []
    for stretch in range(longest, longest // 2, -1):
        stretches = -(-period // stretch)
        blocks = -(-stretches // (most // stretch))
        choices.append((stretch, -(-stretches // blocks) * stretch))
    return min(choices, key=lambda choice: -period % choice[1])


def _stacked(*points: Point) -> Point:
    """Points as one with a new first axis, for `lax.map`, which compiles its function once."""
    return jax.tree.map(lambda *x: jnp.stack(x), *points)
