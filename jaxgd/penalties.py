"""Penalties for `minimize`. Each has `value(params)` and `prox(params, step)`.

`where=` picks what is penalised: a tree of booleans that is a prefix of `x0`, boolean arrays for
single entries, or a predicate on leaves such as `lambda x: x.ndim > 1`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgd._core import checks
from jaxgd._core.segments import Segments
from jaxgd._core.spread import map_floating, spread
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import PyTree, is_inexact

__all__ = ["Custom", "ElasticNet", "GroupL1", "custom", "elastic_net", "group_l1", "l1", "l2"]

GroupWeights: TypeAlias = ArrayLike | Sequence[float]  # a number, or one for each group
_NO_GROUP = np.iinfo(np.int64).min  # the label of a leaf that `groups` leaves out


def l1(weight: PyTree, *, where: PyTree = True) -> "ElasticNet":
    """The lasso, `weight * sum(abs(x))`. It gives exact zeros.

    Args:
        weight: A number, or a tree like `x0` of weights for single leaves or entries.
        where: What to penalise; everything by default.
    """
    return ElasticNet(_checked("the weight of l1", weight), None, where)


def l2(weight: PyTree, *, where: PyTree = True) -> "ElasticNet":
    """The ridge, `weight / 2 * sum(x**2)`. It is smooth, so it goes with any rule.

    Args:
        weight: A number, or a tree like `x0` of weights for single leaves or entries.
        where: What to penalise; everything by default.
    """
    return ElasticNet(None, _checked("the weight of l2", weight), where)


def elastic_net(l1: PyTree, l2: PyTree, *, where: PyTree = True) -> "ElasticNet":
    """`l1 * sum(abs(x)) + l2 / 2 * sum(x**2)`.

    Args:
        l1: The lasso's weight: a number, or a tree like `x0`.
        l2: The ridge's weight, likewise.
        where: What to penalise; everything by default.
    """
    return ElasticNet(_checked("l1", l1), _checked("l2", l2), where)


def group_l1(weight: GroupWeights, groups: PyTree, *, where: PyTree = True) -> "GroupL1":
    """The group lasso: `weight` times the sum of the groups' Euclidean norms.

    Args:
        weight: A number, or one for each group in the order of their labels.
        groups: An integer label for each entry, as a tree like `x0`. Labels broadcast, so a column
            of them groups a matrix by rows. Entries of different leaves may share a label.
        where: What to penalise; everything by default.
    """
    return GroupL1(_checked("the weight of group_l1", weight), groups, where)


def custom(
    value: Callable[[PyTree], ArrayLike], prox: Callable[[PyTree, jax.Array], PyTree]
) -> "Custom":
    """A penalty or a constraint of your own.

    Args:
        value: `value(params)`, a scalar. For a constraint, return 0.0.
        prox: `prox(params, step)`, the `z` that minimises `step * value(z) + |z - params|^2 / 2`.
            For a constraint, this is the projection, and the objective may be evaluated a little
            outside the set. One `step` serves all parameters, so give them similar units.
    """
    checks.function("value", value)
    checks.function("prox", prox)
    return Custom(value, prox)


@dataclasses.dataclass(frozen=True, eq=False)
class Custom:
    """What `custom` returns."""

    value: Callable[[PyTree], ArrayLike]
    prox: Callable[[PyTree, jax.Array], PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class ElasticNet:
    """What `l1`, `l2` and `elastic_net` return. A term that is absent has the weight `None`."""

    l1: PyTree
    l2: PyTree
    where: PyTree

    def value(self, params: PyTree) -> jax.Array:
        """The penalty at `params`."""
        terms = zip(_floating(params), *self._weights(params), strict=True)
        return jnp.asarray(sum(jnp.sum(a * abs(x) + b / 2 * _square(x)) for x, a, b in terms))

    def prox(self, params: PyTree, step: PyTree) -> PyTree:
        """Shrink `params` towards zero, by soft thresholding.

        `step` is a number, or a tree like `params` with one for each entry.
        """

        def shrink(x: jax.Array, l1: jax.Array, l2: jax.Array, length: jax.Array) -> jax.Array:
            kept = (abs(x) > length * l1) | (l1 == 0)
            shrunk = (x - length * l1 * jnp.sign(x)) / (1 + length * l2)
            return jnp.where(kept, shrunk, 0).astype(x.dtype)

        return map_floating(shrink, params, *self._weights(params), spread("step", step, params))

    def even_out(self, steps: PyTree) -> PyTree:
        """The longest steps, within `steps`, for which `prox` is right."""
        return steps

    def _weights(self, params: PyTree) -> list[list[jax.Array]]:
        """The l1 and the l2 weights of each floating leaf, with 0 where nothing is penalised."""
        shares = _floating(params), _mask(self.where, params)
        return [
            [
                jnp.where(chosen, _as_input(weight, jnp.finfo(x.dtype).dtype), 0)
                for x, chosen, weight in zip(*shares, spread(name, w, params, 0.0), strict=True)
            ]
            for name, w in (("the l1 weight", self.l1), ("the l2 weight", self.l2))
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class GroupL1:
    """What `group_l1` returns."""

    weight: GroupWeights
    groups: PyTree
    where: PyTree

    def value(self, params: PyTree) -> jax.Array:
        """The penalty at `params`."""
        norms, weights = self._norms_and_weights(params, *self._segments(params))
        return jnp.sum(weights * norms)

    def prox(self, params: PyTree, step: PyTree) -> PyTree:
        """Shrink each group's norm by `step` times its weight, down to zero.

        `step` is a number, or a tree like `params` that is constant within each group.
        """
        segments, chosen = self._segments(params)
        norms, weights = map(segments.expand, self._norms_and_weights(params, segments, chosen))

        def shrink(
            x: jax.Array, norm: jax.Array, weight: jax.Array, length: jax.Array
        ) -> jax.Array:
            cut = length * weight
            factor = jnp.where(norm > cut, 1 - cut / jnp.where(norm > 0, norm, 1), cut == 0)
            return jnp.where(factor > 0, factor * x, 0).astype(x.dtype)

        shares = _as_leaves(norms, params), _as_leaves(jnp.where(chosen, weights, 0), params)
        return map_floating(shrink, params, *shares, spread("step", step, params))

    def even_out(self, steps: PyTree) -> PyTree:
        """The longest steps, within `steps`, for which `prox` is right."""
        (segments, chosen), given = self._segments(steps), _joined(_floating(steps))
        shortest = segments.reduce(jnp.min, jnp.where(chosen, given, np.inf), np.inf)
        even = _as_leaves(jnp.where(chosen, segments.expand(shortest), given), steps)
        return map_floating(lambda t, new: new.astype(t.dtype), steps, even)

    def _norms_and_weights(
        self, params: PyTree, segments: Segments, chosen: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Each group's norm and weight."""
        squares = _joined([_square(x) for x in _floating(params)])
        sums = segments.reduce(jnp.sum, jnp.where(chosen, squares, 0), 0)
        norms = jnp.where(sums > 0, jnp.sqrt(jnp.where(sums > 0, sums, 1)), 0)
        weight, count = _as_input(self.weight, norms.dtype), len(norms) - 1
        if weight.shape not in ((), (count,)):
            raise ValueError(
                f"the weight of group_l1 must be a number or one for each of the {count} groups, "
                f"got shape {weight.shape}"
            )
        return norms, jnp.pad(jnp.broadcast_to(weight, count), (0, 1))

    def _segments(self, params: PyTree) -> tuple[Segments, jax.Array]:
        """The groups, with a last one for unused labels; and which entries are penalised."""
        labels = spread("groups", self.groups, params, fill=_NO_GROUP)
        if any(is_tracer(x) for x in labels):
            raise TypeError("groups must be plain integers, but they are being traced by JAX")
        if any(x.dtype.kind not in "iu" for x in labels):
            raise TypeError(
                f"groups must hold an integer label for each entry, got {self.groups!r}"
            )
        masks = _mask(self.where, params)
        masks = [m & (x != _NO_GROUP) for m, x in zip(masks, labels, strict=True)]
        used = [
            x if is_tracer(mask) else np.broadcast_to(x, mask.shape)[np.asarray(mask)]
            for x, mask in zip(labels, masks, strict=True)
        ]
        names = np.unique(np.concatenate([np.ravel(x) for x in used]))
        shapes = [x.shape for x in _floating(params)]
        entries = np.concatenate(list(map(np.broadcast_to, labels, shapes)), axis=None)
        members = np.where(np.isin(entries, names), np.searchsorted(names, entries), len(names))
        chosen = _joined(list(map(jnp.broadcast_to, masks, shapes)))
        return Segments(members, len(names) + 1), chosen


