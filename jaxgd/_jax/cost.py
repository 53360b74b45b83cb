"""Estimate how long a traced function takes to run, without compiling it.

The estimate is good to about a factor of ten. It decides how a step is looped, never its result.
"""

import math
from typing import NamedTuple

from jaxgd._core.hardware import Hardware
from jaxgd._jax.jaxprs import Jaxpr, JaxprEqn, array_type, bodies_of


class _Factorisation(NamedTuple):
    """The work of factorising an m × n matrix, where k is the lesser of m and n."""

    flops: float  # as a multiple of m · n · k
    operations: int  # as a multiple of k. Each waits for the last, however wide the device is.


_FACTORISATIONS = {
    "cholesky": _Factorisation(flops=1 / 3, operations=1),
    "lu": _Factorisation(flops=2 / 3, operations=2),
    "triangular_solve": _Factorisation(flops=1, operations=1),
    "qr": _Factorisation(flops=4, operations=4),
    "geqrf": _Factorisation(flops=2, operations=2),
    "householder_product": _Factorisation(flops=2, operations=2),
    "hessenberg": _Factorisation(flops=4, operations=4),
    "tridiagonal": _Factorisation(flops=2, operations=4),
    "eigh": _Factorisation(flops=10, operations=10),
    "svd": _Factorisation(flops=20, operations=20),
    "eig": _Factorisation(flops=25, operations=100),
    "schur": _Factorisation(flops=25, operations=100),
}
_WRITTEN_INPUT = {"scatter": 2, "dynamic_update_slice": 1}


def is_cheap(jaxpr: Jaxpr, hardware: Hardware) -> bool:
    """Whether a step is so short that the cost of the loop around it matters."""
    return estimate_seconds(jaxpr, hardware) < hardware.cheap_step_seconds


def estimate_seconds(jaxpr: Jaxpr, hardware: Hardware) -> float:
    """The time of one evaluation. A `while_loop` counts for one turn, and every branch counts."""
    total = 0.0
    for equation in jaxpr.eqns:
        in_bodies = sum(estimate_seconds(body, hardware) for body in bodies_of(equation))
        if in_bodies:
            total += in_bodies * equation.params.get("length", 1)
        else:
            total += seconds_of_operation(equation, hardware)
    return total


def seconds_of_operation(equation: JaxprEqn, hardware: Hardware) -> float:
    """The time of an equation that has no body."""
    name = equation.primitive.name
    elements = sum(getattr(x.aval, "size", 0) for x in equation.outvars)
    if name in _WRITTEN_INPUT:  # in place, so the rest of the result costs nothing
        elements = array_type(equation.invars[_WRITTEN_INPUT[name]]).size
    operations, flops = 1, 0.0
    if name == "dot_general":
        (summed_axes, _), _ = equation.params["dimension_numbers"]
        left = array_type(equation.invars[0])
        flops = 2 * elements * math.prod(left.shape[axis] for axis in summed_axes)
    elif name == "conv_general_dilated":
        kernel = array_type(equation.invars[1])
        channels = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        flops = 2 * elements * kernel.size / max(channels, 1)
    elif name in _FACTORISATIONS:
        work, matrices = _FACTORISATIONS[name], list(map(array_type, equation.invars))
        side = min(matrices[0].shape[-2:])
        operations += work.operations * side
        flops = work.flops * side * max(x.size for x in matrices)
    return operations * hardware.seconds_per_operation + max(
        elements * hardware.seconds_per_element, flops * hardware.seconds_per_flop
    )


def count_elements(jaxpr: Jaxpr) -> float:
    """About how many numbers one evaluation handles, summed over its operations.

    It is infinite if that cannot be told: with a `while_loop`, an effect or a call of the host.
    """
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.effects or equation.primitive.name in ("while", "pure_callback", "ffi_call"):
            return math.inf
        total += max((array_type(x).size for x in (*equation.invars, *equation.outvars)), default=0)
        total += equation.params.get("length", 1) * sum(map(count_elements, bodies_of(equation)))
    return total
