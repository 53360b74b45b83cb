"""Derivatives of a minimum with respect to what its problem captured, without the steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree, shapes_of
from jaxgd._core.widening import in_float64
from jaxgd._methods.base import Problem
from jaxgd._methods.flat import Flat, Vector
from jaxgd._methods.newton import model_at


def with_implicit_derivatives(result: Result, problem: Problem) -> Result:
    """Make `params`, `value` and `aux` of a run on constants differentiable in `problem`.

    A run that did not converge is at no minimum, so its derivatives are NaN.
    """
    inputs, structure = jax.tree.flatten(problem)

    def flat_of(inputs: list[Any]) -> Flat:
        return Flat(jax.tree.unflatten(structure, inputs), shapes)

    @jax.custom_jvp
    def minimum(inputs: list[Any], x: Vector, extent: Vector, converged: jax.Array) -> Vector:
        return x

    @minimum.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Vector, Vector]:
        inputs, _, extent, converged = primals
        x = minimum(*primals)

        def solve() -> Vector:
            return _shift_of_minimum(flat_of, inputs, tangents[0], x, extent)

        # The solve loses as many digits as the Hessian's condition number has.
        change = in_float64(solve) if flat.is_narrow else solve()
        return x, change * jnp.where(converged, 1, jnp.nan).astype(x.dtype)

    shapes = shapes_of(result.params)
    flat = flat_of(inputs)
    x = flat.ravel(result.params)
    params = flat.unravel(minimum(inputs, x, abs(x), jnp.asarray(result.converged)))
    value, aux = problem.objective(params)
    value = problem.with_penalty(value, params)
    return dataclasses.replace(result, params=params, value=value, aux=aux)


def _shift_of_minimum(
    flat_of: Callable[[list[Any]], Flat],
    inputs: list[Any],
    tangents: Any,
    x: Vector,
    extent: Vector,
) -> Vector:
    flat = flat_of(inputs)
    here = flat.sample(x)
    model = model_at(flat, x, here.value, here.grad, extent, closely=True)

    def fixed_point_map(inputs: list[Any]) -> Vector:
        flat = flat_of(inputs)
        return flat.prox(x - model.steps * flat.sample(x).grad, model.steps)

    push = jax.jvp(fixed_point_map, (inputs,), (tangents,))[1]
    if flat.constrained:
        rhs = model.free(push / model.steps - model.hessian(push)) / model.scale
    else:
        rhs, push = push / model.steps / model.scale, jnp.zeros_like(x)
    solution = lax.custom_linear_solve(
        model.operator, rhs, lambda _, rhs: model.solve_closely(rhs), symmetric=True
    )
    change = push + model.free(solution / model.scale)
    return change * jnp.where(model.finite, 1, jnp.nan).astype(x.dtype)


def without_derivatives(tree: PyTree, reason: str) -> PyTree:
    """`tree`, with `reason` raised if JAX tries to differentiate with respect to it."""

    @jax.custom_jvp
    def guard(leaves: list[Any]) -> list[Any]:
        return leaves

    @guard.defjvp
    def _(*_: Any) -> Any:
        raise ValueError(reason)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, guard(leaves))
