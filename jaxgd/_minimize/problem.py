"""Check a caller's objective, bounds and penalty, and trace them into a `CompositeProblem`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import penalties
from jaxgd._core import checks
from jaxgd._core.layout import Layout
from jaxgd._core.trees import PyTree
from jaxgd._jax.staging import Staged, stage
from jaxgd._minimize.base import CompositeProblem, StagedPenalty
from jaxgd._minimize.bounds import spread_bounds
from jaxgd._minimize.forward_mode import by_forward_mode, refuses_reverse_mode


def stage_problem(
    fun: Callable[[PyTree], Any],
    layout: Layout,
    params: PyTree,
    *,
    has_aux: bool,
    bounds: Any,
    penalty: Any,
    derivatives: int,
) -> CompositeProblem:
    """A smooth penalty becomes part of the objective, so that every method can take it."""
    penalty = _as_penalty(penalty)
    ridge = penalty if isinstance(penalty, penalties.ElasticNet) and penalty.l1 is None else None

    def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
        out = fun(layout.merge(params))
        value, aux = checks.pair("fun", out, "(value, aux)") if has_aux else (out, None)
        value = checks.real_scalar("fun", value)
        return value if ridge is None else value + ridge.value(params).astype(value.dtype), aux

    bounds = spread_bounds(bounds, params)
    if bounds is not None and not isinstance(penalty, penalties.ElasticNet | None):
        raise ValueError(
            "bounds go only with l1, l2 and elastic_net: clipping the result of any other prox "
            "gives a wrong point. Write one prox for both, with jaxgd.penalties.custom."
        )
    staged = None if penalty is None or ridge else _stage_penalty(penalty, layout, params)
    return CompositeProblem(stage_differentiable(objective, params, derivatives), bounds, staged)


def stage_differentiable(fun: Callable[[PyTree], Any], params: PyTree, derivatives: int) -> Staged:
    """`fun(params)` gives an array and `aux`. Reverse mode can always pass the result."""
    staged = stage(fun, params, derivatives=derivatives)
    if not refuses_reverse_mode(staged, params):
        return staged
    return stage(functools.partial(by_forward_mode, staged), params, derivatives=derivatives)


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
        return StagedPenalty(
            stage(penalty.value, params),
            stage(penalty.prox, params, steps),
            stage(penalty.even_out, steps),
            is_elementwise=isinstance(penalty, penalties.ElasticNet),
        )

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
    prox = stage(own_prox, params, step, derivatives=1)
    return StagedPenalty(stage(value, params), prox, None, is_elementwise=False)
