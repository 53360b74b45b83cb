"""Optax's protocol, with what its more demanding rules need beyond `update(grad, state)`."""

from collections.abc import Callable

import jax
import numpy as np
import optax

from jaxgd._core.trees import PyTree, cast_like, conjugate, strongly_typed

# Known by their states' names, since a chain or a wrapper hides which rules are inside.
_REFUSED = {
    "LookaheadState": "optax.lookahead keeps two sets of parameters",
    "SAMState": "optax.contrib.sam moves the parameters to adversarial points between its steps",
    "DifferentiallyPrivateAggregateState": "optax.contrib.dpsgd needs one gradient per row",
}
_SEARCHES = ("ScaleByZoomLinesearchState", "ScaleByBacktrackingLinesearchState")


def states_named(rule_state: PyTree, name: str) -> list[PyTree]:
    """The parts of a rule's state, however deeply nested, whose class has this name."""

    def matches(node: object) -> bool:
        return type(node).__name__ == name

    return [node for node in jax.tree.leaves(rule_state, is_leaf=matches) if matches(node)]


def line_searches(rule_state: PyTree) -> list[PyTree]:
    """The states of the line searches inside a rule."""
    return [search for name in _SEARCHES for search in states_named(rule_state, name)]


def search_trials(rule_state: PyTree) -> jax.Array | int:
    """The points that the rule's line searches tried in the last update."""
    return sum(search.info.num_linesearch_steps for search in line_searches(rule_state))


def init_rule(rule: optax.GradientTransformation, params: PyTree) -> PyTree:
    """The rule's first state. Raises for a rule that would give a wrong answer."""
    state = rule.init(params)
    for name, reason in _REFUSED.items():
        if states_named(state, name):
            raise ValueError(f"rule is not supported: {reason}, which jaxgd's loops do not provide")
    free = states_named(state, "ScheduleFreeState")
    if len(free) > 1 or (free and not _same_structure(free[0].z, params)):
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


def _same_structure(a: PyTree, b: PyTree) -> bool:
    structure: object = jax.tree.structure(a)
    return structure == jax.tree.structure(b)


def adopt_state(given: PyTree, expected: PyTree) -> PyTree:
    """A caller's `rule_state`, checked against the state (or its shapes) that the rule makes."""
    if not _same_structure(given, expected) or any(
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
) -> tuple[PyTree, PyTree]:
    """One update from JAX's gradient `grad`: the new params and the new state.

    `value_fn` gives the objective at other params, for a rule with a line search. The new state
    has the dtypes that the rule gave it, which may not be those of the old one.
    """
    ascent = conjugate(grad)
    extra = {"value": value, "grad": ascent, "value_fn": value_fn}
    if states_named(state, "HutchinsonState"):
        extra["obj_fn"] = value_fn
    # `MultiSteps` hands these on, though it is not of the class that says so.
    if not isinstance(rule, optax.MultiSteps):
        rule = optax.with_extra_args_support(rule)
    updates, state = rule.update(ascent, state, params, **extra)
    return optax.apply_updates(params, updates), state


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
