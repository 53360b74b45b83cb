"""The caller's loss, called in the form that they wrote it, and its gradient."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core import checks, nnx
from jaxgd._core.layout import Layout
from jaxgd._core.scalars import is_metric
from jaxgd._core.trees import PyTree, at_least_float32, is_array, is_inexact, named_leaves
from jaxgd._train.data.table import Schema
from jaxgd._train.devices.placement import Placement
from jaxgd._train.devices.sharding import CallersView


@dataclasses.dataclass(frozen=True)
class Batch:
    """A step's rows inside compiled code, as a list of leaves."""

    leaves: list[jax.Array]
    schema: Schema
    placement: Placement

    @property
    def size(self) -> int:
        return len(self.leaves[0])

    def whole(self) -> PyTree:
        """The batch as the loss gets it."""
        return self.schema.batch(self.leaves)

    def piece(self, first: int | jax.Array, size: int) -> PyTree:
        """The same for `size` of its rows, from row `first` on."""
        return self.placement.split_rows(self.schema.batch(self.leaves, first, size))


class TableRows(NamedTuple):
    """Some rows of a table, or of its gradient. An id past the table's end stands for no row."""

    ids: jax.Array
    values: jax.Array


class Evaluation(NamedTuple):
    """What a loss gave on some rows.

    Attributes:
        value: The mean loss.
        state: The new model state.
        aux: The loss's extra output.
        grad: The gradient of `value`, or `None` if it was not asked for.
        weight: What the caller's `weight` says that the mean counts for, or `None` without one.
        row_grads: In a lazy update, the gradient of each row that was gathered, by its table's
            index among the parameters. An id may be there many times. `grad` lacks those tables.
        written: Likewise, the rows that such an update wrote, with each id once.
    """

    value: jax.Array
    state: PyTree
    aux: PyTree
    grad: PyTree = None
    weight: jax.Array | None = None
    row_grads: dict[int, TableRows] | None = None
    written: dict[int, TableRows] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss:
    """The caller's loss and weight, with the conventions that they follow.

    Attributes:
        layout: Joins the trained parameters to the frozen leaves of `x0`.
        view: Holds those leaves and `args` as the loss is to see them.
    """

    function: Callable[..., PyTree]
    layout: Layout
    view: CallersView
    has_state: bool = False
    has_aux: bool = False
    weight: Callable[[PyTree], jax.Array | float] | None = None

    def value(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array | None
    ) -> Evaluation:
        """The loss on a batch, with no gradient."""
        value, (new_state, aux) = self.evaluate(params, state, batch, key)
        return self.weighed(Evaluation(value, new_state, aux), state, batch)

    def value_and_grad(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array | None
    ) -> Evaluation:
        """The loss on a batch, with its gradient in all of `params`."""
        (value, (new_state, aux)), grad = self.differentiate(params, state, batch, key)
        return self.weighed(Evaluation(value, new_state, aux, grad), state, batch)

    def differentiate(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array | None
    ) -> tuple[PyTree, PyTree]:
        """What `evaluate` gives, and the gradient. This is where `train` takes its gradient."""
        return jax.value_and_grad(self.evaluate, has_aux=True)(params, state, batch, key)

    def evaluate(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array | None
    ) -> tuple[jax.Array, tuple[PyTree, PyTree]]:
        """The checked `(value, (new_state, aux))` of the loss, whichever of those it returns."""
        out = self.call(self.function, params, state, batch, key)
        new_state = aux = None
        if self.has_state and self.has_aux:
            expected = "(value, (new_state, aux)) when given state and has_aux"
            out, rest = checks.pair("loss", out, expected)
            new_state, aux = checks.pair("loss", rest, expected)
        elif self.has_state:
            out, new_state = checks.pair("loss", out, "(value, new_state) when given state")
        elif self.has_aux:
            out, aux = checks.pair("loss", out, "(value, aux) when has_aux is set")
        _check_new_state(state, new_state)
        for path, leaf in named_leaves(aux, "aux"):
            if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
                raise TypeError(f"loss must return only arrays and numbers, but {path} is {leaf!r}")
        return checks.real_scalar("loss", out), (new_state, aux)

    def call(
        self,
        function: Callable[..., PyTree],
        params: PyTree,
        state: PyTree,
        batch: PyTree,
        key: jax.Array | None,
    ) -> PyTree:
        """Call the training or the validation loss with the arguments that it expects."""

        def call(
            model: PyTree, batch: PyTree, args: PyTree, state: PyTree, key: jax.Array | None
        ) -> PyTree:
            options = {"state": state} if self.has_state else {}
            if key is not None:
                options["key"] = key
            with nnx.unchanged(model):
                return function(model, batch, *args, **options)

        # A frozen table is a JAX array too, so that a batch can index it.
        leaves = [
            jnp.asarray(x) if is_inexact(x) and x.ndim and not trained else x
            for x, trained in zip(self.view.leaves, self.layout.optimised, strict=True)
        ]
        model = dataclasses.replace(self.layout, leaves=tuple(leaves)).merge(params)
        return self.view.call(call, model, batch, state, key)

    def weighed(self, seen: Evaluation, old_state: PyTree, batch: PyTree) -> Evaluation:
        """`seen` with the batch's weight. At weight 0 it adds nothing, even if its mean is 0/0.

        A weight that is negative or not finite makes both itself and the value NaN.
        """
        if self.weight is None:
            return seen
        weight = self.weight_of(batch).astype(at_least_float32(seen.value).dtype)

        def zero_if_empty(x: jax.Array) -> jax.Array:
            return jnp.where(weight == 0, jnp.zeros_like(x), x)

        def aux_entry(x: jax.Array) -> jax.Array:
            return jnp.where((weight == 0) & ~jnp.isfinite(x), 0, x) if is_inexact(x) else x

        def state_entry(new: jax.Array, old: jax.Array) -> jax.Array:
            if not is_inexact(new):
                return new
            return jnp.where((weight == 0) & ~jnp.isfinite(new), old, new)

        return Evaluation(
            value=jnp.where(jnp.isnan(weight), jnp.nan, zero_if_empty(seen.value)),
            state=jax.tree.map(state_entry, seen.state, old_state),
            aux=jax.tree.map(aux_entry, seen.aux),
            grad=jax.tree.map(zero_if_empty, seen.grad),
            weight=weight,
            row_grads=seen.row_grads
            and {i: TableRows(x.ids, zero_if_empty(x.values)) for i, x in seen.row_grads.items()},
        )

    def weight_of(self, batch: PyTree) -> jax.Array:
        """The caller's weight of a batch as a float, or NaN if it is no valid weight."""
        assert self.weight is not None
        given = self.weight(batch)
        if not (isinstance(given, int | float) or (is_array(given) and is_metric(given))):
            got = f"shape {given.shape}" if is_array(given) else type(given).__name__
            raise TypeError(f"weight must return one real number for a whole batch, got {got}")
        weight = jax.lax.stop_gradient(jnp.asarray(given, float))
        return jnp.where((weight >= 0) & (weight < jnp.inf), weight, jnp.nan)


def _check_new_state(state: PyTree, new_state: PyTree) -> None:
    expected: object = jax.tree.structure(state)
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
