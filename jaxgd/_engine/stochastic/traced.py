"""A fixed-length stochastic run as pure scans, for use under `jit`, `vmap` and `grad`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.recording import default_stride
from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, all_finite, cast_like, max_abs, select, total_bytes
from jaxgd._data.block import take_rows
from jaxgd._data.order import Order
from jaxgd._data.table import Table
from jaxgd._engine.stochastic import safeguard
from jaxgd._engine.stochastic.block_loop import padded_like, zeros
from jaxgd._engine.stochastic.settings import Settings
from jaxgd._engine.stochastic.step import (
    Carry,
    Outcome,
    Problem,
    answer,
    unsqueezed,
    widened,
)
from jaxgd._engine.stochastic.traced_records import Seen, TracedFallback, TracedRecords

# Small, since `vmap` multiplies a block by the number of runs.
_BLOCK_BYTES = 2**17
_BLOCK_STEPS = 1024

_Moving = tuple[Carry, PyTree]  # the carry and the last aux


class _Loop(NamedTuple):
    moving: _Moving
    records: TracedRecords
    fallback: TracedFallback
    epoch_sums: jax.Array
    recent_sums: jax.Array
    last_sums: jax.Array
    first_bad_step: jax.Array


class TracedRun:
    def __init__(
        self, problem: Problem, start: Any, table: Table, order: Order, settings: Settings
    ) -> None:
        self._problem, self._table, self._order = problem, table, order
        self._total, self._record_params = settings.steps, settings.record_params
        self._stride = settings.record_every or default_stride(settings.steps)
        reached = order.tail[: max(0, self._total - order.epoch_steps + len(order.tail))]
        self._sizes = list(dict.fromkeys((order.size, *reached)))
        carry = problem.start(*start)
        after_step, self._full = self._shapes_after_step(carry, order.size)
        self._start = widened(carry, after_step)
        self._tolerant = safeguard.skips_bad_steps(carry.rule_state)
        step_bytes = order.size * table.row_bytes + self._record_params * total_bytes(carry.params)
        most = max(1, min(_BLOCK_STEPS, _BLOCK_BYTES // step_bytes))
        self._stretch, self._length = _lengths(self._total, most)
        self._blocks = -(-self._total // self._length)

    def execute(self) -> Result:
        total, origin, figures = self._total, _point(self._start), _figures(zeros(self._full))
        count = -(-total // self._stride) + 1
        loop = _Loop(
            (self._start, zeros(self._full.aux)),
            TracedRecords.blank(count, figures, origin[0] if self._record_params else None),
            TracedFallback(origin, jnp.array(jnp.inf, figures.dtype)),
            jnp.zeros(2, figures.dtype),
            jnp.zeros(2, figures.dtype),
            jnp.zeros(2, figures.dtype),
            jnp.int32(total + 1),
        )
        firsts = jnp.arange(self._blocks, dtype=jnp.int32) * self._length
        loop, _ = lax.scan(lambda *x: (self._take_block(*x), None), loop, firsts)

        carry, aux = loop.moving
        history = loop.records.history(self._stride, total, self._full)
        recent_loss = loop.recent_sums[1] / loop.recent_sums[0]
        cause, worsened = self._verdict(loop, history, recent_loss)
        params, state = select(cause >= Cause.NOT_FINITE, loop.fallback.point, _point(carry))
        last_params = select(cause == Cause.BLOW_UP, answer(carry), params)
        steps = jnp.minimum(loop.first_bad_step, total) * (cause != Cause.BAD_START)
        return Result(
            params=self._problem.layout.merge(params),
            value=None,
            steps=steps,
            evaluations=steps + (history.evaluations - history.step)[-(-steps // self._stride)],
            grad_norm=history.grad_norm[-1],
            cause=cause,
            history=history,
            rule_state=carry.rule_state,
            aux=self._unpadded(aux),
            state=state,
            train_loss=loop.epoch_sums[1] / loop.epoch_sums[0],
            recent_loss=recent_loss,
            last_params=self._problem.layout.merge(last_params),
            worsened=worsened & (cause < Cause.NOT_FINITE),
        )

    def _take_block(self, loop: _Loop, first: jax.Array) -> _Loop:
        order, total = self._order, self._total
        numbers = first + jnp.arange(self._length, dtype=jnp.int32)
        inputs = jax.tree.map(
            lambda x: x.reshape(self._length // self._stretch, self._stretch, *x.shape[1:]),
            (numbers, self._rows(first, self._length)),
        )
        carried = loop.moving, loop.fallback, loop.first_bad_step
        (moving, fallback, first_bad_step), seen = lax.scan(self._take_stretch, carried, inputs)
        seen = jax.tree.map(lambda x: x.reshape(self._length, *x.shape[2:]), seen)
        weighted = self._weighted(numbers, seen)

        def sums_from(step: int) -> jax.Array:
            return jnp.where((numbers >= step)[:, None], weighted[:, :2], 0).sum(0)

        return _Loop(
            moving,
            loop.records.add(numbers, weighted, seen, self._stride, total),
            fallback,
            loop.epoch_sums + sums_from((total - 1) // order.epoch_steps * order.epoch_steps),
            loop.recent_sums + sums_from(total - safeguard.recent_steps(total)),
            loop.last_sums + sums_from(total - 1),
            first_bad_step,
        )

    def _take_stretch(self, carried: Any, inputs: tuple[jax.Array, Any]) -> tuple[Any, Seen]:
        """A few steps, whose losses judge the point that they start from."""
        (before, fallback, first_bad_step), numbers, total = carried, inputs[0], self._total
        moving, seen = lax.scan(self._step, before, inputs)
        weighted = self._weighted(numbers, seen)
        healthy = (first_bad_step > total) & (numbers[-1] < total)
        fallback = fallback.consider(_point(before[0]), weighted, healthy)
        sound = (jnp.isfinite(seen.figures[:, 0]) | self._tolerant) & ~seen.spoils_state
        sound &= all_finite(moving[0].params) | (numbers != jnp.minimum(numbers[-1], total - 1))
        first_bad_step = jnp.minimum(first_bad_step, jnp.where(sound, total + 1, numbers + 1).min())
        return (moving, fallback, first_bad_step), seen

    def _weighted(self, numbers: jax.Array, seen: Seen) -> jax.Array:
        """For each step its rows, then each figure times the rows."""
        sizes = jnp.array(self._sizes)[self._kind(numbers)] * (numbers < self._total)
        return jnp.column_stack([jnp.ones_like(seen.grad_norms), seen.figures]) * sizes[:, None]

    def _step(self, moving: _Moving, inputs: tuple[jax.Array, Any]) -> tuple[_Moving, Seen]:
        """A full step, a short one, or none once the last block is past the budget."""
        number = inputs[0]
        branches: list[Any] = [functools.partial(self._step_on, size) for size in self._sizes]
        if self._blocks * self._length > self._total:
            branches.append(lambda moving, *_: (moving, *_summary(zeros(self._full))))
        which = jnp.where(number < self._total, self._kind(number), len(branches) - 1)
        moving, figures, norm, spoils = lax.switch(
            which.astype(jnp.int32), branches, moving, *inputs
        )
        params = answer(moving[0]) if self._record_params else None
        return moving, Seen(figures, norm, spoils, params)

    def _step_on(self, size: int, moving: _Moving, number: jax.Array, rows: Any) -> Any:
        batch = self._table.structure.unflatten([x[:size] for x in rows])
        carry, outcome = self._problem.step(moving[0], batch, number)
        outcome = outcome._replace(aux=unsqueezed(outcome.aux, self._full.aux))
        aux = jax.tree.map(padded_like, outcome.aux, self._full.aux)
        return (cast_like(carry, moving[0]), aux), *_summary(outcome)

    def _verdict(
        self, loop: _Loop, history: History, recent_loss: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The cause, and whether the run has worsened."""
        origin, end = lax.stop_gradient((_point(self._start), _point(loop.moving[0])))
        first_batch_is_sound = all_finite((history.value[0], history.grad_norm[0])) | self._tolerant
        frozen = safeguard.is_frozen(jax.tree.leaves(origin[0]), jax.tree.leaves(end[0]), jnp)
        losses = history.value[0], recent_loss, loop.last_sums[1] / loop.last_sums[0]
        suspect = safeguard.may_have_risen(*losses, history.step, history.grad_norm, jnp)
        rise = safeguard.Rise(
            *(x & suspect for x in self._compare_with_start(origin, end, history))
        )
        findings = {
            Cause.BAD_START: ~(all_finite(origin[0]) & first_batch_is_sound),
            Cause.NOT_FINITE: loop.first_bad_step <= self._total,
            Cause.BLOW_UP: rise.blown_up,
            Cause.NO_PROGRESS: (history.grad_norm[-1] > 0) & frozen,
        }
        causes = list(map(int, findings))
        return jnp.select(list(findings.values()), causes, int(Cause.BUDGET_USED)), rise.worsened

    def _compare_with_start(self, origin: Any, end: Any, history: History) -> safeguard.Rise:
        """Single batches differ widely, so a rise in the history is checked on the same rows."""
        rows = lax.stop_gradient(self._rows(0, min(self._length, safeguard.SCORED_STEPS)))
        batches = self._table.structure.unflatten(rows)

        def mean_loss(point: Any) -> jax.Array:
            return lax.map(functools.partial(self._problem.value, *point), batches).mean()

        before, after = lax.map(mean_loss, jax.tree.map(lambda *x: jnp.stack(x), origin, end))
        travel = safeguard.relative_travel(jax.tree.leaves(origin[0]), jax.tree.leaves(end[0]), jnp)
        before = jnp.fmax(before, history.value[0])
        return safeguard.Rise.of(before, after, history.step, history.grad_norm, travel, jnp)

    def _rows(self, first: Any, count: int) -> list[jax.Array]:
        indices = self._order.indices(jnp.asarray(self._problem.seed_words), first, count)
        return [take_rows(x, indices) for x in self._table.leaves]

    def _kind(self, number: Any) -> Any:
        """Where in `_sizes` the size of a step's batch is."""
        order, kind = self._order, 0 * number
        for place, size in enumerate(order.tail, order.epoch_steps - len(order.tail)):
            if place < self._total:
                kind += (number % order.epoch_steps == place) * self._sizes.index(size)
        return kind

    def _shapes_after_step(self, carry: Carry, size: int) -> tuple[Carry, Outcome]:
        batch = self._table.structure.unflatten(self._table.batch_shapes(size))
        return jax.eval_shape(self._problem.step, carry, batch, jnp.int32(0))

    def _unpadded(self, aux: PyTree) -> PyTree:
        if not (self._problem.has_aux and (kind := self._kind(self._total - 1))):
            return aux
        shapes = self._shapes_after_step(self._start, self._sizes[kind])[1].aux
        shapes = jax.eval_shape(unsqueezed, shapes, aux)
        return jax.tree.map(lambda x, like: x[tuple(map(slice, like.shape))], aux, shapes)


def _lengths(total: int, most: int) -> tuple[int, int]:
    """The steps in a stretch and in a block, which overshoot `total` as little as they can."""
    longest = min(most, max(4, total // 8), safeguard.SCORED_STEPS)
    choices = []
    for stretch in range(longest, longest // 2, -1):
        stretches = -(-total // stretch)
        blocks = -(-stretches // (most // stretch))
        choices.append((stretch, -(-stretches // blocks) * stretch))
    return min(choices, key=lambda choice: -total % choice[1])


def _point(carry: Carry) -> tuple[PyTree, PyTree]:
    return answer(carry), carry.state


def _figures(outcome: Outcome) -> jax.Array:
    return jnp.array(outcome.figures, outcome.loss.dtype)


def _summary(outcome: Outcome) -> tuple[jax.Array, jax.Array, jax.Array]:
    norm = max_abs(lax.stop_gradient(outcome.grad)).astype(outcome.loss.dtype)
    spoils_state = jnp.array(False) if outcome.spoils_state is None else outcome.spoils_state
    return _figures(outcome), norm, spoils_state
