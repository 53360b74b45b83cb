"""The compiled loop over a block's steps. It holds no shuffling and no check."""

import dataclasses
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.staging import Staged
from jaxgd._core.trees import PyTree, all_finite, max_abs
from jaxgd._data.block import Batches
from jaxgd._data.placement import keep_replicated
from jaxgd._engine.kernel import as_one_kernel, as_one_step
from jaxgd._engine.stochastic.step import at_least_float32

# An accelerator asks the host before each turn of a loop whose length is not a constant.
ACCELERATOR_GROUP = 16
ACCELERATOR_UNROLL = 4
_FOLDS, _FOLDED_FROM = 16, 1024


class Steps(NamedTuple):
    full: Staged
    tail: list[Staged]
    recorded_params: Staged | None


@dataclasses.dataclass(frozen=True)
class Plan:
    size: int
    tail: tuple[tuple[int, int], ...]  # each size of batch that ends an epoch, and its steps
    kept_capacity: int
    mesh: Any
    on_cpu: bool
    one_kernel: bool
    window: int


class Report(NamedTuple):
    """`figures` and `grad_norms` have an entry per slot of the block.

    A norm is sure to be there only at a record and at the last step. `kept` has the parameters at
    each record in turn, and `aux` is the last step's, padded to the shapes of a full batch's.
    `spoilt` is the first slot whose step left the model state not finite, or else past the last.
    """

    figures: list[jax.Array]
    grad_norms: jax.Array
    kept: list[jax.Array]
    aux: list[jax.Array]
    finite: jax.Array
    spoilt: jax.Array | None


class _Window(NamedTuple):
    """The block's slots from `first` on, to be taken up to `end`."""

    batches: Batches
    first: Any
    end: jax.Array


class _Loop(NamedTuple):
    carry: list[jax.Array]
    figures: list[jax.Array]
    aux: list[jax.Array]
    # On a CPU, the last gradient: a norm at each tiny step would double its cost. Else the norms.
    gradients: Any
    spoilt: Any


def take_steps(
    carry: list[jax.Array], steps: Steps, batches: Batches, span: jax.Array, *, plan: Plan
) -> tuple[list[jax.Array], Report]:
    """Take the steps in slots `span[0]` up to `span[1]`, in segments that end at each record."""
    lo, hi, first, epoch_steps, stride = span
    slots = batches.slots
    outcome = steps.full.out_shape[1]
    aux_shapes = jax.tree.leaves(outcome.aux)
    blank = jnp.zeros(slots, outcome.loss.dtype)

    def step_with(staged: Any, size: int, window: _Window) -> Callable[[jax.Array, _Loop], _Loop]:
        def step(slot: jax.Array, loop: _Loop) -> _Loop:
            batch = window.batches.read(slot - window.first, size, plan.mesh)
            carry, seen = staged(loop.carry, batch, first + slot)
            aux = jax.tree.leaves(seen.aux)
            grad = jax.tree.leaves(seen.grad)
            spoilt = loop.spoilt
            if spoilt is not None:
                spoilt = jnp.minimum(spoilt, jnp.where(seen.spoils_state, slot, slots))
            return _Loop(
                keep_replicated(plan.mesh, carry),
                [write_slot(*x, slot) for x in zip(loop.figures, seen.figures, strict=True)],
                list(map(padded_like, aux, aux_shapes)),
                grad if plan.on_cpu else write_slot(loop.gradients, max_abs(grad), slot),
                spoilt,
            )

        return as_one_step(step) if plan.one_kernel else step

    def segment(window: _Window, outer: tuple[Any, ...]) -> tuple[Any, ...]:
        slot, loop, norms, kept, records = outer
        length = window.end - slot
        if plan.on_cpu or steps.recorded_params is not None:
            length = jnp.minimum(length, stride - lax.rem(first + slot, stride))
        end = slot + length
        if plan.tail:
            epoch_end = slot + epoch_steps - lax.rem(first + slot, epoch_steps)
            edge, limit = epoch_end - sum(count for _, count in plan.tail), end
            end = lax.clamp(slot, edge, limit)
        loop = repeat(slot, end, step_with(steps.full, plan.size, window), loop, plan.on_cpu)
        for staged, (size, count) in zip(steps.tail, plan.tail, strict=True):
            edge += count
            begin, end = end, lax.clamp(slot, edge, limit)
            loop = lax.fori_loop(begin, end, step_with(staged, size, window), loop)
        if plan.on_cpu:
            norms = write_slot(norms, _max_abs_on_cpu(loop.gradients), end - 1)
        if steps.recorded_params is not None:
            params = steps.recorded_params(loop.carry)
            kept = [write_slot(*pair, records) for pair in zip(kept, params, strict=True)]
            records += lax.rem(first + end, stride) == 0
        return end, loop, norms, kept, records

    def through(window: _Window, outer: tuple[Any, ...]) -> tuple[Any, ...]:
        def run(outer: tuple[Any, ...]) -> tuple[Any, ...]:
            return lax.while_loop(lambda x: x[0] < window.end, partial(segment, window), outer)

        return as_one_kernel(run, outer) if plan.one_kernel else run(outer)

    def gather_and_step(gather: Callable[..., Batches], outer: tuple[Any, ...]) -> tuple[Any, ...]:
        start = jnp.minimum(outer[0], slots - plan.window)
        end = jnp.minimum(hi, start + plan.window)
        return through(_Window(gather(start), start, end), outer)

    figures = list(map(at_least_float32, zeros(outcome.figures, slots)))
    gradients = zeros(jax.tree.leaves(outcome.grad)) if plan.on_cpu else blank
    spoilt = None if outcome.spoils_state is None else jnp.int32(slots)
    loop = _Loop(carry, figures, zeros(aux_shapes), gradients, spoilt)
    recorded = [] if steps.recorded_params is None else steps.recorded_params.out_shape
    outer = (lo, loop, blank, zeros(recorded, min(slots, plan.kept_capacity) + 1), jnp.int32(0))
    if plan.window > 1:
        gather = batches.gatherer(plan.window, lo, hi)
        outer = lax.while_loop(lambda x: x[0] < hi, partial(gather_and_step, gather), outer)
    else:
        outer = through(_Window(batches, 0, hi), outer)
    _, loop, norms, kept, _ = outer
    params = loop.carry[: len(jax.tree.leaves(outcome.grad))]
    finite = jnp.isfinite(_max_abs_on_cpu(params)) if plan.on_cpu else all_finite(params)
    norms = norms if plan.on_cpu else loop.gradients
    report = Report(loop.figures, norms, kept, loop.aux, finite, loop.spoilt)
    return keep_replicated(plan.mesh, (loop.carry, report))


