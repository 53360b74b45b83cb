"""Derivatives of a minimum with respect to what its problem captured, without the steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.result import Result
from jaxgd._core.trees import max_abs, shapes_of
from jaxgd._jax.widening import in_float64
from jaxgd._minimize.base import Method
from jaxgd._minimize.flat import Flat, Operator, Vector, or_one
from jaxgd._minimize.methods.augmented_lagrangian import AugmentedLagrangian, Terms
from jaxgd._minimize.optimality.iterative_model import conjugate_gradients
from jaxgd._minimize.optimality.newton import model_at

_Pair = tuple[Vector, Any]  # for the params, and for the multipliers if there are any


def with_implicit_derivatives(result: Result, method: Method) -> Result:
    """Make `params`, `value`, `aux` and `multipliers` differentiable in what the problem captured.

    A run that did not converge is at no minimum, so its derivatives are NaN.
    """
    problem, shapes = method.problem, shapes_of(result.params)
    flat, terms = Flat(problem, shapes), None
    constrained = method if isinstance(method, AugmentedLagrangian) else None
    if constrained is not None:
        terms = lax.stop_gradient(constrained).final_terms(result.params, result.rule_state)
    inputs, structure = jax.tree.flatten(constrained or problem)
    is_narrow = flat.is_narrow

    @jax.custom_jvp
    def minimum(inputs: list[Any], x: Vector, terms: Terms | None, converged: jax.Array) -> _Pair:
        return x, terms and terms.multipliers

    @minimum.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[_Pair, _Pair]:
        inputs, _, terms, converged = primals
        x, multipliers = minimum(*primals)

        def flat_of(inputs: list[Any], multipliers: Vector | None) -> Flat:
            given = jax.tree.unflatten(structure, inputs)
            if terms is not None:
                given = given.round_problem(terms._replace(multipliers=multipliers))
            return Flat(given, shapes)

        def solve() -> _Pair:
            return _shifts(flat_of, inputs, tangents[0], x, multipliers)

        # The solve loses as many digits as the Hessian's condition number has.
        shifts = in_float64(solve) if is_narrow else solve()
        return (x, multipliers), jax.tree.map(lambda shift: _or_nan(shift, converged), shifts)

    x, multipliers = minimum(
        inputs, flat.ravel(result.params), terms, jnp.asarray(result.converged)
    )
    params = flat.unravel(x)
    value, aux = problem.objective(params)
    value = problem.with_penalty(value, params)
    if constrained is not None:
        result = dataclasses.replace(result, multipliers=constrained.reported(multipliers))
    return dataclasses.replace(result, params=params, value=value, aux=aux)


def _shifts(
    flat_of: Callable[[list[Any], Vector | None], Flat],
    inputs: list[Any],
    tangents: list[Any],
    x: Vector,
    multipliers: Vector | None,
) -> _Pair:
    """How the minimum and the multipliers move when `inputs` move by `tangents`."""
    flat = flat_of(inputs, multipliers)
    here = flat.evaluate(x)
    model = model_at(flat, x, here.value, here.grad, lax.stop_gradient(abs(x)), closely=True)
    solve = model.exact_solver()

    def fixed_point_map(inputs: list[Any], multipliers: Vector | None) -> Vector:
        flat = flat_of(inputs, multipliers)
        return flat.prox(x - model.steps * flat.evaluate(x).grad, model.steps)

    def response(push: Vector) -> Vector:
        if flat.constrained:
            rhs = model.free(push / model.steps - model.hessian(push)) / model.scale
        else:
            rhs, push = push / model.steps / model.scale, jnp.zeros_like(x)
        solution = lax.custom_linear_solve(
            model.operator, rhs, lambda _, b: solve(b), symmetric=True
        )
        return _or_nan(push + model.free(solution / model.scale), model.finite)

    shift = response(
        jax.jvp(lambda inputs: fixed_point_map(inputs, multipliers), (inputs,), (tangents,))[1]
    )
    if multipliers is None:
        return shift, None

    # The multipliers move just so that the gaps of the active constraints stay at zero.
    def gaps(inputs: list[Any], x: Vector) -> tuple[Vector, jax.Array]:
        lagrangian: Any = flat_of(inputs, multipliers).problem.objective
        gaps, active = lagrangian.gaps(flat.unravel(x))
        terms = lagrangian.terms
        return gaps, jnp.where(active, jnp.sqrt(terms.weights) / terms.units, 0)

    _, opened, units = jax.jvp(gaps, (inputs, x), (tangents, shift), has_aux=True)
    opening = jax.linearize(lambda x: gaps(inputs, x)[0], x)[1]
    push = jax.linearize(functools.partial(fixed_point_map, inputs), multipliers)[1]

    def closing(scaled: Vector) -> Vector:
        """Close to the identity on the active constraints, since their weights are large."""
        return -units * opening(response(push(units * scaled)))

    def by_iteration(operator: Operator, rhs: Vector) -> Vector:
        size = or_one(max_abs(rhs))
        end = conjugate_gradients(operator, rhs / size, lambda now: now.square > 1e-20, 500)
        return _or_nan(size * end.solution, end.square < 1e-10)

    change = units * lax.custom_linear_solve(closing, units * opened, by_iteration, symmetric=True)
    return shift + response(push(change)), change


def _or_nan(x: Vector, valid: jax.Array) -> Vector:
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)
