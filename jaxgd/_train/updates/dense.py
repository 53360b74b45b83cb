"""The plain update: one gradient of the whole batch, in every parameter."""

import dataclasses
from collections.abc import Callable

import jax
import optax

from jaxgd._core import optax_rule
from jaxgd._core.detours import gradient_point
from jaxgd._core.trees import PyTree
from jaxgd._train.loss import Batch, Evaluation, Loss
from jaxgd._train.state import TrainState


@dataclasses.dataclass(frozen=True)
class DenseUpdate:
    """The step of a hand-written optax loop."""

    rule: optax.GradientTransformation
    kind = "dense"

    def __call__(
        self, old: TrainState, loss: Loss, batch: Batch, key: jax.Array | None
    ) -> tuple[TrainState, Evaluation]:
        def value_at(params: PyTree) -> jax.Array:  # for a rule with a line search
            return loss.value(params, old.state, batch.whole(), key).value

        def seen_at(params: PyTree) -> Evaluation:
            return loss.value_and_grad(params, old.state, batch.whole(), key)

        return step_all_leaves(self.rule, old, value_at, seen_at)


def step_all_leaves(
    rule: optax.GradientTransformation,
    old: TrainState,
    value_at: Callable[[PyTree], jax.Array],
    seen_at: Callable[[PyTree], Evaluation],
) -> tuple[TrainState, Evaluation]:
    """Take the gradient and apply the rule, given the batch's loss without and with a gradient."""
    seen = seen_at(gradient_point(old.rule_state, old.params))
    params, rule_state = optax_rule.apply_rule(
        rule, old.rule_state, old.params, seen.value, seen.grad, value_at, lambda x: seen_at(x).grad
    )
    return old._replace(params=params, rule_state=rule_state, state=seen.state), seen
