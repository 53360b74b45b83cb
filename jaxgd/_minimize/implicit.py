"""Derivatives of a minimum with respect to what its problem captured, without the steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree, max_abs, shapes_of
from jaxgd._jax.widening import in_float64
from jaxgd._minimize.base import Method
from jaxgd._minimize.conjugate_gradients import conjugate_gradients
from jaxgd._minimize.flat import Flat, Operator, Vector, or_one
from jaxgd._minimize.methods.augmented_lagrangian import AugmentedLagrangian
from jaxgd._minimize.methods.lagrangian import Lagrangian, Terms
from jaxgd._minimize.optimality.newton import model_at

_Leaves = list[jax.Array]  # of a problem: all that it captured
_FlatOf = Callable[[_Leaves, Vector | None], Flat]  # a problem from its leaves and multipliers


class _Solution(NamedTuple):
    """A minimum, or the way in which it moves."""

    x: Vector
    multipliers: Vector | None  # `None` without constraints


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
    def minimum(inputs: _Leaves, x: Vector, terms: Terms | None, converged: jax.Array) -> _Solution:
        return _Solution(x, None if terms is None else terms.multipliers)

    @minimum.defjvp
    def _(primals: PyTree, tangents: PyTree) -> tuple[_Solution, _Solution]:
        inputs, _, terms, converged = primals
        solution = minimum(*primals)

        def flat_of(inputs: _Leaves, multipliers: Vector | None) -> Flat:
            given = jax.tree.unflatten(structure, inputs)
            if terms is not None:
                given = given.round_problem(terms._replace(multipliers=multipliers))
            return Flat(given, shapes)

        def solve() -> _Solution:
            return _shifts(flat_of, inputs, tangents[0], solution)

        # The solve loses as many digits as the Hessian's condition number has.
        shifts = in_float64(solve) if is_narrow else solve()
        return solution, jax.tree.map(lambda shift: _or_nan(shift, converged), shifts)

    x, multipliers = minimum(
        inputs, flat.ravel(result.params), terms, jnp.asarray(result.converged)
    )
    params = flat.unravel(x)
    value, aux = problem.objective(params)
    value = problem.with_penalty(value, params)
    if constrained is not None:
        assert multipliers is not None
        result = dataclasses.replace(result, multipliers=constrained.reported(multipliers))
    return dataclasses.replace(result, params=params, value=value, aux=aux)


def _shifts(flat_of: _FlatOf, inputs: _Leaves, tangents: _Leaves, solution: _Solution) -> _Solution:
    """How the minimum and the multipliers move when `inputs` move by `tangents`.

    A minimum is a fixed point of a proximal gradient step, and it moves so as to stay one.
    """
    x, multipliers = solution
    flat = flat_of(inputs, multipliers)
    here = flat.evaluate(x)
    model = model_at(flat, x, here.value, here.grad, lax.stop_gradient(abs(x)))
    solve = model.exact_solver()

    def fixed_point_map(inputs: _Leaves, multipliers: Vector | None) -> Vector:
        flat = flat_of(inputs, multipliers)
        return flat.prox(x - model.steps * flat.evaluate(x).grad, model.steps)

    def response(push: Vector) -> Vector:
        """How the fixed point moves when the map's result moves by `push`."""
        if flat.constrained:
            rhs = model.free(push / model.steps - model.hessian(push)) / model.scale
        else:
            rhs, push = push / model.steps / model.scale, jnp.zeros_like(x)
        scaled = lax.custom_linear_solve(model.operator, rhs, lambda _, b: solve(b), symmetric=True)
        return _or_nan(push + model.free(scaled / model.scale), model.finite)

    shift = response(
        jax.jvp(lambda inputs: fixed_point_map(inputs, multipliers), (inputs,), (tangents,))[1]
    )
    if multipliers is None:
        return _Solution(shift, None)

    # The multipliers move just so that the gaps of the active constraints stay at zero.
    def gaps(inputs: _Leaves, x: Vector) -> tuple[Vector, jax.Array]:
        lagrangian = cast(Lagrangian, flat_of(inputs, multipliers).problem.objective)
        gaps, active = lagrangian.gaps(flat.unravel(x))
        terms = lagrangian.terms
        return gaps, jnp.where(active, jnp.sqrt(terms.weights) / terms.units, 0)

    _, gap_shift, units = jax.jvp(gaps, (inputs, x), (tangents, shift), has_aux=True)
    gaps_by_x = jax.linearize(lambda x: gaps(inputs, x)[0], x)[1]
    map_by_multipliers = jax.linearize(functools.partial(fixed_point_map, inputs), multipliers)[1]

    def gaps_closed_by(scaled: Vector) -> Vector:
        """How far a move of the multipliers closes the gaps, both in `units`.

        This is near the identity on the active constraints, since their weights are large.
        """
        return -units * gaps_by_x(response(map_by_multipliers(units * scaled)))

    change = units * lax.custom_linear_solve(
        gaps_closed_by, units * gap_shift, _solve_by_iteration, symmetric=True
    )
    return _Solution(shift + response(map_by_multipliers(change)), change)


def _solve_by_iteration(operator: Operator, rhs: Vector) -> Vector:
    """Solve by conjugate gradients; NaN if they do not converge."""
    size = or_one(max_abs(rhs))
    end = conjugate_gradients(operator, rhs / size, lambda now: now.square > 1e-20, 500)
    return _or_nan(size * end.solution, end.square < 1e-10)


def _or_nan(x: Vector, valid: jax.Array) -> Vector:
    """`x` if `valid`, else NaN. It is a product, so that reverse mode gives the NaN too."""
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)
