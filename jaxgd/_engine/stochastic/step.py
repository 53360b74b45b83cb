"""One stochastic step, as a pure function of the carry, a batch and the step's number."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core import checks, nnx
from jaxgd._core.layout import Layout
from jaxgd._core.trees import PyTree, cast_like, is_array, is_inexact, named_leaves, strongly_typed
from jaxgd._methods import optax_rule


class Carry(NamedTuple):
    """All that one step hands to the next. `average` is a (mean, rounding error) pair."""

    params: PyTree
    rule_state: PyTree
    state: PyTree
    average: PyTree


class Outcome(NamedTuple):
    """What a step saw on its batch, before it updated the parameters."""

    loss: jax.Array
    grad: PyTree
    aux: PyTree
    trials: jax.Array | None  # of a line search, for each row, since figures are summed by rows
    spoils_state: jax.Array | None  # `None` without a floating model state

    @property
    def figures(self) -> list[Any]:
        """What the history averages: the loss, then each metric, then any trials."""
        metrics = filter(is_metric, jax.tree.leaves(self.aux))
        return [self.loss, *metrics, *jax.tree.leaves(self.trials)]


@dataclasses.dataclass(frozen=True)
class Problem:
    """The caller's loss and rule, and the conventions that they follow."""

    loss: Callable[..., Any]
    rule: Any
    layout: Layout
    args: tuple[Any, ...]
    seed_words: Any
    root_key: tuple[Any, Any] | None  # its data and its kind, if the loss takes a key
    stateful: bool
    has_aux: bool
    average_from: int | None

    def model(self, params: PyTree) -> PyTree:
        """What the loss gets. A frozen table is a JAX array too, so that a batch can index it."""
        layout = self.layout
        leaves = [
            jnp.asarray(x) if is_inexact(x) and x.ndim and not trained else x
            for x, trained in zip(layout.leaves, layout.optimised, strict=True)
        ]
        return dataclasses.replace(layout, leaves=tuple(leaves)).merge(params)

    def start(self, params: PyTree, state: PyTree, given_rule_state: PyTree) -> Carry:
        rule_state = optax_rule.init_rule(self.rule, params)
        if given_rule_state is not None:
            rule_state = optax_rule.adopt_state(given_rule_state, rule_state)
        average = None
        if self.average_from is not None:
            mean = jax.tree.map(at_least_float32, params)
            average = mean, jax.tree.map(jnp.zeros_like, mean)
        if given_rule_state is not None:
            params = optax_rule.iterate_from(rule_state, params)
        return Carry(params, rule_state, strongly_typed(state), average)

    def step(self, carry: Carry, batch: PyTree, number: jax.Array) -> tuple[Carry, Outcome]:
        def evaluate(params: PyTree) -> tuple[jax.Array, tuple[PyTree, PyTree]]:
            return self.evaluate(params, carry.state, batch, self.key(number))

        old_state = jax.tree.leaves(carry.state)
        (value, (state, aux)), grad = jax.value_and_grad(evaluate, has_aux=True)(carry.params)
        params, rule_state = optax_rule.apply_rule(
            self.rule, carry.rule_state, carry.params, value, grad, lambda p: evaluate(p)[0]
        )
        average = carry.average
        if self.average_from is not None:
            point = optax_rule.evaluation_point(rule_state, params)
            average = _extend_average(average, point, number + 1 - self.average_from)
        new = strongly_typed(Carry(params, rule_state, state, average))
        value, trials = at_least_float32(value), None
        if optax_rule.line_searches(rule_state):
            rows = len(jax.tree.leaves(batch)[0])
            trials = optax_rule.search_trials(rule_state).astype(value.dtype) / rows
        spoils_state = _turns_non_finite(old_state, jax.tree.leaves(new.state))
        return new, Outcome(value, grad, strongly_typed(aux), trials, spoils_state)

    def key(self, number: Any) -> jax.Array | None:
        if self.root_key is None:
            return None
        data, kind = self.root_key
        return jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(data), impl=kind), number)

    def value(self, params: PyTree, state: PyTree, batch: PyTree) -> jax.Array:
        return self.evaluate(params, state, batch, self.key(0))[0]

    def evaluate(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array | None
    ) -> tuple[jax.Array, tuple[PyTree, PyTree]]:
        """The loss on a batch, with the new model state and the aux."""
        options = {"state": state} if self.stateful else {}
        if key is not None:
            options["key"] = key
        with nnx.unchanged(self.model(params)) as model:
            out = self.loss(model, batch, *self.args, **options)
        new_state = aux = None
        if self.stateful and self.has_aux:
            expected = "(value, (new_state, aux)) when given state and has_aux"
            out, rest = checks.pair("loss", out, expected)
            new_state, aux = checks.pair("loss", rest, expected)
        elif self.stateful:
            out, new_state = checks.pair("loss", out, "(value, new_state) when given state")
        elif self.has_aux:
            out, aux = checks.pair("loss", out, "(value, aux) when has_aux is set")
        _check_new_state(state, new_state)
        for path, leaf in named_leaves(aux, "aux"):
            if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
                raise TypeError(f"loss must return only arrays and numbers, but {path} is {leaf!r}")
        return checks.real_scalar("loss", out), (new_state, aux)


