"""The scalars in an `aux` or in a rule's state, and the names under which `log` gets them."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jaxgd._core.trees import PyTree, Shaped


def is_metric(leaf: Shaped) -> bool:
    """Whether a leaf is a real scalar, and so can be recorded and logged."""
    kinds = jnp.floating, jnp.integer, jnp.bool_
    return leaf.shape == () and any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds)


def hyperparameters(rule_state: PyTree) -> dict[str, int]:
    """The index among the state's leaves of each scalar of `optax.inject_hyperparams`."""
    found = {}
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(rule_state)):
        if path[-2:-1] == (jax.tree_util.GetAttrKey("hyperparams"),) and is_metric(leaf):
            found[tuple(x for x in path if not isinstance(x, jax.tree_util.GetAttrKey))] = index
    names = [path[-1] for path in found]
    # Where two rules have the same one, their labels or their places in a chain tell them apart.
    return {_name(x if names.count(x[-1]) > 1 else x[-1:]): index for x, index in found.items()}


def metric_names(aux: PyTree, taken: Collection[str] = ()) -> list[str]:
    """The name of each scalar of the aux. One that is `taken`, or has none, goes under `aux/`."""
    paths = [path for path, leaf in jax.tree.leaves_with_path(aux) if is_metric(leaf)]

    def is_named(path: jax.tree_util.KeyPath) -> bool:
        has_name = bool(path) and not isinstance(path[0], jax.tree_util.SequenceKey)
        return has_name and _name(path) not in taken

    return [_name(x) if is_named(x) else f"aux/{_name(x)}".rstrip("/") for x in paths]


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
