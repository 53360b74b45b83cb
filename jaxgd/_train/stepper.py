"""A run's step, staged for each shape of batch that it meets, and the programs made from it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import precision
from jaxgd._core.trees import PyTree, cast_like, shapes_of, total_bytes
from jaxgd._jax.kernel import fits_one_kernel
from jaxgd._jax.launch import launch
from jaxgd._jax.staging import Staged, stage
from jaxgd._jax.xla_options import ONE_KERNEL_OPTIONS, QUICK_TO_COMPILE
from jaxgd._train import loop, safeguard
from jaxgd._train.data.block import LARGE_BATCH_BYTES, Batches, Block, batch_sizes
from jaxgd._train.data.table import Schema
from jaxgd._train.devices import sharding
from jaxgd._train.devices.shards import Shards
from jaxgd._train.logging import hyperparameters
from jaxgd._train.settings import Settings
from jaxgd._train.step import TrainState, TrainStep

_KEPT_PARAMS_BYTES = 2**24
_REPLAYED_BYTES = 2**22
_QUICKLY_FILLED_BYTES = 2**25
_STEP_NUMBER = jax.ShapeDtypeStruct((), np.int32)

Leaves = list[jax.Array]  # of a `TrainState`, or of its `point`
BatchShapes = tuple[jax.ShapeDtypeStruct, ...]


class _StagedStep(NamedTuple):
    step: Staged
    is_brief: bool
    fits_one_kernel: bool


class Stepper:
    """Holds no state of the run, which it takes and gives as a flat list.

    Shardings and snapshots are flat too, since a caller's class may accept only arrays as leaves.

    Each launch reuses a large state's buffers. A small one takes thousands of steps in a launch,
    and is left intact, so that the run `replays` them if it needs a point in between.
    """

    def __init__(
        self, step: TrainStep, schema: Schema, batch: BatchShapes, start: Any, settings: Settings
    ) -> None:
        self.step, self.schema, self.placement = step, schema, step.view.placement
        self._start, self._placed = start, dict[int, tuple[Any, jax.Array]]()
        self._starter = self.stage(step.start, *start)
        self.shapes: TrainState = self._starter.out_shape
        self.structure: Any = jax.tree.structure(self.shapes)
        self._steps: dict[BatchShapes, _StagedStep] = {}
        self.outcome: Any = None
        self.while_compiling: Callable[[], Any] | None = None
        new, self.outcome = self._step_for(batch).step.out_shape
        if [x.dtype for x in new] != [x.dtype for x in jax.tree.leaves(self.shapes)]:
            self.shapes = jax.tree.map(
                _widened, self.shapes, jax.tree.unflatten(self.structure, new)
            )
            self._steps.clear()

        params, rule_state, _, average = self.shapes
        own = [list(map(self.placement.sharding_of, jax.tree.leaves(x))) for x in start[:2]]
        copies = [sharding.following(self.placement, start[0], x) for x in (rule_state, average)]
        self.shardings = [*own[0], *copies[0], *own[1], *copies[1]]
        self.point_shapes = jax.tree.leaves((params, self.shapes.state))
        self.point_shardings, self.params_count = own[0] + own[1], len(own[0])
        self.params_bytes = total_bytes(params)
        self.replays = total_bytes(self.shapes) <= _REPLAYED_BYTES
        self.hyperparameters = hyperparameters(rule_state) if settings.log else {}

        self._recorded = None
        if settings.record_params:
            recorded = lambda leaves: self.point(leaves)[: self.params_count]  # noqa: E731
            self._recorded = self.stage(recorded, jax.tree.leaves(self.shapes))
        logged = tuple(self.params_count + i for i in self.hyperparameters.values())
        self.plan = loop.Plan(
            size=batch[0].shape[0],
            tail=(),
            placement=self.placement,
            shardings=tuple(self.shardings) if self.placement.mesh else (),
            tolerant=safeguard.skips_bad_steps(rule_state),
            logged=logged if settings.log else None,
            kept=max(1, _KEPT_PARAMS_BYTES // self.params_bytes) if self._recorded else 0,
        )

    def stage(self, fun: Callable[..., PyTree], *examples: PyTree) -> Staged:
        """`stage`, with each captured array placed once for all of the run's programs."""
        with self.step.view.on_mesh():
            staged = stage(fun, *shapes_of(examples))
        if precision.under_transformation():
            return staged
        for x in staged.constants:
            if id(x) not in self._placed:
                # The axes of an explicit mesh are part of the type that the trace has seen.
                moves = isinstance(x, jax.Array) and not jax.typeof(x).sharding.mesh.explicit_axes
                self._placed[id(x)] = x, self.placement.put(x) if moves else x
        constants = tuple(self._placed[id(x)][1] for x in staged.constants)
        return dataclasses.replace(staged, constants=constants)

    def start(self, params: PyTree = None) -> Leaves:
        """The first state, in buffers of its own. It is at `params` if those are given."""
        start = self._start if params is None else (params, *self._start[1:])
        dtypes = tuple(x.dtype for x in jax.tree.leaves(self.shapes))
        quick = QUICK_TO_COMPILE if self.params_bytes <= _QUICKLY_FILLED_BYTES else ()
        inputs = self._starter, jax.tree.leaves(start)
        return launch(_started, *inputs, cpu_options=quick, dtypes=dtypes, plan=self.plan)

    def origin(self) -> Leaves:
        """The point at which the run starts, in the caller's buffers."""
        return cast_like(jax.tree.leaves(self._start[:2]), self.point_shapes)

    def point(self, leaves: Leaves) -> Leaves:
        """It may share the state's buffers."""
        return self.structure.unflatten(leaves).point

    def unflatten_point(self, point: Leaves) -> tuple[PyTree, PyTree]:
        return jax.tree.unflatten(
            jax.tree.structure((self.shapes.params, self.shapes.state)), point
        )

    def on_device(self, snapshot: list[Shards]) -> Leaves:
        return list(map(Shards.to_device, snapshot, self.point_shapes, self.point_shardings))

    def steps(self, batches: Batches, plan: loop.Plan) -> loop.Steps:
        by_size = {x: self._step_for(batches.shapes(x)).step for x in (plan.size, *plan.tail)}
        return loop.Steps(by_size, self._recorded)

    def reach(self, block: Block, start: int, stop: int) -> int:
        """How far one launch goes. A long step's short batch is compiled apart, once it comes."""
        if self._step_for(block.batches.shapes(block.size)).is_brief:
            return stop
        sizes = batch_sizes(block, start, stop - start)
        return start + int(np.append(sizes != sizes[0], True).argmax())

    def advance(
        self, leaves: Leaves, block: Block, start: int, stop: int, stride: int
    ) -> tuple[Leaves, loop.BlockReport]:
        """Queue the run's steps from `start` up to `stop`, which is in `reach`, and do not wait."""
        batches, placement = block.batches, self.placement
        full = self._step_for(batches.shapes(block.size))
        group = placement.hardware.steps_in_group
        is_local = placement.hardware.is_host and placement.mesh is None
        is_small = total_bytes(batches.shapes(block.size)) < LARGE_BATCH_BYTES
        plan = dataclasses.replace(
            self.plan,
            size=block.size if full.is_brief else int(batch_sizes(block, start, 1)[0]),
            tail=block.tail if full.is_brief else (),
            kept=min(self.plan.kept, batches.slots),
            group=group if full.is_brief and batches.slots >= group else 1,
            window=batches.window if is_local and full.is_brief else 1,
            one_kernel=is_local and is_small and full.fits_one_kernel,
        )
        span = start - block.first, stop - block.first, block.first, block.epoch_steps or 1, stride
        return launch(
            loop.take_steps,
            leaves,
            self.steps(batches, plan),
            batches,
            np.array(span, np.int32),
            donate=() if self.replays else (0,),
            cpu_options=ONE_KERNEL_OPTIONS if plan.one_kernel else (),
            meanwhile=self.while_compiling,
            plan=plan,
        )

    def unpadded(self, aux: Leaves, batch: BatchShapes) -> Leaves:
        """A report's aux, if its last step had a batch of these shapes."""
        shapes = jax.tree.leaves(self._step_for(batch).step.out_shape[1].aux)
        pairs = zip(aux, shapes, strict=True)
        return [x if x.shape == to.shape else x[tuple(map(slice, to.shape))] for x, to in pairs]

    def _step_for(self, batch: BatchShapes) -> _StagedStep:
        def flat_step(leaves: Leaves, rows: Leaves, number: jax.Array) -> tuple[Leaves, Any]:
            old = self.structure.unflatten(leaves)
            new, seen = self.step(old, self.schema, rows, number, self.outcome and self.outcome.aux)
            # The first trace shows which dtypes the state needs.
            return jax.tree.leaves(cast_like(new, old) if self.outcome else new), seen

        if batch not in self._steps:
            step = self.stage(flat_step, jax.tree.leaves(self.shapes), list(batch), _STEP_NUMBER)
            is_brief = self.placement.hardware.is_brief(step.program.jaxpr)
            self._steps[batch] = _StagedStep(step, is_brief, is_brief and fits_one_kernel(step))
        return self._steps[batch]


def _started(starter: Staged, start: Leaves, *, dtypes: tuple[Any, ...], plan: loop.Plan) -> Leaves:
    # Copies, because the state is donated, and so must share no buffer with anything else.
    pairs = zip(jax.tree.leaves(starter(start)), dtypes, strict=True)
    leaves = [jnp.copy(x) if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs]
    return plan.placement.constrain(leaves, list(plan.shardings))


def _widened(x: Any, new: Any) -> Any:
    """A dtype that holds what a step makes of `x`, as when a state starts from int 0."""
    dtype = x.dtype if x.dtype == new.dtype else jnp.promote_types(x.dtype, new.dtype)
    return jax.ShapeDtypeStruct(x.shape, dtype)