def answer(carry: Carry) -> PyTree:
    """The parameters that a run would return now."""
    if carry.average is not None:
        return cast_like(carry.average[0], carry.params)
    return optax_rule.evaluation_point(carry.rule_state, carry.params)


def at_least_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def is_metric(leaf: Any) -> bool:
    """Whether a leaf of the aux is averaged into the history."""
    return leaf.shape == () and (
        jnp.issubdtype(leaf.dtype, jnp.floating)
        or jnp.issubdtype(leaf.dtype, jnp.integer)
        or leaf.dtype == bool
    )


def unsqueezed(aux: PyTree, like: PyTree) -> PyTree:
    """Give back the batch axis that a `squeeze` in the loss takes from a batch of one row."""
    return jax.tree.map(lambda x, full: x[None] if x.ndim < full.ndim else x, aux, like)


def widened(carry: PyTree, after_step: PyTree) -> PyTree:
    """The carry in dtypes that hold what a step makes of it, as when a state starts from int 0."""

    def widen(x: Any, new: Any) -> Any:
        return x if x.dtype == new.dtype else x.astype(jnp.promote_types(x.dtype, new.dtype))

    return jax.tree.map(widen, carry, after_step)


def _extend_average(average: PyTree, point: PyTree, count: jax.Array) -> PyTree:
    # Compensated summation: a plain float32 mean stops moving after about a million terms.
    def extend(mean: jax.Array, error: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        change = (x - mean) / jnp.maximum(count, 1).astype(mean.dtype) + error
        moved = mean + change
        return jnp.where(count > 1, moved, x), jnp.where(count > 1, change - (moved - mean), 0)

    pairs = list(map(extend, *map(jax.tree.leaves, (*average, point))))
    structure = jax.tree.structure(point)
    return tuple(jax.tree.unflatten(structure, leaves) for leaves in zip(*pairs, strict=True))


def _turns_non_finite(old: list[Any], new: list[Any]) -> jax.Array | None:
    """A state may start from infinity or NaN, as a running minimum does, but not come to it."""
    lost = [
        jnp.any(jnp.isfinite(a) & ~jnp.isfinite(b))
        for a, b in zip(old, new, strict=True)
        if is_inexact(b) and b.size
    ]
    return functools.reduce(jnp.logical_or, lost) if lost else None


def _check_new_state(state: PyTree, new_state: PyTree) -> None:
    expected: Any = jax.tree.structure(state)
    if expected != jax.tree.structure(new_state):
        raise TypeError(
            f"loss must return a new state with the structure of state, "
            f"{expected}, got {jax.tree.structure(new_state)}"
        )
    for (path, old), new in zip(
        named_leaves(state, "state"), jax.tree.leaves(new_state), strict=True
    ):
        if jnp.shape(old) != jnp.shape(new):
            raise ValueError(
                f"loss changed the shape of {path} from {jnp.shape(old)} to {jnp.shape(new)}"
            )
