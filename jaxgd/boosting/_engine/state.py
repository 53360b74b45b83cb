"""What one step of the gradient loop hands to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.families._base import Family, Nuisance
from jaxgd.families._sample import Sample


class Search(NamedTuple):
    """A search for a step's length, between two trials. Once `done`, `length` is the result."""

    length: jax.Array
    full_slope_change: jax.Array  # how much the first, full length changed the slope
    is_first: jax.Array
    is_last: jax.Array
    done: jax.Array

    @classmethod
    def unbegun(cls, shape: tuple[int, ...] = ()) -> "Search":
        """The search before its first trial."""
        zero, no = jnp.zeros(shape), jnp.zeros(shape, bool)
        return cls(length=zero, full_slope_change=zero, is_first=~no, is_last=no, done=no)


class State(NamedTuple):
    """The fit `f`, with the negative gradient `descent` and the `risk` there.

    A loss with kinks has them rounded off over `kink_width`. A loop that tries one length a turn
    keeps each predictor's `search` here.
    """

    f: jax.Array
    descent: jax.Array
    risk: jax.Array
    nuisance: jax.Array
    kink_width: jax.Array | None = None
    search: Search | None = None


class Along(NamedTuple):
    """The winner's fit `h`, its mean `square`, and the `slope` at which the risk falls along it."""

    h: jax.Array
    square: jax.Array
    slope: jax.Array


def state_at(family: Family, sample: Sample, f: jax.Array, nuisance: Nuisance) -> State:
    """The state at `f`, with this nuisance."""
    descent, risk = family.descent(sample, f, nuisance), family.risk(sample, f, nuisance)
    return State(f, descent, risk, jnp.asarray(nuisance))


def refitted(family: Family, sample: Sample, f: jax.Array, nuisance: Nuisance) -> State:
    """The state at `f`, with the nuisance estimated afresh."""
    return state_at(family, sample, f, family.fit_nuisance(sample, f, nuisance))
