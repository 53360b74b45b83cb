"""What one step of the gradient loop hands to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.families._base import Family
from jaxgd.families._sample import Sample


class Search(NamedTuple):
    """A search for a step's length, between two trials. `length` is the next, or else the last."""

    length: jax.Array
    whole_turn: jax.Array  # how much the whole step changed the slope
    is_first: jax.Array
    is_last: jax.Array
    done: jax.Array

    @classmethod
    def unbegun(cls, shape: tuple[int, ...] = ()) -> "Search":
        zero, no = jnp.zeros(shape), jnp.zeros(shape, bool)
        return cls(zero, zero, ~no, no, no)


class State(NamedTuple):
    """A loop that takes one trial a turn keeps each predictor's `search` here."""

    f: jax.Array
    descent: jax.Array
    risk: jax.Array
    nuisance: jax.Array
    width: Any = None  # over which a kink is rounded
    search: Search | None = None


class Along(NamedTuple):
    """The winner's fit `h`, its mean `square`, and the `slope` at which the risk falls along it."""

    h: jax.Array
    square: jax.Array
    slope: jax.Array


def state_at(family: Family, sample: Sample, f: jax.Array, nuisance: Any) -> State:
    return State(f, family.descent(sample, f, nuisance), family.risk(sample, f, nuisance), nuisance)


def refitted(family: Family, sample: Sample, f: jax.Array, nuisance: Any) -> State:
    """The state at `f`, with the nuisance estimated afresh."""
    return state_at(family, sample, f, family.fit_nuisance(sample, f, nuisance))
