"""The compiled loop over a block's steps, for eager and transformed runs alike."""

import dataclasses
import enum
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.trees import PyTree, at_least_float32
from jaxgd._jax.kernel import as_one_kernel, as_one_step
from jaxgd._jax.staging import Staged
from jaxgd._train.data.block import Batches
from jaxgd._train.devices.placement import Placement
from jaxgd._train.magnitude import largest_entry
from jaxgd._train.state import FlatState

Index = jax.Array | int  # of a batch in its block
GradientBuffers = dict[int, jax.Array]  # memory for some leaves of the gradient, by their index


class Schedule(enum.Enum):
    """How the loop goes through a block."""

    BETWEEN_LIMITS = enum.auto()  # the limits are inputs, so one program serves every chunk
    WHOLE_BLOCK = enum.auto()  # a scan, which unlike that loop has a reverse mode
    WHOLE_BLOCK_WITH_GAPS = enum.auto()  # a scan that passes over the batches past the limit


class Span(NamedTuple):
    """The steps to take: those of the block's batches from `start` up to `stop`.

    Attributes:
        first_step: The run's step to which batch 0 belongs.
        stride: The steps between records.
    """

    start: jax.Array
    stop: jax.Array
    first_step: jax.Array
    epoch_steps: jax.Array
    stride: jax.Array


class Steps(NamedTuple):
    """The traced step for each size of batch, and a function from the state to what is recorded."""

    by_size: dict[int, Staged]
    recorded_params: Staged | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """All that shapes the loop besides its inputs.

    Attributes:
        size: The rows of a full batch.
        tail: The rows in each of the short batches that end an epoch.
        shardings: Those of the state's leaves, on a mesh.
        skips_bad_steps: Whether a loss that is not finite is left to the rule.
        hyperparameters: With a log, their indices among the leaves of the rule's state.
        max_records: The most records of the parameters that one launch makes.
        group: How many steps an accelerator takes without asking the host.
        window: How many steps a CPU gathers the rows of at once.
        one_kernel: Whether the loop is small enough to be one CPU kernel. It then measures the
            gradient only at records, since that would double the cost of a step.
    """

    size: int
    placement: Placement
    shardings: tuple[jax.sharding.Sharding, ...]
    skips_bad_steps: bool
    hyperparameters: tuple[int, ...] | None
    max_records: int
    tail: tuple[int, ...] = ()
    schedule: Schedule = Schedule.BETWEEN_LIMITS
    group: int = 1
    window: int = 1
    one_kernel: bool = False

    @property
    def diagnostics_count(self) -> int:
        return 1 if self.hyperparameters is None else 2 + len(self.hyperparameters)

    def with_shardings(self, state: FlatState) -> FlatState:
        """Inside compiled code, keep each leaf of the state split as it was at the start."""
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, self.placement.constrain(leaves, list(self.shardings)))


class BlockReport(NamedTuple):
    """What the loop saw. An index that is the block's length stands for "none".

    Attributes:
        table: A row for each batch, with its `Outcome.scalars` and then its diagnostics: the
            gradient's largest entry, and for a log its length and each hyperparameter. The
            diagnostics are sure to be there only at a record and at the last step.
        weights: Each batch's weight, or `None` if that is its rows.
        params: The parameters before the first step, and then at each record in turn.
        aux: The last step's, padded to the shapes of a full batch's.
        failed_at: The first batch whose loss, parameters or model state was not finite.
        state_failed_at: The same for the model state alone, if that is floating.
    """

    table: jax.Array
    weights: jax.Array | None
    params: list[jax.Array]
    aux: list[jax.Array]
    failed_at: jax.Array
    state_failed_at: jax.Array | None


class _Carry(NamedTuple):
    state: FlatState
    table: jax.Array
    weights: jax.Array | None
    params: list[jax.Array]
    aux: list[jax.Array]
    state_failed_at: jax.Array | None
    rows_failed_at: jax.Array | None  # the first batch that left a row of a table not finite
    last_grad: list[jax.Array] | None  # only in one kernel
    buffers: GradientBuffers


