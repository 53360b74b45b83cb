"""Which leaves of `x0` are optimised, in what precision, and how they go back."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxgd._core import nnx, precision
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import Array, PyTree, is_array, is_inexact, strongly_typed, to_numpy


@dataclasses.dataclass(frozen=True)
class Layout:
    """`x0`, split into the leaves to optimise and the rest.

    "Params" inside jaxgd means `x0` with `None` in place of each leaf that passes through. That
    is Equinox's convention, so optax masks and label trees line up with it.

    Attributes:
        treedef: The structure of `x0`, in which a list of Python numbers is one leaf.
        leaves: All of its leaves, with Python numbers as arrays.
        optimised: For each leaf, whether it is among the params.
        float64: Whether the call needs 64-bit types.
        returns_numpy: Whether the result's arrays are NumPy's.
    """

    treedef: PyTreeDef
    leaves: tuple[Any, ...]
    optimised: tuple[bool, ...]
    float64: bool
    returns_numpy: bool

    def start(self) -> PyTree:
        """Return the params at the start, as JAX arrays. Call it inside the precision scope."""
        return self.treedef.unflatten(
            _on_device(x) if chosen else None
            for x, chosen in zip(self.leaves, self.optimised, strict=True)
        )

    def merge(self, params: PyTree) -> PyTree:
        """Put `params` back among the other leaves, as the caller's function expects them."""
        new = iter(jax.tree.leaves(params))
        return self.treedef.unflatten(
            next(new) if chosen else x
            for x, chosen in zip(self.leaves, self.optimised, strict=True)
        )

    def split(self, tree: PyTree) -> PyTree:
        """Take the params out of a tree like `x0`: the inverse of `merge`."""
        pairs = zip(jax.tree.leaves(tree), self.optimised, strict=True)
        return self.treedef.unflatten(x if chosen else None for x, chosen in pairs)

    def export(self, tree: PyTree) -> PyTree:
        """Convert a tree's arrays to the kind that `x0` was made of."""
        return to_numpy(tree) if self.returns_numpy else tree


def layout_of(x0: PyTree, trainable: PyTree = None) -> Layout:
    """Read `x0`. `trainable` is a predicate on leaves, or a tree of booleans that prefixes `x0`."""
    traced = precision.under_transformation()
    leaves, treedef = jax.tree.flatten(_mark_numbers(x0))
    arrays = [x for x in leaves if is_inexact(x)]
    # Integers pass through, unless there is nothing else to optimise.
    if not arrays and not any(isinstance(x, _Numbers) and x.inexact for x in leaves):
        leaves = [_as_float(x) for x in leaves]
        arrays = [x for x in leaves if is_inexact(x)]
    leaves = [x.to_array(_real_dtype(arrays)) if isinstance(x, _Numbers) else x for x in leaves]

    allowed = _allowed(trainable, treedef, leaves)
    optimised = tuple(is_inexact(x) and ok for x, ok in zip(leaves, allowed, strict=True))
    optimised = nnx.trained_leaves(jax.tree.unflatten(treedef, leaves), x0, optimised)
    if not any(x.size for x, chosen in zip(leaves, optimised, strict=True) if chosen):
        culprit = "x0" if all(allowed) else "x0, filtered by trainable,"
        raise ValueError(f"{culprit} holds no numbers to optimise; got {type(x0).__name__}")

    wide = [x for x in leaves if is_inexact(x) and precision.is_wide(x.dtype)]
    from_jax = any(isinstance(x, jax.Array) for x in arrays)
    wide_numpy = any(not isinstance(x, jax.Array) for x in wide)
    return Layout(
        treedef,
        tuple(leaves),
        optimised,
        float64=bool(wide) and not traced,
        returns_numpy=not traced and (not from_jax or (wide_numpy and not precision.x64_enabled())),
    )


def takes_key(x0: PyTree) -> bool:
    """Whether `x0` makes a start. A model can be called too, but it holds its weights."""
    holds_weights = any(map(is_inexact, jax.tree.leaves(x0)))
    return callable(x0) and (isinstance(x0, jax.tree_util.Partial) or not holds_weights)


@dataclasses.dataclass
class _Numbers:
    """A Python number, or a flat list of them, that waits for its dtype."""

    value: complex | list[complex]

    @property
    def inexact(self) -> bool:
        return np.asarray(self.value).dtype.kind in "fc"

    def to_array(self, real: np.dtype) -> np.ndarray:
        is_complex = np.iscomplexobj(self.value)
        return np.asarray(self.value, np.result_type(real, np.complex64) if is_complex else real)


def _is_number(x: object) -> bool:
    return isinstance(x, int | float | complex) and not isinstance(x, bool)


def _mark_numbers(tree: PyTree) -> PyTree:
    """Make one leaf of each Python number and of each list of them, except inside a module."""
    if _is_number(tree) and not is_array(tree):
        return _Numbers(tree)
    if isinstance(tree, list) and tree:
        if all(map(_is_number, tree)):
            return _Numbers(tree)
        # jit and grad turn the numbers of a list into weakly typed scalars.
        if all(_is_number(x) or _is_traced_number(x) for x in tree):
            return jnp.array(tree)
    if isinstance(tree, dict | list | tuple):
        return jax.tree.map(_mark_numbers, tree, is_leaf=lambda x: x is not tree)
    return tree


def _is_traced_number(x: object) -> bool:
    return is_tracer(x) and jax.typeof(x).shape == () and jax.typeof(x).weak_type


def _as_float(x: object) -> object:
    return x.astype(float) if is_array(x) and jnp.issubdtype(x.dtype, jnp.integer) else x


def _real_dtype(arrays: list[Array]) -> np.dtype:
    """The widest real dtype of these arrays, or float64 if there are none."""
    dtypes = [jnp.finfo(x.dtype).dtype for x in arrays]
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float64))


def _on_device(x: Array) -> jax.Array:
    return strongly_typed(precision.to_device("x0", x))


def _allowed(trainable: PyTree, treedef: PyTreeDef, leaves: list[object]) -> list[bool]:
    """For each leaf of `x0`, whether `trainable` lets it be optimised."""
    if trainable is None:
        return [True] * len(leaves)

    def decide(choice: object, subtree: PyTree) -> list[bool]:
        if not (callable(choice) or isinstance(choice, bool | np.bool_)):
            raise TypeError(f"trainable must hold booleans or predicates, got {choice!r}")
        return [bool(choice(x) if callable(choice) else choice) for x in jax.tree.leaves(subtree)]

    prefix: Any
    choices, prefix = jax.tree.flatten(trainable)
    try:
        subtrees = prefix.flatten_up_to(treedef.unflatten(leaves))
    except ValueError as error:
        raise ValueError(f"trainable must have the structure of x0: {error}") from None
    return [ok for pair in zip(choices, subtrees, strict=True) for ok in decide(*pair)]
