"""Rules that take gradients away from their answer: `optax.lookahead` and `optax.contrib.sam`.

A run's parameters are always the answer: lookahead's slow weights, or the last point of SAM that
is not adversarial. The point of the next gradient travels with the rule's state.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._core.rule_states import same_structure, states_named
from jaxgd._core.trees import PyTree, conjugate, select

_OUTERMOST = (
    "optax.lookahead works on two sets of parameters, so it must be the outermost rule. Put "
    "chains, masks and wrappers inside it."
)


class DetourState(NamedTuple):
    """The state of such a rule in a run.

    Attributes:
        inner: The rule's own state.
        iterate: The fast weights or the adversarial point. An opaque SAM has none.
        gradients: For an opaque SAM, how many the last update took by itself.
    """

    inner: PyTree
    iterate: PyTree
    gradients: jax.Array | None


def wrapped(state: PyTree, params: PyTree) -> PyTree:
    """A rule's first state, as a `DetourState` if it needs to be."""
    lookaheads, sams = states_named(state, "LookaheadState"), states_named(state, "SAMState")
    if not (lookaheads or sams):
        return state
    if lookaheads and isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "x0 must be the plain parameters, not optax.LookaheadParams: jaxgd keeps the fast "
            "weights itself, and returns the slow ones"
        )
    has_iterate = bool(_counters(state))
    if has_iterate and states_named(state, "ScheduleFreeState"):
        raise ValueError(
            "rule is not supported: a schedule-free rule has an answer of its own, so it cannot be "
            "joined with optax.lookahead, or with optax.contrib.sam unless opaque_mode=True"
        )
    is_opaque = any(x.cache is None for x in sams)
    return DetourState(state, params if has_iterate else None, jnp.int32(0) if is_opaque else None)


def gradient_point(state: PyTree, params: PyTree) -> PyTree:
    """Where the next update needs the gradient. For most rules, that is `params`."""
    return state.iterate if has_iterate(state) else params


def has_iterate(state: PyTree) -> bool:
    """Whether the `gradient_point` can differ from the parameters."""
    return isinstance(state, DetourState) and state.iterate is not None


def steps_since_sync(state: PyTree) -> jax.Array:
    """For how many steps the parameters have stood still while the `gradient_point` moved."""
    return functools.reduce(jnp.maximum, _counters(state))


def _counters(state: PyTree) -> list[jax.Array]:
    transparent = [x for x in states_named(state, "SAMState") if x.cache is not None]
    return [x.steps_since_sync for x in states_named(state, "LookaheadState") or transparent]


def update(
    rule: optax.GradientTransformation,
    state: DetourState,
    params: PyTree,
    ascent: PyTree,
    grad_fn: Callable[[PyTree], PyTree],
) -> tuple[PyTree, DetourState]:
    """The new parameters and state, from the direction of `ascent` at the `gradient_point`."""
    if states_named(state, "LookaheadState"):
        return _lookahead_update(rule, state, params, ascent)
    point, calls = gradient_point(state, params), []

    def ascent_at(adversarial: PyTree, number: int) -> PyTree:
        if not same_structure(adversarial, params):
            raise ValueError(
                "rule is not supported: with opaque_mode=True, optax.contrib.sam must cover all "
                "of the parameters; put the mask or partition inside it"
            )
        calls.append(number)
        return conjugate(grad_fn(adversarial))

    # SAM refuses the other extra arguments.
    updates, inner = rule.update(ascent, state.inner, point, grad_fn=ascent_at)
    point = optax.apply_updates(point, updates)
    gradients = None if state.gradients is None else jnp.int32(len(calls))
    if state.iterate is None:
        return point, DetourState(inner, None, gradients)
    return select(steps_since_sync(inner) == 0, point, params), DetourState(inner, point, gradients)


def _lookahead_update(
    rule: optax.GradientTransformation, state: DetourState, slow: PyTree, ascent: PyTree
) -> tuple[PyTree, DetourState]:
    pair = optax.LookaheadParams(fast=state.iterate, slow=slow)
    try:
        updates, inner = rule.update(ascent, state.inner, pair)
        pair = optax.apply_updates(pair, updates)
    except (AttributeError, TypeError, ValueError) as error:
        if type(state.inner).__name__ != "LookaheadState":
            error.add_note(_OUTERMOST)
        raise
    # After a sync the two differ only by rounding. Made equal, one gradient serves both.
    fast = select(steps_since_sync(inner) == 0, pair.slow, pair.fast)
    return pair.slow, DetourState(inner, fast, state.gradients)


@contextlib.contextmanager
def without_lookahead_warning() -> Iterator[None]:
    """Silence what `lookahead.init` logs on plain parameters. Only its state shows what it is."""

    def is_other(record: logging.LogRecord) -> bool:
        return "passed to lookahead init" not in str(record.msg)

    # If the root logger has no handler, absl would configure the caller's logging.
    absl, stand_in = logging.getLogger("absl"), logging.NullHandler()
    absl.addFilter(is_other)
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)
        absl.removeFilter(is_other)
