"""A problem, staged for each shape of batch that it meets, and launched on blocks."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.launch import launch, run_once
from jaxgd._core.staging import Staged, stage
from jaxgd._core.trees import PyTree, cast_like, shapes_of, total_bytes
from jaxgd._data.block import LARGE_BATCH_BYTES, Block
from jaxgd._data.placement import Placement
from jaxgd._engine.kernel import ONE_KERNEL_OPTIONS, fits_one_kernel
from jaxgd._engine.stochastic import block_loop
from jaxgd._engine.stochastic.step import Carry, Problem, answer, unsqueezed, widened
from jaxgd._methods.optax_rule import init_rule

_KEPT_PARAMS_BYTES = 2**24
_REPLAYED_BYTES = 2**22
_STEP_NUMBER = jax.ShapeDtypeStruct((), np.int32)

Leaves = list[jax.Array]
Point = tuple[Leaves, Leaves]  # of the answer and of the model state


class Stepper:
    """Owns the carry, as a flat list.

    Each launch reuses a large carry's buffers. A small one takes thousands of steps in a launch,
    and is kept, so that the run `replays` them if it needs a point in between.
    """

    def __init__(
        self,
        problem: Problem,
        placement: Placement,
        batch_structure: Any,
        first_batch: list[np.ndarray],
        start: tuple[PyTree, PyTree, PyTree],
        record_params: bool,
    ) -> None:
        self.problem, self.placement, self.batch_structure = problem, placement, batch_structure
        self._steps: dict[Any, tuple[Staged, bool]] = {}
        starter = stage(problem.start, *start)
        self.structure: Any = jax.tree.structure(starter.out_shape)
        self._shapes = jax.tree.leaves(starter.out_shape)
        leaves = jax.tree.leaves(launch(_fresh, starter, jax.tree.leaves(start)))

        batch = shapes_of(tuple(first_batch))
        first = self._stage_step(batch, cast=False)
        if [x.dtype for x in first.out_shape[0]] == [x.dtype for x in leaves]:
            self._steps[batch] = self._placed(first), fits_one_kernel(first)
        else:
            leaves = widened(leaves, first.out_shape[0])
            self._shapes = shapes_of(leaves)
        self.outcome_shape = first.out_shape[1]
        self.aux_shape = self.outcome_shape.aux
        self.leaves: Leaves = placement.replicate(leaves)
        self.replays = total_bytes(leaves) <= _REPLAYED_BYTES

        self._point = stage(self._flat_point, self._shapes)
        self._recorded = (
            stage(lambda x: self._flat_point(x)[0], self._shapes) if record_params else None
        )
        self.params_bytes = total_bytes(self._point.out_shape[0])
        self.kept_capacity = max(1, _KEPT_PARAMS_BYTES // self.params_bytes)

    @property
    def carry(self) -> Carry:
        return self.structure.unflatten(self.leaves)

    def point(self) -> Point:
        """Copies of the leaves of the answer and of the model state."""
        return launch(_fresh, self._point, self.leaves)

    def adopt(self, leaves: list[Any]) -> Leaves:
        """Host arrays as buffers of the run's own, on its devices."""
        return self.placement.replicate(copied(jax.device_put(leaves, self.placement.device)))

    def new_rule_state(self, params: PyTree) -> PyTree:
        """The rule's first state, for a run that is already at `params`."""
        like = self.carry.rule_state
        local = self.placement.local(params)
        state = run_once(lambda p: cast_like(init_rule(self.problem.rule, p), like), local)
        return jax.tree.unflatten(jax.tree.structure(like), self.adopt(jax.tree.leaves(state)))

    def unflatten_point(self, params: Any, state: Any) -> tuple[PyTree, PyTree]:
        params_structure, _, state_structure, _ = self.structure.children()
        return params_structure.unflatten(params), state_structure.unflatten(state)

    def advance(
        self, block: Block, start: int, stop: int, stride: int
    ) -> tuple[block_loop.Report, Callable[[int], Point] | None]:
        """Queue the run's steps from `start` up to `stop`, all within `block`, and do not wait.

        If the run `replays`, there is also a function that gives the point after some of them.
        """
        before = self.leaves
        self.leaves, report = self._launch(before, block, start, stop, stride)

        def point_after(steps: int) -> Point:
            leaves, _ = self._launch(before, block, start, start + steps, stride)
            return launch(_fresh, self._point, leaves)

        return report, point_after if self.replays else None

    def _launch(
        self, leaves: Leaves, block: Block, start: int, stop: int, stride: int
    ) -> tuple[Leaves, block_loop.Report]:
        full, small = self._step_for(block.batches.shapes(block.size))
        tail = collections.Counter(block.tail)
        short = [self._step_for(block.batches.shapes(size))[0] for size in tail]
        span = (
            start - block.first,
            stop - block.first,
            block.first,
            block.epoch_steps or 1,
            stride,
        )
        small &= total_bytes(block.batches.shapes(block.size)) < LARGE_BATCH_BYTES
        one_kernel = small and self.placement.on_cpu and self.placement.mesh is None
        return launch(
            block_loop.take_steps,
            leaves,
            block_loop.Steps(full, short, self._recorded),
            block.batches,
            np.array(span, np.int32),
            donate=() if self.replays else (0,),
            cpu_options=ONE_KERNEL_OPTIONS if one_kernel else (),
            plan=block_loop.Plan(
                block.size,
                tuple(tail.items()),
                self.kept_capacity,
                self.placement.mesh,
                self.placement.on_cpu,
                one_kernel,
                block.batches.window if self.placement.on_cpu else 1,
            ),
        )

    def aux_shapes(self, block: Block, size: int) -> PyTree:
        return self._step_for(block.batches.shapes(size))[0].out_shape[1].aux

    def _flat_point(self, leaves: Leaves) -> tuple[Leaves, Leaves]:
        carry = self.structure.unflatten(leaves)
        return jax.tree.leaves(answer(carry)), jax.tree.leaves(carry.state)

    def _step_for(self, batch: tuple[jax.ShapeDtypeStruct, ...]) -> tuple[Staged, bool]:
        if batch not in self._steps:
            staged = self._stage_step(batch, cast=True)
            self._steps[batch] = self._placed(staged), fits_one_kernel(staged)
        return self._steps[batch]

    def _stage_step(self, batch: tuple[jax.ShapeDtypeStruct, ...], cast: bool) -> Staged:
        def flat_step(leaves: Leaves, rows: Leaves, number: jax.Array) -> tuple[Leaves, Any]:
            carry, outcome = self.problem.step(
                self.structure.unflatten(leaves), self.batch_structure.unflatten(rows), number
            )
            new = jax.tree.leaves(carry)
            if not cast:
                return new, outcome
            aux = unsqueezed(outcome.aux, self.aux_shape)
            return cast_like(new, leaves), outcome._replace(aux=aux)

        return stage(flat_step, self._shapes, list(batch), _STEP_NUMBER)

    def _placed(self, staged: Staged) -> Staged:
        return dataclasses.replace(staged, constants=self.placement.replicate(staged.constants))


def _fresh(staged: Staged, inputs: PyTree) -> PyTree:
    # Copies, because the carry is donated, and so must share no buffer with anything else.
    return jax.tree.map(jnp.copy, staged(inputs))


def copied(leaves: Leaves) -> Leaves:
    return launch(_copy, leaves)


def _copy(leaves: Leaves) -> Leaves:
    return [jnp.copy(x) for x in leaves]
