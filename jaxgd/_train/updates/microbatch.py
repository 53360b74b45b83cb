"""An update whose gradient is computed a few rows at a time, to save memory."""

import dataclasses
import functools

import jax
import optax

from jaxgd._core.trees import PyTree
from jaxgd._train.loss import Batch, Evaluation, Loss
from jaxgd._train.pieces import Pieces
from jaxgd._train.state import TrainState
from jaxgd._train.updates.dense import DenseUpdate, step_all_leaves


@dataclasses.dataclass(frozen=True)
class MicrobatchUpdate:
    """One step of the rule, on the mean gradient of pieces of at most `size` rows."""

    rule: optax.GradientTransformation
    size: int
    kind = DenseUpdate.kind  # the same steps up to rounding, so a run may resume with other pieces

    def __call__(
        self, old: TrainState, loss: Loss, batch: Batch, key: jax.Array | None
    ) -> tuple[TrainState, Evaluation]:
        if batch.size <= self.size:
            return DenseUpdate(self.rule)(old, loss, batch, key)
        pieces = Pieces(functools.partial(loss.value, old.params), old.state, batch, key, self.size)

        def value_at(params: PyTree) -> jax.Array:  # for a rule with a line search
            return pieces.evaluate(functools.partial(loss.value, params)).value

        def seen_at(params: PyTree) -> Evaluation:
            return pieces.evaluate(functools.partial(loss.value_and_grad, params), params)

        return step_all_leaves(self.rule, old, value_at, seen_at)
