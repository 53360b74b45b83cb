"""Trace a run's step for each shape of batch that it meets, and launch the loop over it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxgd._core.scalars import hyperparameters
from jaxgd._core.shards import Shards
from jaxgd._core.tracers import under_transformation
from jaxgd._core.trees import Array, PyTree, cast_like, shapes_of, total_bytes
from jaxgd._jax import cost
from jaxgd._jax.kernel import fits_one_kernel
from jaxgd._jax.launch import launch
from jaxgd._jax.staging import Staged, stage
from jaxgd._jax.xla_options import ONE_KERNEL_OPTIONS, QUICK_TO_COMPILE
from jaxgd._train import loop, safeguard
from jaxgd._train.data.block import LARGE_BATCH_BYTES, Batches, Block, batch_sizes
from jaxgd._train.data.table import Schema
from jaxgd._train.devices import sharding
from jaxgd._train.loss import Batch
from jaxgd._train.settings import Settings
from jaxgd._train.state import FlatState, Point, TrainState
from jaxgd._train.step import Outcome, Start, TrainStep

_RECORDED_BYTES_PER_LAUNCH = 2**24
_REPLAYED_BYTES = 2**22
_QUICKLY_FILLED_BYTES = 2**25
_MIN_BUFFER_BYTES = 2**24  # the allocator itself reuses smaller blocks
_MIN_BUFFER_SHARE = 1 / 5  # of the parameters; XLA can make lesser leaves take turns in one buffer
_STEP_NUMBER = jax.ShapeDtypeStruct((), np.int32)

BatchShapes = tuple[jax.ShapeDtypeStruct, ...]


class _StagedStep(NamedTuple):
    step: Staged
    is_cheap: bool
    fits_one_kernel: bool


class Stepper:
    """Turns a `TrainStep` into compiled programs. It holds no state of the run.

    Attributes:
        shapes: Those of the run's state.
        shardings: Those of its leaves.
        outcome: The shapes of what a step on a full batch reports.
        tables: The indices of the parameters of which a step writes only some rows.
        replays: Whether the state is so small that a launch leaves the old one intact. A launch
            may then take thousands of steps, and the run takes them again if it needs a point in
            between. A large state's buffers are reused by each launch.
        while_compiling: Work for the host to do while XLA compiles a loop.
    """

    def __init__(
        self, step: TrainStep, schema: Schema, batch: BatchShapes, start: Start, settings: Settings
    ) -> None:
        self.step, self.schema, self.placement = step, schema, step.loss.view.placement
        self.while_compiling: Callable[[], object] | None = None
        self._start = start
        self._placed: dict[int, tuple[Array, Array]] = {}  # by id: an array, and its placed copy
        self._steps: dict[BatchShapes, _StagedStep] = {}
        self._first_state = self.stage(step.first_state, start)
        self._trace_first_step(batch)

        self.shardings = self._state_shardings()
        self.tables = frozenset(self.outcome.written_rows)
        self.params_bytes = total_bytes(self.shapes.params)
        self.replays = total_bytes(self.shapes) <= _REPLAYED_BYTES
        self.hyperparameters = hyperparameters(self.shapes.rule_state) if settings.log else {}
        self._recorded_params, max_records = None, 0
        if settings.record_params:
            self._recorded_params = self.stage(lambda x: self.point(x).params, self.shapes.flat())
            max_records = max(1, _RECORDED_BYTES_PER_LAUNCH // self.params_bytes)
        self.plan = loop.Plan(
            size=batch[0].shape[0],
            placement=self.placement,
            shardings=tuple(jax.tree.leaves(self.shardings)) if self.placement.mesh else (),
            skips_bad_steps=safeguard.skips_bad_steps(self.shapes.rule_state),
            hyperparameters=tuple(self.hyperparameters.values()) if settings.log else None,
            max_records=max_records,
        )
        self._buffers: loop.GradientBuffers | None = None
        self._tables_in_numpy = self._drop_copies_of_numpy_tables()

    @property
    def is_on_one_cpu(self) -> bool:
        return self.placement.hardware.is_host and self.placement.mesh is None

    def _drop_copies_of_numpy_tables(self) -> list[int]:
        """Start large tables from the caller's NumPy arrays, and say which. Their copies go."""
        if self.replays or self.placement.mesh is not None or under_transformation():
            return []
        layout, (leaves, structure) = self.step.loss.layout, jax.tree.flatten(self._start.params)
        given = list(itertools.compress(layout.leaves, layout.optimised))
        chosen = [
            i
            for i in sorted(self.tables)
            if isinstance(given[i], np.ndarray) and given[i].dtype == leaves[i].dtype
        ]
        for i in chosen:
            leaves[i].block_until_ready().delete()  # or it would outlast the next allocation
            leaves[i] = np.asarray(given[i])
        self._start = self._start._replace(params=jax.tree.unflatten(structure, leaves))
        return chosen

    def _trace_first_step(self, batch: BatchShapes) -> None:
        """Set `shapes` and `outcome`. A step may widen the state, as when that starts from 0."""
        self.shapes: TrainState = self._first_state.out_shape
        self._is_first_trace = True
        new, outcome = self._step_for(batch).step.out_shape
        self.outcome: Outcome = outcome
        self._is_first_trace = False
        old = self.shapes.flat()
        if any(jax.tree.leaves(jax.tree.map(lambda a, b: a.dtype != b.dtype, old, new))):
            self.shapes = self.shapes.with_leaves(jax.tree.map(_widened, old, new))
            self._steps.clear()

    def _state_shardings(self) -> FlatState[Sharding]:
        placement, start, shapes = self.placement, self._start, self.shapes
        state = [placement.sharding_of(x) for x in jax.tree.leaves(start.state)]
        state_by_index = dict(enumerate(jax.tree.leaves(start.state)))
        return FlatState(
            params=[placement.sharding_of(x) for x in jax.tree.leaves(start.params)],
            rule_state=sharding.following(placement, start.params, shapes.rule_state),
            state=state,
            average=sharding.following(placement, start.params, shapes.average),
            average_state=sharding.following(placement, state_by_index, shapes.average_state),
        )

    def stage(self, fun: Callable[..., PyTree], *examples: PyTree) -> Staged:
        """Trace `fun`, placing each array that it captures once for all of the run's programs."""
        with self.step.loss.view.on_mesh():
            staged = stage(fun, *shapes_of(examples))
        if under_transformation():
            return staged
        for x in staged.constants:
            if id(x) not in self._placed:
                # The axes of an explicit mesh are part of the type that the trace has seen.
                moves = isinstance(x, jax.Array) and not jax.typeof(x).sharding.mesh.explicit_axes
                self._placed[id(x)] = x, self.placement.put_fixed(x) if moves else x
        constants = tuple(self._placed[id(x)][1] for x in staged.constants)
        return dataclasses.replace(staged, constants=constants)

    def first_state(self, point: Point[jax.Array] | None = None) -> FlatState[jax.Array]:
        """The state before any step, in buffers of its own. It is at `point` if that is given."""
        given = [jax.tree.leaves(part) for part in self._start]
        if point is not None:
            given[:2] = cast_like(list(point), given[:2])
        # What JAX makes of a NumPy table for this launch becomes the run's own.
        params = dict(enumerate(given[0]))
        spare = {i: params.pop(i) for i in self._tables_in_numpy if point is None}
        dtypes = tuple(x.dtype for x in jax.tree.leaves(self.shapes))
        quick = QUICK_TO_COMPILE if self.params_bytes <= _QUICKLY_FILLED_BYTES else ()
        return launch(
            _copied_state,
            self._first_state,
            spare,
            params,
            given[1:],
            donate=(1,),
            cpu_options=quick,
            dtypes=dtypes,
            plan=self.plan,
        )

    def origin(self) -> Point[jax.Array]:
        """The point at which the run starts, in the caller's buffers."""
        point = Point(jax.tree.leaves(self._start.params), jax.tree.leaves(self._start.state))
        return cast_like(point, self.point_shapes)

    @property
    def point_shapes(self) -> Point[jax.ShapeDtypeStruct]:
        return self.shapes.flat().iterate

    def point(self, state: FlatState[jax.Array]) -> Point[jax.Array]:
        """The model that a run in this state would return. It may share the state's buffers."""
        return self.shapes.with_leaves(state).point()

    def trees_of(self, point: Point[jax.Array]) -> tuple[PyTree, PyTree]:
        """The parameters and the model state of a point, with the caller's structure."""
        structure = jax.tree.structure((self.shapes.params, self.shapes.state))
        return jax.tree.unflatten(structure, point.params + point.state)

    def rule_state_of(self, leaves: list[jax.Array]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.shapes.rule_state), leaves)

    def on_device(self, snapshot: Point[Shards]) -> Point[jax.Array]:
        """A point that was kept on the host, back on the run's devices."""
        return jax.tree.map(Shards.to_device, snapshot, self.point_shapes, self.shardings.iterate)

    def steps(self, batches: Batches, plan: loop.Plan) -> loop.Steps:
        """The traced functions that `loop.take_steps` needs for this plan."""
        by_size = {x: self._step_for(batches.shapes(x)).step for x in (plan.size, *plan.tail)}
        return loop.Steps(by_size, self._recorded_params)

    def reach(self, block: Block, start: int, stop: int) -> int:
        """How far from step `start` towards `stop` one launch can go.

        A costly step ends its launch where the batches change size, so that the program for an
        epoch's short batch is compiled only when that batch comes.
        """
        if self._step_for(block.batches.shapes(block.size)).is_cheap:
            return stop
        sizes = batch_sizes(block, start, stop - start)
        return start + int(np.append(sizes != sizes[0], True).argmax())

    def advance(
        self, state: FlatState[jax.Array], block: Block, start: int, stop: int, stride: int
    ) -> tuple[FlatState[jax.Array], loop.BlockReport]:
        """Queue the run's steps from `start` up to `stop`, which is in `reach`, and do not wait."""
        plan, first = self._plan_for(block, start), block.first
        span = start - first, stop - first, first, block.epoch_steps or 1, stride  # a `loop.Span`
        inputs = self.steps(block.batches, plan), block.batches, np.array(span, np.int32)
        run = functools.partial(
            launch,
            cpu_options=ONE_KERNEL_OPTIONS if plan.one_kernel else (),
            meanwhile=self.while_compiling,
            plan=plan,
        )
        if self._buffers is None:
            self._buffers = self._new_gradient_buffers()
        if not self._buffers:
            return run(loop.take_steps, state, *inputs, donate=() if self.replays else (0,))
        buffers, self._buffers = self._buffers, None
        state, report, self._buffers = run(
            loop.take_steps_into_buffers, state, buffers, *inputs, donate=(0, 1)
        )
        return state, report

    def _new_gradient_buffers(self) -> loop.GradientBuffers:
        """Memory for those leaves of the gradient that a CPU's step would have to find anyway."""
        grad, params = self.outcome.grad, self.point_shapes.params
        if not self.is_on_one_cpu or self.replays or len(grad) != len(params):
            return {}
        large = {
            i: jax.ShapeDtypeStruct(x.shape, x.dtype)
            for i, (x, leaf) in enumerate(zip(grad, params, strict=True))
            if x.shape == leaf.shape and total_bytes(x) > _MIN_BUFFER_SHARE * self.params_bytes
        }
        return loop.zeros(large) if total_bytes(large) > _MIN_BUFFER_BYTES else {}

    def free_gradient_buffers(self) -> None:
        """Give back the memory that launches hand on to each other."""
        self._buffers = None

    def _plan_for(self, block: Block, start: int) -> loop.Plan:
        """The fastest kind of loop for this block, from step `start` on."""
        batches, hardware = block.batches, self.placement.hardware
        shapes = batches.shapes(block.size)
        step = self._step_for(shapes)
        plan = dataclasses.replace(
            self.plan, max_records=min(self.plan.max_records, batches.capacity)
        )
        if not step.is_cheap:
            return dataclasses.replace(plan, size=int(batch_sizes(block, start, 1)[0]))
        is_small = total_bytes(shapes) < LARGE_BATCH_BYTES
        return dataclasses.replace(
            plan,
            size=block.size,
            tail=block.tail,
            group=hardware.steps_in_group if batches.capacity >= hardware.steps_in_group else 1,
            window=batches.window if self.is_on_one_cpu else 1,
            one_kernel=self.is_on_one_cpu and is_small and step.fits_one_kernel and not self.tables,
        )

    def unpadded(self, aux: list[jax.Array], batch: BatchShapes) -> list[jax.Array]:
        """A report's aux, cut back to that of a last batch with these shapes."""
        shapes = jax.tree.leaves(self._step_for(batch).step.out_shape[1].aux)
        pairs = zip(aux, shapes, strict=True)
        return [x if x.shape == to.shape else x[tuple(map(slice, to.shape))] for x, to in pairs]

    def _step_for(self, batch: BatchShapes) -> _StagedStep:
        if batch not in self._steps:
            step = self.stage(self._flat_step, self.shapes.flat(), list(batch), _STEP_NUMBER)
            is_cheap = cost.is_cheap(step.program.jaxpr, self.placement.hardware)
            self._steps[batch] = _StagedStep(step, is_cheap, is_cheap and fits_one_kernel(step))
        return self._steps[batch]

    def _flat_step(
        self, state: FlatState[jax.Array], rows: list[jax.Array], step: jax.Array
    ) -> tuple[FlatState[jax.Array], Outcome]:
        old, batch = self.shapes.with_leaves(state), Batch(rows, self.schema, self.placement)
        if self._is_first_trace:  # which shows the dtypes that the state needs
            new, seen = self.step(old, batch, step, None)
            return new.flat(), seen
        new, seen = self.step(old, batch, step, self.outcome.aux)
        return cast_like(new.flat(), state), seen


def _copied_state(
    first_state: Staged,
    spare_params: dict[int, jax.Array],
    other_params: dict[int, jax.Array],
    states: list[list[jax.Array]],
    *,
    dtypes: tuple[np.dtype, ...],
    plan: loop.Plan,
) -> FlatState[jax.Array]:
    # Copies, because the state is donated, and so must share no buffer with anything else.
    leaves, structure = jax.tree.flatten(first_state(spare_params | other_params, states).flat())
    pairs = zip(leaves, dtypes, strict=True)
    copies = [jnp.copy(x) if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs]
    return plan.with_shardings(jax.tree.unflatten(structure, copies))


def _widened(old: jax.ShapeDtypeStruct, new: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """The shape of `old`, with a dtype that also holds what a step makes of it."""
    dtype = old.dtype if old.dtype == new.dtype else jnp.promote_types(old.dtype, new.dtype)
    return jax.ShapeDtypeStruct(old.shape, dtype)
