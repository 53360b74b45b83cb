"""How far an eager run has come: all that it keeps on the host."""

import dataclasses

import jax
import numpy as np

from jaxgd._core.recording import default_stride
from jaxgd._train.data.position import Position
from jaxgd._train.history import Records
from jaxgd._train.scoring import Score
from jaxgd._train.settings import Settings
from jaxgd._train.stepper import Stepper
from jaxgd._train.validation import Validations


@dataclasses.dataclass
class Progress:
    """A run's counters, history and validations.

    Attributes:
        stride: The steps between records.
        closing: A validation of this step that was made only because the run ends here.
        step: The steps taken.
        epoch: For an iterable, the passes that have ended.
        epoch_start: For an iterable, the step at which the current pass began.
        position: For an iterable in a saved run, where it is.
        aux: The leaves of the last step's `aux`.
        worsened: Whether the loss was well above its start when that was last measured.
    """

    records: Records
    stride: int
    validations: Validations = dataclasses.field(default_factory=Validations)
    closing: Score | None = None
    step: int = 0
    epoch: int = 0
    epoch_start: int = 0
    position: Position | None = None
    aux: list[jax.Array] = dataclasses.field(default_factory=list)
    worsened: bool = False

    @classmethod
    def blank(cls, stepper: Stepper, settings: Settings, step: int = 0) -> "Progress":
        """The progress of a run at `step`, with no records."""
        records = Records.blank(
            np,
            room=2,
            scalars=stepper.outcome.scalars,
            diagnostics=stepper.plan.diagnostics_count,
            params=jax.tree.leaves(stepper.shapes.params) if settings.record_params else [],
        )
        return cls(records, settings.record_every or default_stride(step), step=step)
