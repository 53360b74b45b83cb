"""Halve a step until the risk falls by enough (Armijo's rule)."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgd.boosting._engine.state import Along, Search, State, refitted, state_at
from jaxgd.families._base import Family
from jaxgd.families._sample import Sample

T = TypeVar("T")

MAX_HALVINGS = 200


class Trial(NamedTuple):
    """The search after trying a length, and the descent and the risk that it met there."""

    search: Search
    descent: jax.Array
    risk: jax.Array


def backtrack(
    family: Family,
    sample: Sample,
    state: State,
    along: Along,
    *,
    full: ArrayLike,
    slack: ArrayLike,
    at_kink: ArrayLike,
) -> tuple[State, jax.Array]:
    """Halve the length `full` until the risk falls by all but `slack` of what the slope predicts.

    Returns the new state and the length. A kink that no length gets past is crossed by `at_kink`.
    If the state has a `search`, this makes just its next trial, with no loop and no branch. The
    result then counts only if its own `search` is done.
    """
    h, slope = along.h, along.slope

    def attempt(search: Search) -> Trial:
        moved = state_at(family, sample, state.f + search.length * h, state.nuisance)
        predicted, is_finite = search.length * slope, jnp.isfinite(moved.risk)
        above_rounding = slack * predicted > 1e-10 * jnp.abs(state.risk)
        satisfies_armijo = above_rounding & (moved.risk <= state.risk - (1 - slack) * predicted)
        cond = lax.cond if state.search is None else _branchless_cond
        after = cond(
            (is_finite & (satisfies_armijo | search.is_last)) | (search.length == 0),
            lambda: search._replace(done=jnp.array(True)),
            lambda: judge_by_slope(search, moved.descent, is_finite & ~above_rounding),
        )
        return Trial(after, moved.descent, moved.risk)

    def judge_by_slope(search: Search, descent: jax.Array, within_rounding: jax.Array) -> Search:
        length, slope_change = search.length, slope - sample.mean(descent * h)
        full_change = jnp.where(search.is_first, slope_change, search.full_slope_change)
        # A fall too small for the risk to show is judged by the slope, as it is for a parabola.
        done = within_rounding & (slope_change <= 2 * slack * slope)
        # If the shortest step changes the slope as the full one does, the loss has a kink here.
        # Halving would stall there for good, so the step goes through it.
        last_resort = jnp.where(~search.is_last & (slope_change > 0.01 * full_change), at_kink, 0)
        rounding = 1e-13 * jnp.sqrt(sample.mean(state.f**2) / slope)
        is_last = search.is_last | ~(length > jnp.maximum(rounding, full * 0.5**MAX_HALVINGS))
        shorter = jnp.where(is_last, last_resort, length / 2)
        return Search(
            length=jnp.where(done, length, shorter),
            full_slope_change=full_change,
            is_first=jnp.array(False),
            is_last=is_last,
            done=done,
        )

    if state.search is None:
        first = Trial(
            Search.unbegun()._replace(length=jnp.asarray(full)), state.descent, state.risk
        )
        last = lax.while_loop(lambda x: ~x.search.done, lambda x: attempt(x.search), first)
    else:
        length = jnp.where(state.search.is_first, full, state.search.length)
        last = attempt(state.search._replace(length=length))
    after = State(state.f + last.search.length * h, last.descent, last.risk, state.nuisance)
    if family.has_nuisance:
        after = refitted(family, sample, after.f, state.nuisance)
    if state.search is not None:
        after = after._replace(search=last.search)
    return after, last.search.length


def once_done(before: State, after: State) -> tuple[State, jax.Array | bool]:
    """The state for the next turn, and whether this one ended the step."""
    if before.search is None or after.search is None:
        return after._replace(search=before.search), True
    done = after.search.done.all()
    ended = after._replace(search=Search.unbegun(after.search.done.shape))
    return _branchless_cond(done, lambda: ended, lambda: before._replace(search=after.search)), done


def _branchless_cond(holds: jax.Array, if_so: Callable[[], T], if_not: Callable[[], T]) -> T:
    """`lax.cond` that computes both sides."""
    return jax.tree.map(functools.partial(jnp.where, holds), if_so(), if_not())
