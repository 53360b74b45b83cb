"""The loops and branches inside a method's step, and a way to take that step without them.

An accelerator asks the host before each branch, and before each turn of a loop whose length is not
a constant. So a method leaves both to a `Flow`, and is written once for either kind.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxgd._core import lanes
from jaxgd._core.trees import PyTree, select

_State = TypeVar("_State")


class Flow:
    """JAX's own loops and branches."""

    def while_loop(
        self,
        condition: Callable[[_State], jax.Array],
        body: Callable[[_State], _State],
        start: _State,
    ) -> _State:
        """Apply `body` to the state while `condition` holds."""
        return jax.lax.while_loop(condition, body, start)

    def when(self, needed: jax.Array, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
        """`compute()` if it is needed, else `otherwise`."""
        return lanes.when(needed, compute, otherwise)


class LoopProgress(NamedTuple):
    """How far one loop of a step has come."""

    under_way: jax.Array
    state: PyTree


class StraightFlow(Flow):
    """One pass through a step, in which every branch is computed and each loop takes one turn.

    The step's result is right only if `finished`. Otherwise the same step must be passed again,
    with this flow's `progress`, and each loop then goes on from where it was.
    """

    def __init__(self, progress: list[LoopProgress] | None) -> None:
        self.finished = self._needed = jnp.array(True)
        self._earlier = progress
        self._loops: list[LoopProgress] = []

    @property
    def progress(self) -> list[LoopProgress]:
        """How far each loop has come. That of a new step is all zeros."""
        return [LoopProgress(reached & ~self.finished, state) for reached, state in self._loops]

    def while_loop(
        self,
        condition: Callable[[_State], jax.Array],
        body: Callable[[_State], _State],
        start: _State,
    ) -> _State:
        state = start
        if self._earlier is not None:
            under_way, earlier = self._earlier[len(self._loops)]
            state = select(under_way, earlier, start)
        state = select(condition(state), body(state), state)
        # Until the loops before it have ended, this one's start is not the true one.
        self._loops.append(LoopProgress(self.finished, state))
        self.finished &= ~(self._needed & condition(state))
        return state

    def when(self, needed: jax.Array, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
        around, self._needed = self._needed, self._needed & needed
        computed, self._needed = compute(), around
        return select(needed, computed, otherwise)
