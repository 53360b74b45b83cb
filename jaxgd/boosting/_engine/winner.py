"""Choose the best learner of all the parts, and act on it in compiled code."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.hardware import on_cpu
from jaxgd.boosting._engine.parts import Parts

T = TypeVar("T")

TIE = 1e-12  # scores this close are equal, so that rounding cannot separate identical columns


def first_best(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The place of the best score, the earliest on ties, and that score."""
    best = jnp.max(scores)
    places = jnp.where(scores >= best * (1 - TIE), jnp.arange(len(scores)), len(scores) - 1)
    return jnp.min(places), best


def choose(
    parts: Parts, z: Sequence[jax.Array], barred: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The winner, counted through all the parts, and its score."""
    scores = jnp.concatenate([p.scores(own) for p, own in zip(parts, z, strict=True)])
    return first_best(scores if barred is None else jnp.where(barred, -1, scores))


def with_winner(parts: Parts, winner: jax.Array, act: Callable[[int, jax.Array], T]) -> T:
    """`act(k, j)`, where the winner is learner j of part k.

    An accelerator would ask the host which branch to take, so it takes them all.
    """
    places = range(len(parts))
    firsts = [sum(part.count for part in parts[:k]) for k in places]
    which = jnp.sum(winner >= jnp.array(firsts), dtype=jnp.int32) - 1
    branches = [lambda k=k: act(k, jnp.where(which == k, winner - firsts[k], 0)) for k in places]
    if on_cpu():
        return lax.switch(which, branches)
    return jax.tree.map(functools.partial(lax.select_n, which), *(own() for own in branches))


def widest(parts: Parts) -> int:
    """The most coefficients that any learner has."""
    return max(part.width for part in parts)


def widened(parts: Parts, coefficients: jax.Array) -> jax.Array:
    """`coefficients` padded with zeros, so that every learner's have one shape."""
    return jnp.pad(coefficients, (0, widest(parts) - len(coefficients)))
