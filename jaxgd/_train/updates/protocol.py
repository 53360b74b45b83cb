"""What `train` asks of a kind of update."""

from typing import Protocol, runtime_checkable

import jax

from jaxgd._train.loss import Batch, Evaluation, Loss
from jaxgd._train.state import TrainState


class Update(Protocol):
    """One step of training, as a pure function. It is traced once for each shape of batch."""

    @property
    def kind(self) -> str:
        """Words for its arithmetic and settings. A checkpoint of another kind is another run's."""
        ...

    def __call__(
        self, old: TrainState, loss: Loss, batch: Batch, key: jax.Array | None
    ) -> tuple[TrainState, Evaluation]:
        """The next state, and what the loss gave on the batch at the old one.

        An update replaces `params`, `rule_state` and `state`, each by a tree of the same structure
        and shapes. The run sees to their dtypes and to the averages, and counts one evaluation.
        The evaluation's `grad` is only measured, for the history and the log, so it may be any
        tree of arrays, such as the rows that changed. Take it at `detours.gradient_point`, which
        is not the parameters for lookahead and SAM.
        """
        ...


@runtime_checkable
class RuleWithUpdate(Protocol):
    """An optax rule that needs an update of its own."""

    def train_update(self, microbatch: int | None) -> Update:
        """The update for this `microbatch`. Raise `ValueError` for one that it cannot honour."""
        ...
