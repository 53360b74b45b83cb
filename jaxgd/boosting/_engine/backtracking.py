"""Halve a step until the risk falls by enough (Armijo's rule)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.boosting._engine.state import Along, Search, State, refitted, state_at
from jaxgd.families._base import Family
from jaxgd.families._sample import Sample

MAX_HALVINGS = 200

#: The search after a trial, and the descent and the risk that the trial met.
Trial = tuple[Search, jax.Array, jax.Array]


def backtrack(
    family: Family,
    sample: Sample,
    state: State,
    along: Along,
    whole: jax.Array,
    slack: Any,
    at_kink: jax.Array,
) -> tuple[State, jax.Array]:
    """Halve the length `whole` until the risk falls by all but `slack` of what the slope says.

    If the state has a `search`, this makes just its next trial, with no loop and no branch. The
    result then counts only if its own `search` is done.
    """
    h, _, slope = along

    def attempt(search: Search) -> Trial:
        moved = state_at(family, sample, state.f + search.length * h, state.nuisance)
        predicted, finite = search.length * slope, jnp.isfinite(moved.risk)
        shows = slack * predicted > 1e-10 * jnp.abs(state.risk)
        falls = shows & (moved.risk <= state.risk - (1 - slack) * predicted)
        verdict = (lax.cond if state.search is None else _either)(
            (finite & (falls | search.is_last)) | (search.length == 0),
            lambda: search._replace(done=jnp.array(True)),
            lambda: look_closer(search, moved.descent, finite & ~shows),
        )
        return verdict, moved.descent, moved.risk

    def look_closer(search: Search, descent: jax.Array, slight: jax.Array) -> Search:
        length, turn = search.length, slope - sample.mean(descent * h)
        whole_turn = jnp.where(search.is_first, turn, search.whole_turn)
        # A fall too small for the risk to show is judged by the slope, as it is for a parabola.
        done = slight & (turn <= 2 * slack * slope)
        # If the shortest step turns the slope as the whole one does, the loss has a kink here.
        # Halving would stall there for good, so the step goes through it.
        last_resort = jnp.where(~search.is_last & (turn > 0.01 * whole_turn), at_kink, 0)
        rounding = 1e-13 * jnp.sqrt(sample.mean(state.f**2) / slope)
        is_last = search.is_last | ~(length > jnp.maximum(rounding, whole * 0.5**MAX_HALVINGS))
        shorter = jnp.where(is_last, last_resort, length / 2)
        return Search(jnp.where(done, length, shorter), whole_turn, jnp.array(False), is_last, done)

    if (so_far := state.search) is None:
        first = Search.unbegun()._replace(length=whole), state.descent, state.risk
        search, descent, risk = lax.while_loop(lambda x: ~x[0].done, lambda x: attempt(x[0]), first)
    else:
        length = jnp.where(so_far.is_first, whole, so_far.length)
        search, descent, risk = attempt(so_far._replace(length=length))
    after = State(state.f + search.length * h, descent, risk, state.nuisance)
    if family.has_nuisance:
        after = refitted(family, sample, after.f, state.nuisance)
    return after._replace(search=so_far and search), search.length


def once_done(before: State, after: State) -> tuple[State, Any]:
    """The state for the next turn, and whether this one ended the step."""
    if before.search is None or after.search is None:
        return after._replace(search=before.search), True
    done = after.search.done.all()
    ended = after._replace(search=Search.unbegun(after.search.done.shape))
    return _either(done, lambda: ended, lambda: before._replace(search=after.search)), done


def _either(holds: jax.Array, if_so: Any, if_not: Any) -> Any:
    """`lax.cond` with no branch: both sides are computed."""
    return jax.tree.map(functools.partial(jnp.where, holds), if_so(), if_not())
