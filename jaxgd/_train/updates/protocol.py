"""What `train` asks of a kind of update."""

from typing import Protocol

import jax

from jaxgd._train.loss import Batch, Evaluation, Loss
from jaxgd._train.state import TrainState


class Update(Protocol):
    """One step of training, as a pure function. It is traced once for each shape of batch."""

    def __call__(
        self, old: TrainState, loss: Loss, batch: Batch, key: jax.Array | None
    ) -> tuple[TrainState, Evaluation]:
        """The next state, and what the loss gave on the batch at the old one.

        An update replaces `params`, `rule_state` and `state`, each by a tree of the same structure
        and shapes. The averages are not its concern. The evaluation's `grad` is only measured, for
        the history and the log, so it may be any tree of arrays, such as the rows that changed.
        """
        ...