class _Cursor(NamedTuple):
    next_batch: jax.Array
    carry: _Carry


class _Window(NamedTuple):
    """Some of a block's batches, the first of which has the index `first` in the block."""

    batches: Batches
    first: Index


def take_steps(
    state: FlatState,
    steps: Steps,
    batches: Batches,
    span: jax.Array | Span,
    aux: list[jax.Array] | None = None,
    *,
    plan: Plan,
) -> tuple[FlatState, BlockReport]:
    """Take the steps of a span, which may come as one array. `aux` is that of the step before."""
    return take_steps_into_buffers(state, {}, steps, batches, span, aux, plan=plan)[:2]


def take_steps_into_buffers(
    state: FlatState,
    buffers: GradientBuffers,
    steps: Steps,
    batches: Batches,
    span: jax.Array | Span,
    aux: list[jax.Array] | None = None,
    *,
    plan: Plan,
) -> tuple[FlatState, BlockReport, GradientBuffers]:
    """`take_steps`, with gradients written into `buffers`, which serve the next launch too.

    A CPU otherwise gets their memory from the system for each launch, at about the cost of a step.
    """
    loop = _Loop(steps, batches, Span(*span), plan)
    carry = loop.first_carry(state, aux, buffers)
    if plan.schedule is not Schedule.BETWEEN_LIMITS:
        carry = loop.scan_block(carry)
    elif plan.window > 1:
        carry = loop.run_in_windows(carry)
    else:
        carry = loop.run_span(carry)
    report = plan.placement.constrain(loop.report(carry))
    return plan.with_shardings(carry.state), report, carry.buffers


