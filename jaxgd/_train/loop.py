"""The compiled loop over a block's steps, for eager and transformed runs alike."""

import dataclasses
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.trees import PyTree, at_least_float32, max_abs
from jaxgd._jax.kernel import as_one_kernel, as_one_step
from jaxgd._jax.staging import Staged
from jaxgd._train.data.block import Batches
from jaxgd._train.devices.placement import Placement

_FOLDS, _FOLDED_UP_TO = 16, 2**18


class Steps(NamedTuple):
    """A step for each of the plan's sizes, and the parameters to record, given the state."""

    by_size: dict[int, Staged]
    recorded: Staged | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that shapes the loop besides its inputs.

    Attributes:
        size: The rows of a full batch.
        tail: The rows in each of the short batches that end an epoch.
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
    tail: tuple[int, ...]
    placement: Placement
    shardings: tuple[Any, ...]
    tolerant: bool
    logged: tuple[int, ...] | None
    kept: int
    schedule: str = "limits"
    group: int = 1
    window: int = 1
    one_kernel: bool = False

    @property
    def gauges(self) -> int:
        return 1 if self.logged is None else 2 + len(self.logged)


class BlockReport(NamedTuple):
    """What the loop saw.

    Attributes:
        rows: For each slot its figures, as in `Outcome`, and then its gauges, which are sure to be
            there only at a record and at the last step. Those are the gradient's largest entry,
            and for a log its length and each hyperparameter.
        kept: The parameters before the first step, and then at each record in turn.
        aux: The last step's, padded to the shapes of a full batch's.
        failed: The first slot with a loss, parameters or model state not finite, or else no slot.
        spoilt: The same for the model state alone.
    """

    rows: jax.Array
    kept: list[jax.Array]
    aux: list[jax.Array]
    failed: Any
    spoilt: Any


class _Carry(NamedTuple):
    state: list[jax.Array]
    rows: jax.Array
    kept: list[jax.Array]
    aux: list[jax.Array]
    spoilt: Any
    grad: list[jax.Array] | None  # the last one, in one kernel


def take_steps(
    state: list[jax.Array],
    steps: Steps,
    batches: Batches,
    span: Any,
    aux: Any = None,
    *,
    plan: Plan,
) -> tuple[list[jax.Array], BlockReport]:
    """Take the steps in the slots from `span[0]` up to `span[1]`. Slot 0 is step `span[2]`."""
    lo, hi, first, epoch_steps, stride = span
    slots, outcome = batches.slots, steps.by_size[plan.size].out_shape[1]
    constrain, width = plan.placement.constrain, outcome.figures.size
    aux_shapes = jax.tree.leaves(outcome.aux)
    # Each size of batch, and how many steps before an epoch's end it gives way to the next.
    edges = {size: len(plan.tail) - i for i, size in enumerate((plan.size, *plan.tail))}

    def gauges(state: list[jax.Array], grad: list[jax.Array]) -> jax.Array:
        found = [_largest(grad, plan.placement)]
        if plan.logged is not None:
            squares = (jnp.sum(at_least_float32(abs(x)) ** 2) for x in grad)
            found += [jnp.sqrt(sum(squares)), *(state[i] for i in plan.logged)]
        return jnp.array(found, outcome.figures.dtype)

    def recorded(state: list[jax.Array], kept: list[jax.Array], place: Any) -> list[jax.Array]:
        params = steps.recorded(state) if steps.recorded else []
        return [_put(*pair, place) for pair in zip(kept, params, strict=True)]

    def step(size: int, source: Batches, offset: Any, slot: jax.Array, carry: _Carry) -> _Carry:
        batch = source.read(slot - offset, size, plan.placement)
        state, seen = steps.by_size[size](carry.state, batch, first + slot)
        state, kept, spoilt = constrain(state, list(plan.shardings)), carry.kept, carry.spoilt
        if steps.recorded:
            place = lax.div(first + slot, stride) - lax.div(first + lo, stride) + 1
            kept = recorded(state, kept, place)
        if spoilt is not None:
            spoilt = jnp.minimum(spoilt, jnp.where(seen.spoils_state, slot, slots))
        aux = list(map(_padded_like, jax.tree.leaves(seen.aux), aux_shapes))
        if plan.one_kernel:
            return _Carry(state, _put(carry.rows, seen.figures, slot), kept, aux, spoilt, seen.grad)
        row = jnp.concatenate([seen.figures, gauges(state, seen.grad)])
        return _Carry(state, _put(carry.rows, row, slot), kept, aux, spoilt, None)

    def any_step(carry: _Carry, slot: jax.Array) -> tuple[_Carry, None]:
        branches: list[Any] = [partial(step, size, batches, 0) for size in edges]
        left = epoch_steps - lax.rem(first + slot, epoch_steps)
        kind = sum((left <= edge for edge in edges.values() if edge), jnp.int32(0))
        if plan.schedule == "gaps":
            kind = jnp.where(slot < hi, kind, len(branches))
            branches.append(lambda _, carry: carry)
        return lax.switch(kind, branches, slot, carry), None

    def segment(source: Batches, offset: Any, stop: Any, at: tuple[Any, _Carry]) -> Any:
        """The steps up to an epoch's end if it has a tail, and up to a record in one kernel."""
        slot, carry = at
        if plan.one_kernel:
            stop = slot + jnp.minimum(stop - slot, stride - lax.rem(first + slot, stride))
        left, begin = epoch_steps - lax.rem(first + slot, epoch_steps), slot
        for size, edge in edges.items():
            end = slot + jnp.clip(left - edge, 0, stop - slot) if plan.tail else stop
            body: Any = partial(step, size, source, offset)
            body = as_one_step(body) if plan.one_kernel else body
            group = plan.group if size == plan.size else 1
            carry, begin = repeat(begin, end, body, carry, group), end
        if carry.grad:
            row = gauges(carry.state, carry.grad)
            carry = carry._replace(rows=_put(carry.rows, row, end - 1, width))
        return end, carry

    def segments(source: Batches, offset: Any, stop: Any, at: tuple[Any, _Carry]) -> Any:
        def run(at: Any) -> Any:
            return lax.while_loop(lambda x: x[0] < stop, partial(segment, source, offset, stop), at)

        if plan.one_kernel:
            return as_one_kernel(run, at)
        return run(at) if plan.tail else segment(source, offset, stop, at)

    def window(at: tuple[Any, _Carry]) -> Any:
        offset = jnp.minimum(at[0], slots - plan.window)
        rows = batches.gathered(offset, plan.window, lo, hi)
        return segments(rows, offset, jnp.minimum(hi, offset + plan.window), at)

    kept = zeros(steps.recorded.out_shape if steps.recorded else [], plan.kept + 2)
    carry = _Carry(
        state,
        jnp.zeros((slots, width + plan.gauges), outcome.figures.dtype),
        recorded(state, kept, 0),
        zeros(aux_shapes) if aux is None else aux,
        None if outcome.spoils_state is None else jnp.int32(slots),
        zeros(outcome.grad) if plan.one_kernel else None,
    )
    if plan.schedule != "limits":
        carry = lax.scan(any_step, carry, jnp.arange(slots, dtype=jnp.int32))[0]
    elif plan.window > 1:
        carry = lax.while_loop(lambda at: at[0] < hi, window, (lo, carry))[1]
    else:
        carry = segments(batches, 0, hi, (lo, carry))[1]
    failed = _first_failure(carry, len(outcome.grad), hi, plan.tolerant)
    report = BlockReport(carry.rows, carry.kept, carry.aux, failed, carry.spoilt)
    return constrain(carry.state, list(plan.shardings)), constrain(report)


