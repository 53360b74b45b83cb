"""Apply an unchanged optax rule to some rows of each table, and to all of the other leaves."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._core import optax_rule
from jaxgd._core.trees import PyTree, Shaped, named_leaves, shapes_of
from jaxgd._jax.prefetch import after_prefetch
from jaxgd._jax.row_gathers import where_row
from jaxgd._jax.row_mixing import DEPENDS_ON_LENGTH, MixesRowsError, check_by_rows
from jaxgd._train.loss import TableRows

_SORTED = {"indices_are_sorted": True, "unique_indices": True, "wrap_negative_indices": False}
_ACCUMULATES = "adds up the gradients of several steps, which read other rows (microbatch= can)"
# No trace of one update shows that these mix steps, so they are known by their states' names.
_MIXING_STEPS = {
    "MultiStepsState": _ACCUMULATES,
    "ApplyEvery": _ACCUMULATES,
    "ScheduleFreeState": "averages every row over all steps, as schedule-free rules do",
    "DetourState": "takes gradients at points of its own, as lookahead and sam do",
}


class RowStep(NamedTuple):
    """The new parameters and state, and the rows of each table that differ from the old."""

    params: PyTree
    rule_state: PyTree
    written: dict[int, TableRows]


class RowRule:
    """A rule for so many rows of each table. Making it refuses a rule that needs all rows.

    `counts` has those numbers, by each table's index among the parameters. They must differ from
    each other and from their tables' lengths: the state that the rule makes for so many rows then
    shows to which table each of its leaves belongs.
    """

    def __init__(
        self,
        rule: optax.GradientTransformation,
        params: PyTree,
        rule_state: PyTree,
        counts: Mapping[int, int],
    ) -> None:
        self._rule, self._params, self._state = rule, params, rule_state
        self._names = ", ".join(named_leaves(params, "x0")[i][0] for i in counts)
        whole = shapes_of(params), shapes_of(rule_state)
        few_params = _shortened(params, counts)
        try:
            self._owners = self._owners_of_state(few_params, counts)
            few = (
                few_params,
                _shortened(rule_state, {i: counts[x] for i, x in self._owners.items()}),
            )
            check_by_rows(self._traced_update, (whole[0], whole), (few_params, few))
        except MixesRowsError as error:
            raise self._refusal(str(error)) from error.__cause__

    def apply(self, value: jax.Array, grad: PyTree, ids: Mapping[int, jax.Array]) -> RowStep:
        """One update. For a table, `grad` has the rows `ids`, which are sorted and distinct."""
        state_ids = {leaf: ids[table] for leaf, table in self._owners.items()}
        held = _gathered(self._params, ids), _gathered(self._state, state_ids)
        params, state = self._update(value, grad, held)
        optax_rule.check_same_structure(self._state, state)
        tables, rows = jax.tree.leaves(self._params), jax.tree.leaves(params)
        return RowStep(
            _scattered(self._params, ids, params),
            _scattered(self._state, state_ids, state),
            {i: TableRows(x, where_row(x < len(tables[i]), rows[i], 0)) for i, x in ids.items()},
        )

    def _update(self, value: jax.Array, grad: PyTree, held: tuple[PyTree, PyTree]) -> PyTree:
        def value_at(params: PyTree) -> jax.Array:
            raise ValueError(
                "lazy cannot take a rule that evaluates the loss itself, as a line search does, "
                f"since the rule sees only some rows of {self._names}. Leave lazy out."
            )

        params, state = held
        return optax_rule.apply_rule(self._rule, state, params, value, grad, value_at)

    def _traced_update(self, grad: PyTree, held: tuple[PyTree, PyTree]) -> PyTree:
        return self._update(
            jnp.zeros((), jnp.finfo(jax.tree.leaves(grad)[0].dtype).dtype), grad, held
        )

    def _owners_of_state(self, few_params: PyTree, counts: Mapping[int, int]) -> dict[int, int]:
        """For each leaf of the state that has a row for each of a table's, that table's index."""
        try:
            few = jax.eval_shape(lambda x: optax_rule.init_rule(self._rule, x), few_params)
        except (TypeError, ValueError) as error:
            raise MixesRowsError(DEPENDS_ON_LENGTH) from error
        if len(jax.tree.leaves(few)) != len(jax.tree.leaves(self._state)):
            raise MixesRowsError(DEPENDS_ON_LENGTH)
        for name, reason in _MIXING_STEPS.items():
            parts = (optax_rule.states_named(x, name) for x in (self._state, few))
            if len({tuple(x.shape for x in jax.tree.leaves(part)) for part in parts}) > 1:
                raise MixesRowsError(reason)
        leaves, owners = jax.tree.leaves(self._params), {}
        by_lengths = {(len(leaves[i]), count): i for i, count in counts.items()}
        pairs = zip(jax.tree.leaves(self._state), jax.tree.leaves(few), strict=True)
        for index, (large, small) in enumerate(pairs):
            if large.shape != small.shape:
                lengths = (*large.shape[:1], *small.shape[:1])
                if lengths not in by_lengths or large.shape[1:] != small.shape[1:]:
                    raise MixesRowsError(
                        f"has a state of shape {large.shape}, which is not one row for each row"
                    )
                owners[index] = by_lengths[lengths]
        return owners

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"lazy cannot apply this rule to {self._names} by rows: the rule {reason}. Give the "
            "tables a rule such as optax.adagrad or optax.adam, with lazy(optax.partition(...)), "
            "or leave lazy out."
        )


def _shortened(tree: PyTree, counts: Mapping[int, int]) -> PyTree:
    """The shapes of a tree, with so many rows in the leaves that have these indices."""

    def shape(index: int, x: Shaped) -> jax.ShapeDtypeStruct:
        lengths = (counts[index], *x.shape[1:]) if index in counts else x.shape
        return jax.ShapeDtypeStruct(lengths, x.dtype)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [shape(*pair) for pair in enumerate(leaves)])


def _gathered(tree: PyTree, ids: Mapping[int, jax.Array]) -> PyTree:
    """A tree with only these rows of some leaves. An id past the end gives zeros."""
    leaves, structure = jax.tree.flatten(tree)
    for index, rows in ids.items():
        rows = after_prefetch(leaves[index], rows)
        leaves[index] = leaves[index].at[rows].get(mode="fill", fill_value=0, **_SORTED)
    return jax.tree.unflatten(structure, leaves)


def _scattered(old: PyTree, ids: Mapping[int, jax.Array], new: PyTree) -> PyTree:
    """The inverse of `_gathered`: `new`, with the other rows of those leaves taken from `old`."""
    (leaves, structure), whole = jax.tree.flatten(new), jax.tree.leaves(old)
    for index, rows in ids.items():
        dtype = jnp.promote_types(whole[index].dtype, leaves[index].dtype)
        at_rows = whole[index].astype(dtype).at[rows]
        leaves[index] = at_rows.set(leaves[index].astype(dtype), mode="drop", **_SORTED)
    return jax.tree.unflatten(structure, leaves)
