"""Check a caller's objective, bounds and penalty, and trace them into a `CompositeProblem`."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import penalties
from jaxgd._core import checks, debugging
from jaxgd._core.layout import Layout
from jaxgd._core.tracers import under_transformation
from jaxgd._core.trees import PyTree
from jaxgd._jax.jaxprs import Jaxpr
from jaxgd._jax.staging import Staged, stage
from jaxgd._jax.two_programs import TwoPrograms, as_two_programs, is_costly
from jaxgd._minimize.base import CompositeProblem, StagedPenalty
from jaxgd._minimize.bounds import spread_bounds
from jaxgd._minimize.flat import DENSE_LIMIT
from jaxgd._minimize.forward_mode import by_forward_mode, refuses_reverse_mode

Penalty: TypeAlias = penalties.ElasticNet | penalties.GroupL1 | penalties.Custom


def stage_problem(
    fun: Callable[[PyTree], PyTree],
    layout: Layout,
    params: PyTree,
    *,
    has_aux: bool,
    bounds: Sequence[PyTree] | None,
    penalty: Penalty | None,
    derivatives: int,
) -> CompositeProblem:
    """Trace `fun` and the penalty, for compiled code that takes so many `derivatives`.

    A smooth penalty becomes part of the objective, so that every method can take it.
    """
    penalty = _as_penalty(penalty)
    ridge = penalty if isinstance(penalty, penalties.ElasticNet) and penalty.l1 is None else None

    def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
        out = fun(layout.merge(params))
        value, aux = checks.pair("fun", out, "(value, aux)") if has_aux else (out, None)
        value = checks.real_scalar("fun", value)
        if ridge is not None:
            value += ridge.value(params).astype(value.dtype)
        return value, aux

    sides = spread_bounds(bounds, params)
    if sides is not None and not isinstance(penalty, penalties.ElasticNet | None):
        raise ValueError(
            "bounds go only with l1, l2 and elastic_net: clipping the result of any other prox "
            "gives a wrong point. Write one prox for both, with jaxgd.penalties.custom."
        )
    staged = None if penalty is None or ridge else _stage_penalty(penalty, layout, params)
    return CompositeProblem(stage_objective(objective, params, derivatives), sides, staged)


def stage_differentiable(
    fun: Callable[[PyTree], PyTree], params: PyTree, derivatives: int
) -> Staged:
    """Trace `fun`, which gives an array and `aux`, in a form that reverse mode can pass."""
    return _reversible(stage(fun, params, derivatives=derivatives), params, derivatives)


def stage_objective(
    fun: Callable[[PyTree], PyTree], params: PyTree, derivatives: int
) -> Staged | TwoPrograms:
    """`stage_differentiable`, or two programs if `fun` is costly and the host can run the method.

    The curvature then comes from differences of gradients.
    """
    may_split = (
        sum(x.size for x in jax.tree.leaves(params)) <= DENSE_LIMIT
        and not (under_transformation() or jax.config.jax_disable_jit)
        and not any(debugging.active_checks())
    )

    def splits(jaxpr: Jaxpr) -> bool:
        return may_split and is_costly(jaxpr)

    staged = stage(fun, params, derivatives=lambda jaxpr: 0 if splits(jaxpr) else derivatives)
    if not splits(staged.program.jaxpr):
        return _reversible(staged, params, derivatives)
    return as_two_programs(fun, staged, params, _in_forward_mode)


def _in_forward_mode(fun: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
    return functools.partial(by_forward_mode, jax.tree_util.Partial(fun))


def _reversible(staged: Staged, params: PyTree, derivatives: int) -> Staged:
    if not refuses_reverse_mode(staged, params):
        return staged
    return stage(functools.partial(by_forward_mode, staged), params, derivatives=derivatives)


def _as_penalty(penalty: Penalty | None) -> Penalty | None:
    """Check a penalty. A pair of functions stands for `penalties.custom`."""
    if isinstance(penalty, tuple | list) and len(penalty) == 2 and all(map(callable, penalty)):
        return penalties.custom(*penalty)
    if penalty is None or (hasattr(penalty, "value") and hasattr(penalty, "prox")):
        return penalty
    raise TypeError(
        "penalty must come from jaxgd.penalties, as in penalties.l1(0.1) or "
        f"penalties.custom(value, prox); got {penalty!r}"
    )


def _stage_penalty(penalty: Penalty, layout: Layout, params: PyTree) -> StagedPenalty:
    """Trace a penalty. A caller's own sees the whole of `x0`, and takes one step length."""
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
