"""Lay a tree of parameters end to end, as one real vector."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgd._core.trees import PyTree, conjugate

Vector = jax.Array


class Raveling:
    """Converts between trees like `params` and vectors of `dtype`.

    A complex leaf gives its real, then its imaginary parts.
    """

    def __init__(self, params: PyTree, dtype: DTypeLike) -> None:
        leaves, self._structure = jax.tree.flatten(params)
        self._leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        self._sizes = [2 * x.size if jnp.iscomplexobj(x) else x.size for x in leaves]
        self.size, self.dtype = sum(self._sizes), jnp.dtype(dtype)

    def ravel(self, tree: PyTree) -> Vector:
        """A tree as a vector. Its leaves need only broadcast to those of the params."""
        parts = []
        for x, leaf in zip(jax.tree.leaves(tree), self._leaves, strict=True):
            x = jnp.broadcast_to(x, leaf.shape).ravel()
            if jnp.iscomplexobj(leaf):
                # A real number, such as a step length, serves for both parts.
                parts += [x.real, x.imag if jnp.iscomplexobj(x) else x]
            else:
                parts.append(x)
        return jnp.concatenate([x.astype(self.dtype) for x in parts])

    def ravel_grad(self, grad: PyTree) -> Vector:
        """JAX's gradient in the params, as the gradient in the vector."""
        return self.ravel(conjugate(grad))

    def unravel(self, x: Vector) -> PyTree:
        """A vector as a tree with the params' shapes and dtypes."""
        leaves = []
        for part, leaf in zip(self._split(x), self._leaves, strict=True):
            if jnp.iscomplexobj(leaf):
                part = jax.lax.complex(*jnp.split(part, 2))
            leaves.append(part.reshape(leaf.shape).astype(leaf.dtype))
        return jax.tree.unflatten(self._structure, leaves)

    def unravel_steps(self, steps: Vector) -> PyTree:
        """Step lengths as a real tree. A complex entry gets the shorter of its two."""
        leaves = []
        for part, leaf in zip(self._split(steps), self._leaves, strict=True):
            if jnp.iscomplexobj(leaf):
                part = jnp.min(part.reshape(2, -1), axis=0)
            leaves.append(part.reshape(leaf.shape).astype(jnp.finfo(leaf.dtype).dtype))
        return jax.tree.unflatten(self._structure, leaves)

    def leafwise(self, summary: Callable[[Vector], jax.Array], x: Vector) -> Vector:
        """`x`, with each entry replaced by the summary of its leaf."""
        return jnp.concatenate([jnp.full_like(p, summary(p)) for p in self._split(x) if p.size])

    def rounded(self, x: Vector) -> Vector:
        """The nearest vector that the params' dtypes can hold.

        Unlike a cast, this still rounds when the arithmetic is widened.
        """
        formats = [jnp.finfo(leaf.dtype) for leaf in self._leaves]
        parts = zip(self._split(x), formats, strict=True)
        return jnp.concatenate([jax.lax.reduce_precision(p, f.nexp, f.nmant) for p, f in parts])

    def _split(self, x: Vector) -> list[Vector]:
        return jnp.split(x, list(itertools.accumulate(self._sizes))[:-1])