class _Loop:
    """The parts of `take_steps`, from the outermost loop to a single step."""

    def __init__(self, steps: Steps, batches: Batches, span: Span, plan: Plan) -> None:
        self._steps, self._batches, self._span, self._plan = steps, batches, span, plan
        self._length = batches.capacity
        self._outcome = steps.by_size[plan.size].out_shape[1]
        # For each size of batch, how many steps before an epoch's end it gives way to the next.
        self._handovers = {
            size: len(plan.tail) - i for i, size in enumerate((plan.size, *plan.tail))
        }

    def first_carry(
        self, state: FlatState, aux: list[jax.Array] | None, buffers: GradientBuffers
    ) -> _Carry:
        outcome, plan, recorded = self._outcome, self._plan, self._steps.recorded_params
        columns = outcome.scalars.size + plan.diagnostics_count
        params = zeros(recorded.out_shape if recorded else [], plan.max_records + 2)
        return _Carry(
            state=state,
            table=jnp.zeros((self._length, columns), outcome.scalars.dtype),
            weights=zeros(outcome.weight, self._length),
            params=self._with_record(params, state, 0),
            aux=zeros(jax.tree.leaves(outcome.aux)) if aux is None else aux,
            state_failed_at=None if outcome.state_failed is None else jnp.int32(self._length),
            rows_failed_at=jnp.int32(self._length) if outcome.written_rows else None,
            last_grad=zeros(outcome.grad) if plan.one_kernel else None,
            buffers=buffers,
        )

    def scan_block(self, carry: _Carry) -> _Carry:
        """Scan every batch of the block, choosing the step for its size as it comes."""
        block = _Window(self._batches, 0)
        branches: list[Callable[[jax.Array, _Carry], _Carry]]
        branches = [partial(self._step, size, block) for size in self._handovers]
        has_gaps = self._plan.schedule is Schedule.WHOLE_BLOCK_WITH_GAPS
        if has_gaps:
            branches.append(lambda _, carry: carry)

        def turn(carry: _Carry, index: jax.Array) -> tuple[_Carry, None]:
            left = self._left_in_epoch(index)
            branch = sum((left <= x for x in self._handovers.values() if x), jnp.int32(0))
            if has_gaps:
                branch = jnp.where(index < self._span.stop, branch, len(branches) - 1)
            return lax.switch(branch, branches, index, carry), None

        return lax.scan(turn, carry, jnp.arange(self._length, dtype=jnp.int32))[0]

    def run_in_windows(self, carry: _Carry) -> _Carry:
        """Take the span's steps, gathering the rows of several batches ahead of each few."""
        span, width = self._span, self._plan.window

        def run_window(at: _Cursor) -> _Cursor:
            first = jnp.minimum(at.next_batch, self._length - width)
            window = _Window(self._batches.gathered(first, width, span.start, span.stop), first)
            return self._run_until(window, jnp.minimum(span.stop, first + width), at)

        start = _Cursor(span.start, carry)
        return lax.while_loop(lambda at: at.next_batch < span.stop, run_window, start).carry

    def run_span(self, carry: _Carry) -> _Carry:
        """Take the span's steps, each of which reads its own rows."""
        start = _Cursor(self._span.start, carry)
        return self._run_until(_Window(self._batches, 0), self._span.stop, start).carry

    def _run_until(self, window: _Window, stop: jax.Array, at: _Cursor) -> _Cursor:
        segment = partial(self._run_segment, window, stop)

        def run_segments(at: _Cursor) -> _Cursor:
            return lax.while_loop(lambda at: at.next_batch < stop, segment, at)

        if self._plan.one_kernel:
            return as_one_kernel(run_segments, at)
        return run_segments(at) if self._plan.tail else segment(at)

    def _run_segment(self, window: _Window, stop: jax.Array, at: _Cursor) -> _Cursor:
        """Go on to `stop`, to the end of an epoch that has a tail, or in one kernel to a record.

        Each size of batch has a loop of its own, so that no step has to branch on its size.
        """
        (start, carry), plan, span = at, self._plan, self._span
        if plan.one_kernel:
            to_record = span.stride - lax.rem(span.first_step + start, span.stride)
            stop = start + jnp.minimum(stop - start, to_record)
        left, begin = self._left_in_epoch(start), start
        for size, handover in self._handovers.items():
            end = start + jnp.clip(left - handover, 0, stop - start) if plan.tail else stop
            step: Callable[[jax.Array, _Carry], _Carry] = partial(self._step, size, window)
            if plan.one_kernel:
                step = as_one_step(step)
            carry = _repeat(begin, end, step, carry, plan.group if size == plan.size else 1)
            begin = end
        if carry.last_grad:
            found = self._diagnostics(carry.state, carry.last_grad)
            table = put_row(carry.table, found, end - 1, column=self._outcome.scalars.size)
            carry = carry._replace(table=table)
        return _Cursor(end, carry)

    def _step(self, size: int, window: _Window, index: jax.Array, carry: _Carry) -> _Carry:
        """Read a batch of `size` rows, take its step, and note what the step saw."""
        plan, span = self._plan, self._span
        rows = window.batches.read(index - window.first, size, plan.placement)
        state, seen = self._steps.by_size[size](carry.state, rows, span.first_step + index)
        state = plan.with_shardings(state)
        aux = map(_padded_like, jax.tree.leaves(seen.aux), jax.tree.leaves(self._outcome.aux))
        buffers = {i: seen.grad[i] for i in carry.buffers}
        carry = carry._replace(state=state, aux=list(aux), buffers=buffers)

        if self._steps.recorded_params:
            records_before = lax.div(span.first_step + span.start, span.stride)
            record = lax.div(span.first_step + index, span.stride) - records_before + 1
            carry = carry._replace(params=self._with_record(carry.params, state, record))
        if carry.state_failed_at is not None:
            failed_at = jnp.where(seen.state_failed, index, self._length)
            carry = carry._replace(state_failed_at=jnp.minimum(carry.state_failed_at, failed_at))
        if carry.rows_failed_at is not None:
            failed_at = jnp.where(seen.tables_failed, index, self._length)
            carry = carry._replace(rows_failed_at=jnp.minimum(carry.rows_failed_at, failed_at))
        if carry.weights is not None:
            carry = carry._replace(weights=put_row(carry.weights, seen.weight, index))
        if plan.one_kernel:
            table = put_row(carry.table, seen.scalars, index)
            return carry._replace(table=table, last_grad=seen.grad)
        row = jnp.concatenate([seen.scalars, self._diagnostics(state, seen.grad)])
        return carry._replace(table=put_row(carry.table, row, index))

    def _left_in_epoch(self, index: jax.Array) -> jax.Array:
        """The steps from that of batch `index` to the end of its epoch."""
        span = self._span
        return span.epoch_steps - lax.rem(span.first_step + index, span.epoch_steps)

    def _diagnostics(self, state: FlatState, grad: list[jax.Array]) -> jax.Array:
        found = [largest_entry(grad, self._plan.placement)]
        if self._plan.hyperparameters is not None:
            found.append(jnp.sqrt(sum(jnp.sum(at_least_float32(abs(x)) ** 2) for x in grad)))
            found += [state.rule_state[i] for i in self._plan.hyperparameters]
        return jnp.array(found, self._outcome.scalars.dtype)

    def _with_record(
        self, records: list[jax.Array], state: FlatState, record: Index
    ) -> list[jax.Array]:
        params = self._steps.recorded_params(state) if self._steps.recorded_params else []
        return [put_row(buffer, x, record) for buffer, x in zip(records, params, strict=True)]

    def report(self, carry: _Carry) -> BlockReport:
        # Dense leaves are looked at only after the last step: an earlier fault shows in the loss.
        stop, never = self._span.stop, self._length
        tables = self._outcome.written_rows
        dense = [x for i, x in enumerate(carry.state.params) if i not in tables]
        is_finite = jnp.isfinite(largest_entry(dense, self._plan.placement)) if dense else True
        failed_at = jnp.where(is_finite | (stop == 0), never, stop - 1)
        if not self._plan.skips_bad_steps:
            indices = jnp.arange(self._length, dtype=jnp.int32)
            failed_at = jnp.where(jnp.isfinite(carry.table[:, 0]), failed_at, indices).min()
        for other in (carry.state_failed_at, carry.rows_failed_at):
            failed_at = failed_at if other is None else jnp.minimum(failed_at, other)
        return BlockReport(
            carry.table, carry.weights, carry.params, carry.aux, failed_at, carry.state_failed_at
        )


