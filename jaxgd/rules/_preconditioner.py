"""What the rules that step in an eigenbasis share: their state, its stacks and its refreshes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._core import checks
from jaxgd._core.trees import PyTree
from jaxgd.rules._factors import Eigenbasis
from jaxgd.rules._stacks import Stacking

MAX_FACTOR = 1024


class Moments(NamedTuple):
    """All that a rule remembers of one stack of matrices.

    Attributes:
        variance: The rule's own mean square of the rotated gradients, which no refresh changes.
    """

    eigenbasis: Eigenbasis
    variance: jax.Array


class PreconditionerState(NamedTuple):
    """The state of `scale_by_kl_shampoo` and of `soap`.

    Attributes:
        until_refresh: How many more updates the bases serve.
    """

    count: jax.Array  # type: ignore[assignment]  # optax's name, though tuples have a `count`
    until_refresh: jax.Array
    stacks: list[Moments]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preconditioner:
    """A rule that rotates each gradient into its factors' eigenbasis, and scales it there.

    Attributes:
        first_moments: Gives the state for a stack of parameters.
        direction: Takes a stack's state, its rotated gradients and the update's number, from 1.
            It gives the direction, in the same basis, and the next state.
        lifetime: For a refresh after so many updates, how many more it serves.
    """

    first_moments: Callable[[jax.Array], Moments]
    direction: Callable[[Moments, jax.Array, jax.Array], tuple[jax.Array, Moments]]
    lifetime: Callable[[jax.Array], jax.Array | int]
    max_factor: int

    def transformation(self) -> optax.GradientTransformation:
        checks.count("max_factor", self.max_factor)
        return optax.GradientTransformation(self._init, self._update)

    def _init(self, params: PyTree) -> PreconditionerState:
        stacks = Stacking.of(params, self.max_factor).stack(params)
        moments = [self.first_moments(matrices) for matrices in stacks]
        return PreconditionerState(jnp.int32(0), jnp.int32(1), moments)

    def _update(
        self, grads: PyTree, state: PreconditionerState, params: PyTree = None
    ) -> tuple[PyTree, PreconditionerState]:
        state = jax.lax.cond(state.until_refresh == 0, self._refresh, lambda same: same, state)
        count, stacking = optax.safe_increment(state.count), Stacking.of(grads, self.max_factor)
        directions, stacks = [], []
        for moments, matrices in zip(state.stacks, stacking.stack(grads), strict=True):
            basis, number = moments.eigenbasis, count.astype(moments.variance.dtype)
            direction, moments = self.direction(moments, basis.rotate(matrices), number)
            directions.append(basis.rotate_back(direction))
            stacks.append(moments)
        new_state = PreconditionerState(count, state.until_refresh - 1, stacks)
        return stacking.unstack(directions), new_state

    def _refresh(self, state: PreconditionerState) -> PreconditionerState:
        stacks = [x._replace(eigenbasis=x.eigenbasis.refreshed()) for x in state.stacks]
        return PreconditionerState(state.count, jnp.int32(self.lifetime(state.count)), stacks)
