"""The kinds of update: each takes the parameters, the rule's state and a batch one step on."""

import optax

from jaxgd._train.updates.dense import DenseUpdate
from jaxgd._train.updates.lazy import LazyUpdate
from jaxgd._train.updates.microbatch import MicrobatchUpdate
from jaxgd._train.updates.protocol import RuleWithUpdate, Update
from jaxgd.rules._lazy import Lazy


def choose_update(rule: optax.GradientTransformation, microbatch: int | None) -> Update:
    """The update for these options of `train`."""
    if isinstance(rule, Lazy):
        return LazyUpdate(rule.rule, microbatch)
    if isinstance(rule, RuleWithUpdate):
        return rule.train_update(microbatch)
    if microbatch is not None:
        return MicrobatchUpdate(rule, microbatch)
    return DenseUpdate(rule)
