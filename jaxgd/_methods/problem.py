"""Check a caller's objective, bounds and penalty, and trace them into a `Problem`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import penalties
from jaxgd._core import checks
from jaxgd._core.layout import Layout
from jaxgd._core.spread import spread
from jaxgd._core.staging import stage
from jaxgd._core.trees import PyTree, named_leaves
from jaxgd._methods.base import Problem, StagedPenalty


def stage_problem(
    fun: Callable[[PyTree], Any],
    layout: Layout,
    params: PyTree,
    *,
    has_aux: bool,
    bounds: Any,
    penalty: Any,
    derivatives: int,
) -> Problem:
    """A smooth penalty becomes part of the objective, so that every method can take it."""
    penalty = _as_penalty(penalty)
    ridge = penalty if isinstance(penalty, penalties.ElasticNet) and penalty.l1 is None else None

    def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
        out = fun(layout.merge(params))
        value, aux = checks.pair("fun", out, "(value, aux)") if has_aux else (out, None)
        value = checks.real_scalar("fun", value)
        return value if ridge is None else value + ridge.value(params).astype(value.dtype), aux

    bounds = _spread_bounds(bounds, params)
    if bounds is not None and not isinstance(penalty, penalties.ElasticNet | None):
        raise ValueError(
            "bounds go only with l1, l2 and elastic_net: clipping the result of any other prox "
            "gives a wrong point. Write one prox for both, with jaxgd.penalties.custom."
        )
    staged = None if penalty is None or ridge else _stage_penalty(penalty, layout, params)
    return Problem(stage(objective, params, derivatives=derivatives), bounds, staged)


def _as_penalty(penalty: Any) -> Any:
    if isinstance(penalty, tuple | list) and len(penalty) == 2 and all(map(callable, penalty)):
        return penalties.custom(*penalty)
    if penalty is None or (hasattr(penalty, "value") and hasattr(penalty, "prox")):
        return penalty
    raise TypeError(
        "penalty must come from jaxgd.penalties, as in penalties.l1(0.1) or "
        f"penalties.custom(value, prox); got {penalty!r}"
    )


def _stage_penalty(penalty: Any, layout: Layout, params: PyTree) -> StagedPenalty:
    steps = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.finfo(x.dtype).dtype), params)
    if isinstance(penalty, penalties.ElasticNet | penalties.GroupL1):
        prox = stage(penalty.prox, params, steps)
        return StagedPenalty(stage(penalty.value, params), prox, stage(penalty.even_out, steps))

    def value(params: PyTree) -> jax.Array:
        return checks.real_scalar("the penalty's value", 1.0 * penalty.value(layout.merge(params)))

    def own_prox(params: PyTree, step: jax.Array) -> PyTree:
        out = penalty.prox(layout.merge(params), step)
        leaves, structure = jax.tree.flatten(out)
        if structure != layout.treedef or any(
            chosen and np.shape(new) != old.shape
            for new, old, chosen in zip(leaves, layout.leaves, layout.optimised, strict=True)
        ):
            raise ValueError(
                f"the penalty's prox must return a tree like x0, {jax.tree.map(np.shape, params)}; "
                f"got {jax.tree.map(np.shape, out)}"
            )
        return [x for x, chosen in zip(leaves, layout.optimised, strict=True) if chosen]

    step = jax.ShapeDtypeStruct((), jnp.result_type(*(x.dtype for x in jax.tree.leaves(steps))))
    return StagedPenalty(stage(value, params), stage(own_prox, params, step, derivatives=1), None)


def _spread_bounds(bounds: Any, params: PyTree) -> tuple[PyTree, PyTree] | None:
    if bounds is None:
        return None
    if not isinstance(bounds, tuple) or len(bounds) != 2:
        # SciPy's list of (low, high) for two parameters must not pass as (lower, upper).
        plain = isinstance(bounds, list) and len(bounds) == 2
        if not plain or any(isinstance(side, tuple | list) for side in bounds):
            raise TypeError(
                "bounds must be a tuple (lower, upper), each side a scalar, None or a tree like "
                f"x0; got {bounds!r}. For SciPy's list of pairs, pass tuple(zip(*pairs))."
            )
    if bounds[0] is None and bounds[1] is None:
        return None
    lower = spread("bounds[0]", bounds[0], params, fill=-np.inf)
    upper = spread("bounds[1]", bounds[1], params, fill=np.inf)
    sides = []
    for (path, x), low, high in zip(named_leaves(params, "x0"), lower, upper, strict=True):
        if jnp.iscomplexobj(x):
            raise TypeError(f"bounds need real parameters, but {path} is {x.dtype}")
        if isinstance(low, np.ndarray) and isinstance(high, np.ndarray):
            _check_order(path, *np.broadcast_arrays(low, high))
        sides.append((_in_dtype(low, x.dtype), _in_dtype(high, x.dtype)))
    structure: Any = jax.tree.structure(params)
    return structure.unflatten(s[0] for s in sides), structure.unflatten(s[1] for s in sides)


def _check_order(path: str, lower: np.ndarray, upper: np.ndarray) -> None:
    if (bad := ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))).any():
        raise ValueError(
            f"bounds leave no room for {path}: expected lower <= upper, "
            f"got lower {lower[bad].flat[0]} and upper {upper[bad].flat[0]}"
        )


def _in_dtype(bound: Any, dtype: Any) -> jax.Array:
    """A bound in the params' dtype. One beyond the dtype's range is no bound."""
    if isinstance(bound, jax.core.Tracer):
        return bound.astype(dtype)
    with np.errstate(over="ignore"):
        return jax.device_put(bound.astype(dtype))
