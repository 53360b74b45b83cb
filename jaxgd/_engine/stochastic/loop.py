"""The compiled loop over a block's steps, for eager and transformed runs alike."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.staging import Staged
from jaxgd._core.trees import PyTree, at_least_float32, max_abs
from jaxgd._data.block import Batches
from jaxgd._data.placement import Placement
from jaxgd._engine.kernel import as_one_kernel, as_one_step


class Steps(NamedTuple):
    """A step for each of the plan's sizes, and the parameters to record, given the state."""

    by_size: list[Staged]
    recorded: Staged | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that shapes the loop besides its inputs.

    Attributes:
        size: The rows of a full batch.
        tail: Each size of batch that ends an epoch, with its number of steps.
        shardings: Of the state's leaves, on a mesh.
        tolerant: Whether a loss that is not finite is left to the rule.
        logged: For a log, the places in the state of the rule's hyperparameters.
        kept: The most records of parameters that one launch makes.
        schedule: "limits" loops between limits that are inputs. Reverse mode cannot, so "all" scans
            every slot, and "gaps" does so where slots past the limit must be passed over.
        group, window: How many steps run without asking the host, and have their rows gathered.
        one_kernel: Whether the loop is small enough to be one. It then measures the gradient only
            at records, since that would double the cost of a step.
    """

    size: int
    tail: tuple[tuple[int, int], ...]
    placement: Placement
    shardings: tuple[Any, ...]
    tolerant: bool
    logged: tuple[int, ...] | None
    kept: int
    schedule: str = "limits"
    group: int = 1
    window: int = 1
    one_kernel: bool = False


class Report(NamedTuple):
    """What the loop saw.

    Attributes:
        figures: A row for each slot, as in `Outcome`.
        gauges: A row for each slot, sure to be there only at a record and at the last step: the
            gradient's largest entry, and for a log its length and each hyperparameter.
        kept: The parameters before the first step, and then at each record in turn.
        aux: The last step's, padded to the shapes of a full batch's.
        failed: The first slot with a loss, parameters or model state not finite, or else no slot.
        spoilt: The same for the model state alone.
    """

    figures: jax.Array
    gauges: jax.Array
    kept: list[jax.Array]
    aux: list[jax.Array]
    failed: Any
    spoilt: Any


class _Carry(NamedTuple):
    state: list[jax.Array]
    report: Report
    grad: list[jax.Array] | None


def take_steps(
    state: list[jax.Array],
    steps: Steps,
    batches: Batches,
    span: Any,
    aux: Any = None,
    *,
    plan: Plan,
) -> tuple[list[jax.Array], Report]:
    """Take the steps in the slots from `span[0]` up to `span[1]`. Slot 0 is step `span[2]`."""
    lo, hi, first, epoch_steps, stride = span
    slots, outcome, constrain = (
        batches.slots,
        steps.by_size[0].out_shape[1],
        plan.placement.constrain,
    )
    aux_shapes = jax.tree.leaves(outcome.aux)
    sizes = [plan.size, *(size for size, _ in plan.tail)]
    # How many steps before an epoch's end each size gives way to the next.
    edges = [*itertools.accumulate((count for _, count in plan.tail[::-1]), initial=0)][::-1]

    def measured(carry: _Carry, grad: list[jax.Array], slot: Any) -> _Carry:
        gauges = [max_abs(lax.stop_gradient(grad))]
        if plan.logged is not None:
            squares = (jnp.sum(at_least_float32(abs(x)) ** 2) for x in grad)
            gauges += [jnp.sqrt(sum(squares)), *(carry.state[i] for i in plan.logged)]
        row = jnp.array(gauges, outcome.figures.dtype)
        return carry._replace(
            report=carry.report._replace(gauges=_put(carry.report.gauges, row, slot))
        )

    def recorded(state: list[jax.Array], kept: list[jax.Array], place: Any) -> list[jax.Array]:
        params = steps.recorded(state) if steps.recorded else []
        return [_put(*pair, place) for pair in zip(kept, params, strict=True)]

    def step(kind: int, rows: Batches, offset: Any, slot: jax.Array, carry: _Carry) -> _Carry:
        batch = rows.read(slot - offset, sizes[kind], plan.placement)
        state, seen = steps.by_size[kind](carry.state, batch, first + slot)
        state, report = constrain(state, list(plan.shardings)), carry.report
        if steps.recorded:
            place = lax.div(first + slot, stride) - lax.div(first + lo, stride) + 1
            report = report._replace(kept=recorded(state, report.kept, place))
        if seen.spoils_state is not None:
            spoilt = jnp.minimum(report.spoilt, jnp.where(seen.spoils_state, slot, slots))
            report = report._replace(spoilt=spoilt)
        aux = list(map(_padded_like, jax.tree.leaves(seen.aux), aux_shapes))
        report = report._replace(figures=_put(report.figures, seen.figures, slot), aux=aux)
        if plan.one_kernel:
            return _Carry(state, report, seen.grad)
        return measured(_Carry(state, report, None), seen.grad, slot)

    def any_step(carry: _Carry, slot: jax.Array) -> tuple[_Carry, None]:
        branches: list[Any] = [partial(step, kind, batches, 0) for kind in range(len(sizes))]
        left = epoch_steps - lax.rem(first + slot, epoch_steps)
        kind = sum((left <= edge for edge in edges[:-1]), jnp.int32(0))
        if plan.schedule == "gaps":
            kind = jnp.where(slot < hi, kind, len(branches))
            branches.append(lambda _, carry: carry)
        return lax.switch(kind, branches, slot, carry), None

    def segment(rows: Batches, offset: Any, stop: Any, at: tuple[Any, _Carry]) -> Any:
        """The steps up to an epoch's end if it has a tail, and up to a record in one kernel."""
        slot, carry = at
        if plan.one_kernel:
            stop = slot + jnp.minimum(stop - slot, stride - lax.rem(first + slot, stride))
        left, begin = epoch_steps - lax.rem(first + slot, epoch_steps), slot
        for kind, edge in enumerate(edges):
            end = slot + jnp.clip(left - edge, 0, stop - slot) if plan.tail else stop
            body: Any = partial(step, kind, rows, offset)
            body = as_one_step(body) if plan.one_kernel else body
            carry, begin = repeat(begin, end, body, carry, 1 if kind else plan.group), end
        return end, measured(carry, carry.grad, end - 1) if carry.grad else carry

    def segments(rows: Batches, offset: Any, stop: Any, at: tuple[Any, _Carry]) -> Any:
        def run(at: Any) -> Any:
            return lax.while_loop(lambda x: x[0] < stop, partial(segment, rows, offset, stop), at)

        if plan.one_kernel:
            return as_one_kernel(run, at)
        return run(at) if plan.tail else segment(rows, offset, stop, at)

    def window(gather: Callable[..., Batches], at: tuple[Any, _Carry]) -> Any:
        offset = jnp.minimum(at[0], slots - plan.window)
        return segments(gather(offset), offset, jnp.minimum(hi, offset + plan.window), at)

    kept = zeros(steps.recorded.out_shape if steps.recorded else [], plan.kept + 2)
    gauges = 1 if plan.logged is None else 2 + len(plan.logged)
    report = Report(
        zeros(outcome.figures, slots),
        jnp.zeros((slots, gauges), outcome.figures.dtype),
        recorded(state, kept, 0),
        zeros(aux_shapes) if aux is None else aux,
        None,
        None if outcome.spoils_state is None else jnp.int32(slots),
    )
    carry = _Carry(state, report, zeros(outcome.grad) if plan.one_kernel else None)
    if plan.schedule != "limits":
        carry = lax.scan(any_step, carry, jnp.arange(slots, dtype=jnp.int32))[0]
    elif plan.window > 1:
        through = partial(window, batches.gatherer(plan.window, lo, hi))
        carry = lax.while_loop(lambda at: at[0] < hi, through, (lo, carry))[1]
    else:
        carry = segments(batches, 0, hi, (lo, carry))[1]
    failed = _first_failure(carry.report, carry.state[: len(outcome.grad)], hi, plan.tolerant)
    state = constrain(carry.state, list(plan.shardings))
    return state, constrain(carry.report._replace(failed=failed))


