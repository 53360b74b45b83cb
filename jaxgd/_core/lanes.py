"""Branches and loop conditions that stay cheap under `vmap`.

Given a condition for each lane, `lax.cond` makes a copy of the objective's data for each lane,
and `lax.while_loop` copies its whole carry, history included, on every turn.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgd._core.trees import PyTree, select


@jax.custom_batching.custom_vmap
def any_lane(flag: jax.Array) -> jax.Array:
    """`flag`, joined over the lanes of every enclosing `vmap`."""
    return flag


@any_lane.def_vmap
def _join(_size: int, _batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_lane(jnp.any(flags)), False


@jax.custom_batching.custom_vmap
def _own_lane(flag: jax.Array) -> jax.Array:
    """`flag`, given `any_lane(flag)`. Without `vmap` that is a constant, so XLA drops it."""
    return flag | True


@_own_lane.def_vmap
def _keep(_size: int, _batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return flags, True


def when(needed: jax.Array, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`compute()` where it is needed. It is skipped if no lane needs it."""
    return jax.lax.cond(
        any_lane(needed), lambda: select(_own_lane(needed), compute(), otherwise), lambda: otherwise
    )