def repeat(lo: Any, hi: Any, body: Callable[[Any, Any], Any], state: Any, on_cpu: bool) -> Any:
    """`lax.fori_loop` with traced limits; on an accelerator, in unrolled groups of fixed length."""
    if on_cpu:
        return lax.fori_loop(lo, hi, body, state)

    def group(number: jax.Array, state: Any) -> Any:
        def fenced(state: Any, slot: jax.Array) -> tuple[Any, None]:
            # Steps must not fuse, or a result would depend on where the groups fall.
            return lax.optimization_barrier(body(slot, state)), None

        slots = lo + number * ACCELERATOR_GROUP + jnp.arange(ACCELERATOR_GROUP, dtype=jnp.int32)
        return lax.scan(fenced, state, slots, unroll=ACCELERATOR_UNROLL)[0]

    groups = (hi - lo) // ACCELERATOR_GROUP
    state = lax.fori_loop(jnp.int32(0), groups, group, state)
    return lax.fori_loop(lo + groups * ACCELERATOR_GROUP, hi, body, state)


def _max_abs_on_cpu(leaves: list[jax.Array]) -> jax.Array:
    """`max_abs` with one short reduction, as a CPU compares far quicker than it reduces.

    Magnitudes are compared by their bits, among which NaN is the largest. XLA would hand floats to
    a library that copies each fold.
    """
    width = max(32, *(jnp.finfo(x.dtype).bits for x in leaves))

    def bits(x: jax.Array) -> jax.Array:
        return abs(x).astype(f"float{width}").view(f"uint{width}")

    pieces = []
    for x in map(jnp.ravel, leaves):
        folded = x.size - x.size % _FOLDS if x.size >= _FOLDED_FROM else 0
        if folded:
            pieces.append(reduce(jnp.maximum, map(bits, jnp.split(x[:folded], _FOLDS))))
        pieces.append(bits(x[folded:]))
    return jnp.max(jnp.concatenate(pieces), initial=0).view(f"float{width}")


def write_slot(buffer: jax.Array, x: jax.Array, slot: jax.Array) -> jax.Array:
    x = x.astype(buffer.dtype)
    return lax.dynamic_update_index_in_dim(buffer, x, slot, 0, allow_negative_indices=False)


def zeros(shapes: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), shapes)


def padded_like(x: jax.Array, like: Any) -> jax.Array:
    if x.shape == like.shape:
        return x
    return jnp.pad(x, [(0, full - part) for full, part in zip(like.shape, x.shape, strict=True)])