def _floating(params: PyTree) -> list[jax.Array]:
    leaves = [x for x in jax.tree.leaves(params) if is_inexact(x)]
    if not leaves:
        raise TypeError(f"params must hold floating arrays, got {params!r}")
    return leaves


def _as_input(weight: GroupWeights, dtype: DTypeLike) -> jax.Array:
    """`weight` as an input of the program, so that a new weight needs no new program.

    JAX compiles a scalar in, but passes an array.
    """
    traced = any(is_tracer(x) for x in jax.tree.leaves(weight))
    return jnp.asarray((jnp if traced else np).asarray(weight)[None], dtype)[0]


def _joined(arrays: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([jnp.ravel(x) for x in arrays])


def _as_leaves(joined: jax.Array, params: PyTree) -> list[jax.Array]:
    """A joined vector, cut into the shapes of the floating leaves."""
    leaves = _floating(params)
    parts = jnp.split(joined, np.cumsum([x.size for x in leaves])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, leaves, strict=True)]


def _square(x: jax.Array) -> jax.Array:
    return jnp.real(x * jnp.conj(x))


def _mask(where: PyTree, params: PyTree) -> list[jax.Array | np.ndarray]:
    """For each floating leaf, which of its entries are penalised."""
    masks = spread("where", True if where is None else where, params, fill=False)
    if any(x.dtype != bool for x in masks):
        raise TypeError(f"where must hold booleans or predicates on leaves, got {where!r}")
    return masks


def _checked(name: str, weight: PyTree) -> PyTree:
    """`weight`, unless it has a number that is negative or not finite."""
    if weight is None:
        raise TypeError(f"{name} must be a number or a tree of numbers, got None")
    for leaf in jax.tree.leaves(weight):
        if is_tracer(leaf) or callable(leaf):
            continue
        array = np.asarray(leaf)
        if array.dtype.kind in "OUSMmc":
            raise TypeError(f"{name} must be a number or a tree of numbers, got {leaf!r}")
        if not np.all(np.isfinite(array) & (array >= 0)):
            raise ValueError(f"{name} must be finite and not negative, got {leaf!r}")
    return weight