def _first_failure(report: Report, params: list[jax.Array], hi: Any, tolerant: bool) -> jax.Array:
    """Parameters are looked at only after the last step: an earlier fault shows in the loss."""
    slots = len(report.figures)
    is_sound = jnp.isfinite(max_abs(lax.stop_gradient(params))) | (hi == 0)
    failed = jnp.where(is_sound, slots, hi - 1)
    if not tolerant:
        places = jnp.arange(slots, dtype=jnp.int32)
        failed = jnp.where(jnp.isfinite(report.figures[:, 0]), failed, places).min()
    return failed if report.spoilt is None else jnp.minimum(failed, report.spoilt)


def score_batches(
    loss: Staged, point: Any, batches: Batches, span: Any, *, size: int, placement: Placement
) -> jax.Array:
    """A row for each slot of the span, of the scalars that `loss(point, batch)` gives."""

    def score(slot: jax.Array, scores: jax.Array) -> jax.Array:
        scalars = jax.tree.leaves(loss(point, batches.read(slot, size, placement)))
        return _put(scores, jnp.array(scalars, scores.dtype), slot)

    scalars = jax.tree.leaves(loss.out_shape)
    blank = jnp.zeros((batches.slots, len(scalars)), jnp.result_type(jnp.float32, *scalars))
    return placement.constrain(lax.fori_loop(span[0], span[1], score, blank))


def repeat(lo: Any, hi: Any, body: Callable[[Any, Any], Any], carry: Any, group: int) -> Any:
    """`lax.fori_loop`, as far as it can in loops of `group` turns, whose length XLA knows."""
    if group > 1:

        def take_group(number: jax.Array, carry: Any) -> Any:
            first = lo + number * group
            return lax.fori_loop(0, group, lambda i, x: body(first + jnp.int32(i), x), carry)

        groups = (hi - lo) // group
        carry, lo = lax.fori_loop(jnp.int32(0), groups, take_group, carry), lo + groups * group
    return lax.fori_loop(lo, hi, body, carry)


def zeros(shapes: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), shapes)


def _put(buffer: jax.Array, x: jax.Array, slot: Any) -> jax.Array:
    x = x.astype(buffer.dtype)
    return lax.dynamic_update_index_in_dim(buffer, x, slot, 0, allow_negative_indices=False)


def _padded_like(x: jax.Array, like: Any) -> jax.Array:
    x = x if x.dtype == like.dtype else x.astype(like.dtype)
    if x.shape == like.shape:
        return x
    return jnp.pad(x, [(0, full - part) for full, part in zip(like.shape, x.shape, strict=True)])
