"""What one step of `train` hands to the next, as pytrees and as lists of their leaves."""

from typing import Generic, NamedTuple, TypeVar

import jax

from jaxgd._core import optax_rule
from jaxgd._core.trees import PyTree, cast_like
from jaxgd._train.averaging import RunningMean

Leaf = TypeVar("Leaf")  # an array, or what describes or holds one: a shape, a sharding, shards


class Point(NamedTuple, Generic[Leaf]):
    """The leaves of a model that a run can score or return: its parameters and its model state."""

    params: list[Leaf]
    state: list[Leaf]


class FlatState(NamedTuple, Generic[Leaf]):
    """The leaves of each part of a `TrainState`.

    Outside the step itself the state has this form, since a caller's pytree class may accept
    nothing but arrays as its leaves.
    """

    params: list[Leaf]
    rule_state: list[Leaf]
    state: list[Leaf]
    average: list[Leaf]
    average_state: list[Leaf]

    @property
    def iterate(self) -> Point[Leaf]:
        """The parameters and the model state themselves, and not their average."""
        return Point(self.params, self.state)


class TrainState(NamedTuple):
    """All that one step hands to the next. The names are those of a checkpoint's arrays.

    Attributes:
        params: The trained leaves of `x0`, with `None` for each frozen one.
        rule_state: The state of the optax rule.
        state: The caller's model state, such as batch statistics.
        average: The mean of the parameters, with `average=`.
        average_state: The mean of the model state's floating leaves, by their index.
    """

    params: PyTree
    rule_state: PyTree
    state: PyTree
    average: RunningMean | None
    average_state: RunningMean | None

    def flat(self) -> FlatState:
        return FlatState(*map(jax.tree.leaves, self))

    def with_leaves(self, flat: FlatState) -> "TrainState":
        """A state of this one's structure that has the given leaves."""
        return jax.tree.unflatten(jax.tree.structure(self), jax.tree.leaves(flat))

    def point(self) -> Point[jax.Array]:
        """The model that the run would return now. It may share this state's buffers."""
        state = jax.tree.leaves(self.state)
        if self.average is None or self.average_state is None:
            params = optax_rule.evaluation_point(self.rule_state, self.params)
            return Point(jax.tree.leaves(params), state)
        for index, mean in self.average_state.mean.items():
            if jax.numpy.issubdtype(state[index].dtype, jax.numpy.inexact):
                state[index] = mean.astype(state[index].dtype)
        return Point(jax.tree.leaves(cast_like(self.average.mean, self.params)), state)
