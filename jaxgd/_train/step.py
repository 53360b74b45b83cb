"""One stochastic step, as a pure function of the run's state, a batch and the step's number."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core import checks, nnx, optax_rule
from jaxgd._core.layout import Layout
from jaxgd._core.trees import (
    PyTree,
    at_least_float32,
    cast_like,
    is_array,
    is_inexact,
    named_leaves,
    strongly_typed,
)
from jaxgd._train.averaging import Averaging
from jaxgd._train.data.table import Schema
from jaxgd._train.devices.sharding import CallersView
from jaxgd._train.microbatch import in_pieces, is_metric


class TrainState(NamedTuple):
    """All that one step hands to the next."""

    params: PyTree
    rule_state: PyTree
    state: PyTree
    average: PyTree

    @property
    def point(self) -> list[jax.Array]:
        """The leaves of the parameters that a run would return now, then of the model state."""
        if self.average is not None:
            return jax.tree.leaves((cast_like(self.average[0], self.params), self.state))
        answer = optax_rule.evaluation_point(self.rule_state, self.params)
        return jax.tree.leaves((answer, self.state))


class Outcome(NamedTuple):
    """What a step saw on its batch, before it updated the parameters."""

    figures: jax.Array  # the loss, each metric, then any trials of a line search for each row
    grad: list[jax.Array]
    aux: PyTree
    spoils_state: jax.Array | None  # `None` without a floating model state


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """The caller's loss and rule, and the conventions that they follow."""

    loss: Callable[..., Any]
    rule: Any
    layout: Layout
    view: CallersView
    root_key: tuple[Any, Any] | None  # its data and its kind, if the loss takes a key
    stateful: bool
    has_aux: bool
    averaging: Averaging | None
    microbatch: int | None

    def start(self, params: PyTree, state: PyTree, given_rule_state: PyTree) -> TrainState:
        rule_state = optax_rule.init_rule(self.rule, params)
        average = self.averaging.start(params) if self.averaging else None
        if given_rule_state is not None:
            rule_state = optax_rule.adopt_state(given_rule_state, rule_state)
            params = optax_rule.iterate_from(rule_state, params)
        return TrainState(params, rule_state, strongly_typed(state), average)

    def __call__(
        self, old: TrainState, schema: Schema, rows: list[jax.Array], number: Any, full_aux: PyTree
    ) -> tuple[TrainState, Outcome]:
        """`full_aux` has the shapes of a full batch's aux, once those are known."""

        def value_at(params: PyTree) -> jax.Array:
            return self._on_rows(params, old.state, schema, rows, number, False)[0][0]

        (value, (state, aux)), grad = self._on_rows(old.params, old.state, schema, rows, number)
        params, rule_state = optax_rule.apply_rule(
            self.rule, old.rule_state, old.params, value, grad, value_at
        )
        average = old.average
        if self.averaging:
            point = optax_rule.evaluation_point(rule_state, params)
            average = self.averaging.extend(average, point, number)
        new = strongly_typed(TrainState(params, rule_state, state, average))
        aux = strongly_typed(aux)
        if full_aux is not None:  # a `squeeze` in the loss takes the axis of a batch of one row
            aux = jax.tree.map(lambda x, full: x[None] if x.ndim < full.ndim else x, aux, full_aux)
        figures = [at_least_float32(value), *filter(is_metric, jax.tree.leaves(aux))]
        if optax_rule.line_searches(rule_state):
            trials = optax_rule.search_trials(rule_state).astype(figures[0].dtype)
            figures.append(trials / len(rows[0]))
        spoils_state = _turns_non_finite(*map(jax.tree.leaves, (old.state, new.state)))
        return new, Outcome(jnp.stack(figures), jax.tree.leaves(grad), aux, spoils_state)

    def _on_rows(
        self,
        params: PyTree,
        state: PyTree,
        schema: Schema,
        rows: list[jax.Array],
        number: jax.Array,
        with_grad: bool = True,
    ) -> tuple[Any, PyTree]:
        """What `evaluate` gives and its gradient, in microbatches if the batch is larger."""

        def evaluate(state: PyTree, batch: PyTree, key: Any) -> tuple[Any, PyTree]:
            if with_grad:
                return jax.value_and_grad(self.evaluate, has_aux=True)(params, state, batch, key)
            return self.evaluate(params, state, batch, key), None

        def piece(state: PyTree, first: Any, size: int) -> tuple[Any, PyTree]:
            batch = self.view.placement.split_rows(schema.batch(rows, first, size))
            return evaluate(state, batch, None if key is None else jax.random.fold_in(key, first))

        key, size = self.key(number), len(rows[0])
        if self.microbatch is None or size <= self.microbatch:
            return evaluate(state, schema.batch(rows), key)
        whole = jax.eval_shape(lambda: self.evaluate(params, state, schema.batch(rows), key))
        return in_pieces(piece, state, params if with_grad else None, whole, size, self.microbatch)

    def key(self, number: Any) -> jax.Array | None:
        if self.root_key is None:
            return None
        data, kind = self.root_key
        return jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(data), impl=kind), number)

    def call(
        self, loss: Callable[..., Any], params: PyTree, state: PyTree, batch: PyTree, key: Any
    ) -> Any:
        """Call the training or the validation loss as the caller wrote it."""

        def call(model: PyTree, batch: PyTree, args: Any, state: PyTree, key: Any) -> Any:
            options = {"state": state} if self.stateful else {}
            options |= {} if key is None else {"key": key}
            with nnx.unchanged(model):
                return loss(model, batch, *args, **options)

        # A frozen table is a JAX array too, so that a batch can index it.
        leaves = [
            jnp.asarray(x) if is_inexact(x) and x.ndim and not trained else x
            for x, trained in zip(self.view.leaves, self.layout.optimised, strict=True)
        ]
        model = dataclasses.replace(self.layout, leaves=tuple(leaves)).merge(params)
        return self.view.call(call, model, batch, state, key)

    def evaluate(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array | None
    ) -> tuple[jax.Array, tuple[PyTree, PyTree]]:
        """The loss on a batch, with the new model state and the aux."""
        out = self.call(self.loss, params, state, batch, key)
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
