"""The points from which `multistart` starts."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxgd._core import checks
from jaxgd._core.entries import entries_of, entry_names, in_float64, with_entries
from jaxgd._core.layout import Layout, layout_of
from jaxgd._core.trees import PyTree, is_array, shapes_of
from jaxgd._minimize.bounds import spread_bounds

_REMEDY = "Give finite bounds=(lower, upper), or make x0 a function that draws a start from a key."


def params_of(layout: Layout) -> PyTree:
    """The params of a layout, on the host."""
    pairs = zip(layout.leaves, layout.optimised, strict=True)
    return layout.treedef.unflatten(np.asarray(x) if chosen else None for x, chosen in pairs)


def within_bounds(
    layout: Layout, bounds: Sequence[PyTree] | None, count: int, seed: int
) -> list[PyTree]:
    """`x0`, and then scrambled Sobol points within the bounds."""
    from scipy.stats import qmc  # here, since it takes longer to import than jaxgd

    first = params_of(layout)
    checks.finite("x0", first)
    with jax.enable_x64(True):
        sides = spread_bounds(bounds, in_float64(first))
        if sides is None:
            raise ValueError(
                f"multistart needs to know where to start, but has no bounds. {_REMEDY}"
            )
        lower, upper = (
            entries_of(jax.tree.map(lambda b, x: np.broadcast_to(b, x.shape), side, first))
            for side in sides
        )
    if (is_open := ~(np.isfinite(lower) & np.isfinite(upper))).any():
        index = int(np.argmax(is_open))
        raise ValueError(
            f"multistart draws its starts within finite bounds, but {entry_names(first)[index]} "
            f"has {lower[index]:g} and {upper[index]:g}. {_REMEDY}"
        )
    if len(lower) > qmc.Sobol.MAXDIM:
        shares = np.random.default_rng(seed).random((count - 1, len(lower)))
    else:
        shares = qmc.Sobol(len(lower), seed=seed).random_base2(math.ceil(math.log2(count)))
    points = (1 - shares[: count - 1]) * lower + shares[: count - 1] * upper
    return [first, *(with_entries(first, point) for point in points)]


def drawn(x0: PyTree, count: int, seed: int) -> tuple[Layout, list[PyTree]]:
    """The starts that `x0` makes from keys, and the layout that they share."""
    key = jax.random.key(seed)
    layouts = [layout_of(x0(jax.random.fold_in(key, index))) for index in range(count)]
    for index, layout in enumerate(layouts):
        if not _differ_only_in_params(layout, layouts[0]):
            raise ValueError(
                "x0 must give the same structure, shapes and dtypes for each key, and vary only "
                f"its floating numbers. Start {index} is {shapes_of(params_of(layout))}, and the "
                f"first is {shapes_of(params_of(layouts[0]))}."
            )
    return layouts[0], list(map(params_of, layouts))


def _differ_only_in_params(one: Layout, other: Layout) -> bool:
    def match(a: PyTree, b: PyTree, is_optimised: bool) -> bool:
        if is_optimised:
            return (a.shape, a.dtype) == (b.shape, b.dtype)
        is_plain = isinstance(a, int | str) or (is_array(a) and isinstance(a.dtype, np.dtype))
        return not is_plain or np.array_equal(a, b)

    same_tree = (one.treedef, one.optimised) == (other.treedef, other.optimised)
    return same_tree and all(map(match, one.leaves, other.leaves, one.optimised))
