"""Products with the Hessian of a problem's smooth part."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxgd._core import hardware
from jaxgd._jax import cost
from jaxgd._jax.hosting import is_outlining, outlined
from jaxgd._jax.jaxprs import all_equations
from jaxgd._jax.staging import Staged
from jaxgd._minimize.flat import DENSE_LIMIT, Flat, Operator, Vector

LONG_ELEMENTS = 2**19  # in an evaluation, from which a batch of products outgrows the cache
_MATRIX_PRODUCTS = ("dot_general", "conv_general_dilated")

_Pullback = Callable[[Vector], tuple[Vector]]


class Hessian(NamedTuple):
    """The Hessian at one point, as a function of a vector."""

    times: Operator
    is_exact: bool  # else it is a difference of two gradients


def hessian_at(flat: Flat, x: Vector, extent: Vector) -> Hessian:
    """The Hessian at `x`, by differences if JAX cannot differentiate the objective twice.

    `extent` is the size of each parameter, which sets the length of a difference.
    """
    gradient, guarded = jax.grad(flat.smooth_value), flat.problem.guarded

    @guarded
    def linearise(x: Vector) -> _Pullback:
        # Reverse mode twice, since forward mode cannot pass a `custom_vjp`.
        return jax.vjp(gradient, x)[1]

    def pull(pullback: _Pullback, v: Vector) -> Vector:
        return guarded(pullback)(v)[0]

    def by_differences(v: Vector) -> Vector:
        return flat.difference(outlined(guarded(gradient)), x, v, extent)

    try:
        jax.eval_shape(outlined(lambda x: jax.vjp(gradient, x)[1](x)), x)
    except (ValueError, TypeError, NotImplementedError):
        return Hessian(by_differences, is_exact=False)
    if is_outlining() and flat.size <= DENSE_LIMIT:
        # Each array that passes between two pieces is a kernel to compile, and a batch of
        # products hides the cost of linearising again.
        return Hessian(outlined(lambda v: pull(linearise(x), v)), is_exact=True)
    return Hessian(functools.partial(outlined(pull), outlined(linearise)(x)), is_exact=True)


def gains_by_batching(flat: Flat) -> bool:
    """Whether several products with the Hessian are sooner done under `vmap` than in turn.

    A batch shares the reading of a matrix, and fills an accelerator. But on a CPU, long elementwise
    arithmetic takes up to five times as long in a batch.
    """
    leaves = jax.tree.leaves(flat.problem.objective, is_leaf=lambda x: isinstance(x, Staged))
    jaxprs = [x.program.jaxpr for x in leaves if isinstance(x, Staged)]
    names = (x.primitive.name for jaxpr in jaxprs for x in all_equations(jaxpr))
    is_long = LONG_ELEMENTS < sum(map(cost.count_elements, jaxprs)) < math.inf
    return not (is_long and hardware.on_cpu()) or any(x in _MATRIX_PRODUCTS for x in names)
