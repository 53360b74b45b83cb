"""Optax's protocol, with what its more demanding rules need beyond `update(grad, state)`."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax

from jaxgd._core import detours
from jaxgd._core.detours import DetourState
from jaxgd._core.rule_states import same_structure, states_named
from jaxgd._core.trees import PyTree, cast_like, conjugate, strongly_typed

# Rules are known by their states' names, since a chain or a wrapper hides which are inside.
_SEARCHES = ("ScaleByZoomLinesearchState", "ScaleByBacktrackingLinesearchState")


def line_searches(rule_state: PyTree) -> list[PyTree]:
    """The states of the line searches inside a rule."""
    return [search for name in _SEARCHES for search in states_named(rule_state, name)]


def makes_trials(rule_state: PyTree) -> bool:
    """Whether the rule evaluates the objective at points of its own."""
    return bool(line_searches(rule_state) or _own_gradients(rule_state))


def search_trials(rule_state: PyTree) -> jax.Array | int:
    """At how many such points it did so in the last update."""
    searched = (search.info.num_linesearch_steps for search in line_searches(rule_state))
    return sum([*searched, *_own_gradients(rule_state)])


def _own_gradients(rule_state: PyTree) -> list[jax.Array]:
    is_detour = isinstance(rule_state, DetourState)
    return [rule_state.gradients] if is_detour and rule_state.gradients is not None else []


def steps_since_update(rule_state: PyTree) -> jax.Array | int:
    """How long a rule that moves the params only every few steps has left them; else 0."""
    counts = [x.mini_step for x in states_named(rule_state, "MultiStepsState")]
    counts += [x.count for x in states_named(rule_state, "ApplyEvery")]
    if detours.has_iterate(rule_state):
        counts.append(detours.steps_since_sync(rule_state))
    return functools.reduce(jax.numpy.minimum, counts) if counts else 0


def own_init(rule: optax.GradientTransformation, params: PyTree) -> PyTree:
    """The state that the rule itself makes."""
    with detours.without_lookahead_warning():
        return rule.init(params)


def init_rule(rule: optax.GradientTransformation, params: PyTree) -> PyTree:
    """The rule's first state. Raises for a rule that would give a wrong answer."""
    state = detours.wrapped(own_init(rule, params), params)
    if states_named(state, "DifferentiallyPrivateAggregateState"):
        raise ValueError(
            "rule is not supported: optax.contrib.dpsgd needs one gradient per row, and its "
            "guarantee needs its own sampling of batches. For private training, use jax-privacy."
        )
    free = states_named(state, "ScheduleFreeState")
    if len(free) > 1 or (free and not same_structure(free[0].z, params)):
        raise ValueError(
            "rule is not supported: optax.contrib.schedule_free must cover all of the parameters, "
            "once; put the mask or partition inside it"
        )
    if states_named(state, "MonitorState"):
        state = _with_first_measurements(rule, state, params)
    return strongly_typed(state)


def _with_first_measurements(
    rule: optax.GradientTransformation, state: PyTree, params: PyTree
) -> PyTree:
    """`state` with zeros for what `optax.monitor` adds to it at the first update.

    A compiled loop needs a state whose structure never changes.
    """

    def first_update(state: PyTree, params: PyTree) -> PyTree:
        def stand_in(point: PyTree) -> jax.Array:
            return optax.tree.norm(point)

        return apply_rule(rule, state, params, stand_in(params), params, stand_in)[1]

    known = dict(jax.tree.leaves_with_path(state))
    return jax.tree.map_with_path(
        lambda path, x: known[path] if path in known else jax.numpy.zeros(x.shape, x.dtype),
        jax.eval_shape(first_update, state, params),
    )


def check_same_structure(old: PyTree, new: PyTree) -> None:
    """Refuse a rule whose update gives its state another structure."""
    if len(jax.tree.leaves(old)) != len(jax.tree.leaves(new)):
        raise ValueError(
            "rule is not supported: a compiled loop needs its state to keep its structure, but "
            f"init gave {jax.tree.structure(old)} and update gave {jax.tree.structure(new)}"
        )


def adopt_state(given: PyTree, expected: PyTree) -> PyTree:
    """A caller's `rule_state`, checked against the state (or its shapes) that the rule makes."""
    if not same_structure(given, expected) or any(
        np.shape(a) != b.shape
        for a, b in zip(jax.tree.leaves(given), jax.tree.leaves(expected), strict=True)
    ):
        raise ValueError(
            "rule_state does not belong to this rule and x0: "
            f"got {jax.tree.map(np.shape, given)}, expected {jax.tree.map(np.shape, expected)}"
        )
    return cast_like(jax.tree.map(jax.numpy.array, given), expected)


def apply_rule(
    rule: optax.GradientTransformation,
    state: PyTree,
    params: PyTree,
    value: jax.Array,
    grad: PyTree,
    value_fn: Callable[[PyTree], jax.Array],
    grad_fn: Callable[[PyTree], PyTree] | None = None,
) -> tuple[PyTree, PyTree]:
    """One update from JAX's gradient `grad`: the new params and the new state.

    `value` and `grad` are those at `detours.gradient_point`. `value_fn` gives the objective at
    other params, for a rule with a line search, and `grad_fn` its gradient, for SAM. The new state
    has the dtypes that the rule gave it, which may not be those of the old one.
    """
    ascent = conjugate(grad)
    if isinstance(state, DetourState):
        return detours.update(
            _taking_extras(rule), state, params, ascent, grad_fn or jax.grad(value_fn)
        )
    extra = {"value": value, "grad": ascent, "value_fn": value_fn}
    if states_named(state, "HutchinsonState"):
        extra["obj_fn"] = value_fn
    updates, state = _taking_extras(rule).update(ascent, state, params, **extra)
    return optax.apply_updates(params, updates), state


def _taking_extras(rule: optax.GradientTransformation) -> optax.GradientTransformation:
    # `MultiSteps` hands extra arguments on, though it is not of the class that says so.
    return rule if isinstance(rule, optax.MultiSteps) else optax.with_extra_args_support(rule)


def evaluation_point(state: PyTree, params: PyTree) -> PyTree:
    """The answer that an iterate stands for. Only schedule-free rules tell the two apart."""
    for free in states_named(state, "ScheduleFreeState"):
        return cast_like(optax.contrib.schedule_free_eval_params(free, params), params)
    return params


def iterate_from(state: PyTree, answer: PyTree) -> PyTree:
    """The inverse of `evaluation_point`, for continuing a run from its result."""
    for free in states_named(state, "ScheduleFreeState"):
        mixed = jax.tree.map(lambda x, z, b1=free.b1: b1 * x + (1 - b1) * z, answer, free.z)
        return cast_like(mixed, answer)
    return answer