def _repeat(
    start: jax.Array,
    stop: jax.Array,
    body: Callable[[jax.Array, _Carry], _Carry],
    carry: _Carry,
    group: int,
) -> _Carry:
    """`lax.fori_loop`, as far as it can in loops of `group` turns, whose length XLA knows."""
    if group == 1:
        return lax.fori_loop(start, stop, body, carry)

    def take_group(number: jax.Array, carry: _Carry) -> _Carry:
        first = start + number * group
        return lax.fori_loop(0, group, lambda i, x: body(first + jnp.int32(i), x), carry)

    groups = (stop - start) // group
    carry = lax.fori_loop(jnp.int32(0), groups, take_group, carry)
    return lax.fori_loop(start + groups * group, stop, body, carry)


def zeros(shapes: PyTree, *leading: int) -> PyTree:
    """Arrays of zeros with these shapes, after any `leading` axes."""
    return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), shapes)


def put_row(buffer: jax.Array, row: jax.Array, index: Index, column: int = 0) -> jax.Array:
    """`buffer` with `row` at `index` of its first axis, from `column` on."""
    corner = [jnp.int32(x) for x in (index, column, *[0] * row.ndim)[: buffer.ndim]]
    row = row.astype(buffer.dtype)[None]
    return lax.dynamic_update_slice(buffer, row, corner, allow_negative_indices=False)


def _padded_like(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    x = x if x.dtype == like.dtype else x.astype(like.dtype)
    if x.shape == like.shape:
        return x
    return jnp.pad(x, [(0, full - part) for full, part in zip(like.shape, x.shape, strict=True)])
