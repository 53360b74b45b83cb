"""A call of `train` whose options have been checked, but whose data is not open yet."""

import dataclasses
import math
import os
import time

import jax
import numpy as np
import optax

from jaxgd._core import checks
from jaxgd._core.recording import check_history_fits
from jaxgd._core.trees import Array, shapes_of, total_bytes
from jaxgd._train import rule_maker
from jaxgd._train.averaging import Averaging
from jaxgd._train.devices.consensus import check_alike
from jaxgd._train.devices.placement import Placement
from jaxgd._train.inputs import Inputs
from jaxgd._train.loss import Loss
from jaxgd._train.settings import Settings
from jaxgd._train.step import Start, TrainStep
from jaxgd._train.validation_function import is_function

MAX_STEPS = checks.MAX_COUNT - 2**20  # a block may look a little past the last step

CheckpointPath = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """All that `train` was asked to do. The first five fields become a `TrainStep`."""

    loss: Loss
    rule: optax.GradientTransformation | rule_maker.MakeRule
    root_key: tuple[Array, str] | None
    averaging: Averaging | None
    microbatch: int | None
    start: Start
    inputs: Inputs
    settings: Settings
    checkpoint: CheckpointPath | None
    kept_checkpoints: int | None  # `None` is all
    began: float = dataclasses.field(default_factory=time.perf_counter)

    @property
    def placement(self) -> Placement:
        return self.loss.view.placement

    def steps_for_rule(self, settings: Settings) -> int | None:
        """The run's length, if the rule is made from it. `settings` are those of the open data."""
        if not rule_maker.needs_length(self.rule):
            return None
        if settings.epochs is None:
            return settings.steps
        batches = self.inputs.batches_in_pass(drops_last=settings.last_batch == "drop")
        # An epoch ends with the process that has the fewest.
        fewest = self.placement.lockstep.vote(batches, tag="the length of the data").min()
        return settings.epochs * int(fewest)

    def step(self, steps_for_rule: int | None) -> TrainStep:
        """The run's step, with a rule that is made now if it was given as a function."""
        return TrainStep(
            loss=self.loss,
            rule=rule_maker.made_for(self.rule, steps_for_rule),
            root_key=self.root_key,
            averaging=self.averaging,
            microbatch=self.microbatch,
        )

    def bytes_to_come(self, settings: Settings) -> int:
        """About what each device will need for the run's state and a gradient."""
        step, params = self.step(self.steps_for_rule(settings)), jax.tree.leaves(self.start.params)
        with self.loss.view.on_mesh():
            state = jax.eval_shape(lambda x: step.first_state(x), shapes_of(self.start))
        held = sum(math.prod(self.placement.sharding_of(x).shard_shape(x.shape)) for x in params)
        return total_bytes((state, params)) * held // sum(x.size for x in params)

    def check_limits(self, settings: Settings) -> None:
        """Refuse a run that is too long to count or to record, or too short to average."""
        if settings.steps > MAX_STEPS:
            raise ValueError(
                f"the run would take {settings.steps:,} steps, and at most {MAX_STEPS:,} can be "
                "counted; lower epochs or steps, or raise batch_size"
            )
        if self.averaging and self.averaging.skipped_steps >= settings.steps:
            raise ValueError(
                f"average={self.averaging.setting:,} leaves out all of the run's "
                f"{settings.steps:,} steps. It is the number of first steps to leave out, or a "
                "decay below 1."
            )
        if settings.epochs is None:
            recorded = self.start.params if settings.record_params else None
            check_history_fits(settings.steps, settings.record_every, recorded)

    def check_same_in_all_processes(self) -> None:
        """Refuse a call whose arguments differ between processes."""
        inputs, settings = self.inputs, self.settings
        arrays = {
            "x0": self.loss.view.leaves,
            "state or rule_state": self.start[1:],
            "args": self.loss.view.args,
        }
        names = "steps", "epochs", "validate_every", "patience", "record_every", "record_params"
        options = {name: getattr(settings, name) for name in names} | {
            "seed": np.asarray(inputs.seed_words).tolist(),
            "batch_size, sampling or drop_last": (
                inputs.batch_size,
                inputs.sampling,
                settings.last_batch,
            ),
            "microbatch, average or the use of weight": (
                self.microbatch,
                self.averaging,
                self.loss.weight is None,
            ),
            "the use of validation": (inputs.validation is None, is_function(inputs.validation)),
            "the use of checkpoint": self.checkpoint is None,
        }
        check_alike(self.placement.lockstep, options, arrays)