def _largest(leaves: list[jax.Array], placement: Placement) -> jax.Array:
    """A CPU compares far quicker than it reduces, which is worth a tenth of a small MLP's step."""

    def folded(x: jax.Array) -> jax.Array:
        if x.size > _FOLDED_UP_TO:
            return max_abs(x)
        parts = jnp.split(x.ravel(), _FOLDS if x.size % _FOLDS**2 == 0 and x.size else 1)
        return reduce(jnp.maximum, map(abs, parts))

    leaves = lax.stop_gradient(leaves)
    if placement.hardware.is_host and placement.mesh is None and 1 < len(leaves) <= _FOLDS:
        leaves = [jnp.concatenate(list(map(folded, leaves)), axis=None)]
    return max_abs(leaves)


def _first_failure(carry: _Carry, params: int, hi: Any, tolerant: bool) -> jax.Array:
    """Parameters are looked at only after the last step: an earlier fault shows in the loss."""
    slots = len(carry.rows)
    is_sound = jnp.isfinite(max_abs(lax.stop_gradient(carry.state[:params]))) | (hi == 0)
    failed = jnp.where(is_sound, slots, hi - 1)
    if not tolerant:
        places = jnp.arange(slots, dtype=jnp.int32)
        failed = jnp.where(jnp.isfinite(carry.rows[:, 0]), failed, places).min()
    return failed if carry.spoilt is None else jnp.minimum(failed, carry.spoilt)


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


def _put(buffer: jax.Array, row: jax.Array, slot: Any, column: int = 0) -> jax.Array:
    corner = [jnp.int32(x) for x in (slot, column, *[0] * row.ndim)[: buffer.ndim]]
    row = row.astype(buffer.dtype)[None]
    return lax.dynamic_update_slice(buffer, row, corner, allow_negative_indices=False)


def _padded_like(x: jax.Array, like: Any) -> jax.Array:
    x = x if x.dtype == like.dtype else x.astype(like.dtype)
    if x.shape == like.shape:
        return x
    return jnp.pad(x, [(0, full - part) for full, part in zip(like.shape, x.shape, strict=True)])
