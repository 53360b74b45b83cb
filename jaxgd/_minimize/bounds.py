"""Check a caller's bounds, and give each leaf of the params its own."""

import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgd._core.spread import spread
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import Array, PyTree, is_array, named_leaves


def spread_bounds(bounds: Sequence[PyTree] | None, params: PyTree) -> tuple[PyTree, PyTree] | None:
    """The lower and the upper bounds, each as a tree like `params`; `None` if there are none."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2 or _is_list_of_pairs(bounds):
        raise TypeError(
            "bounds must be a tuple (lower, upper), each side a scalar, None or a tree like x0; "
            f"got {bounds!r}. For SciPy's list of pairs, pass tuple(np.array(pairs).T)."
        )
    if sum(x.size for x in jax.tree.leaves(params)) == 2:
        _refuse_two_readings(bounds)
    # An array is the one spelling that cannot be a pair, so it serves for separate scalars too.
    if isinstance(params, tuple | list):
        bounds = [_as_list(side, params) for side in bounds]
    if bounds[0] is None and bounds[1] is None:
        return None
    lower = spread("bounds[0]", bounds[0], params, fill=-np.inf)
    upper = spread("bounds[1]", bounds[1], params, fill=np.inf)
    lows, highs = [], []
    for (path, x), low, high in zip(named_leaves(params, "x0"), lower, upper, strict=True):
        if jnp.iscomplexobj(x):
            raise TypeError(f"bounds need real parameters, but {path} is {x.dtype}")
        if isinstance(low, np.ndarray) and isinstance(high, np.ndarray):
            check_order(f"bounds leave no room for {path}", *np.broadcast_arrays(low, high))
        lows.append(in_dtype(low, x.dtype))
        highs.append(in_dtype(high, x.dtype))
    structure = jax.tree.structure(params)
    return jax.tree.unflatten(structure, lows), jax.tree.unflatten(structure, highs)


def _is_list_of_pairs(bounds: Sequence[PyTree]) -> bool:
    return isinstance(bounds, list) and any(isinstance(side, tuple | list) for side in bounds)


def _as_list(side: PyTree, params: Sequence[PyTree]) -> PyTree:
    """An array with one bound for each of several separate scalars, as a list."""
    scalars = all(is_array(x) and x.ndim == 0 for x in params)
    return list(side) if scalars and is_array(side) and side.shape == (len(params),) else side


def _refuse_two_readings(bounds: Sequence[PyTree]) -> None:
    """Raise if bounds on two parameters could as well be SciPy's (low, high) for each."""
    if not all(isinstance(side, tuple | list) and len(side) == 2 for side in bounds):
        return
    if not all(isinstance(x, numbers.Real | None) for side in bounds for x in side):
        return
    ours, scipys = _filled(*bounds), _filled(*zip(*bounds, strict=True))

    def count_fixed(lower: np.ndarray, upper: np.ndarray) -> float:
        return np.sum(lower == upper) if np.all(lower <= upper) else np.inf

    # The reading that fixes fewer parameters is the likelier one.
    could_be_scipys = count_fixed(*scipys) < np.inf and count_fixed(*scipys) <= count_fixed(*ours)
    if could_be_scipys and np.any(ours != scipys):
        as_pairs, as_sides = (
            f"bounds=(np.array({low}), np.array({high}))".replace("inf", "np.inf")
            for low, high in (scipys.tolist(), ours.tolist())
        )
        raise ValueError(
            f"bounds={bounds!r} can be read in two ways. If it is SciPy's (low, high) for each "
            f"parameter, write {as_pairs}. If it is (all lows, all highs), write {as_sides}."
        )


def _filled(lower: Sequence[float | None], upper: Sequence[float | None]) -> np.ndarray:
    """Both sides as the rows of an array, with infinity for `None`."""
    sides = (lower, -np.inf), (upper, np.inf)
    return np.array([[fill if x is None else x for x in side] for side, fill in sides], float)


def check_order(headline: str, lower: np.ndarray, upper: np.ndarray) -> None:
    """Raise, with `headline`, unless some finite number lies between each pair of limits."""
    if (bad := ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))).any():
        raise ValueError(
            f"{headline}: expected lower <= upper, "
            f"got lower {lower[bad].flat[0]} and upper {upper[bad].flat[0]}"
        )


def in_dtype(bound: Array, dtype: DTypeLike) -> jax.Array:
    """A bound in the params' dtype. One beyond the dtype's range is no bound."""
    if is_tracer(bound):
        return jnp.asarray(bound, dtype)
    with np.errstate(over="ignore"):
        return jax.device_put(bound.astype(dtype))
