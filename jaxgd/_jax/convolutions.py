"""Keep convolutions fast inside a loop on a CPU.

XLA's fast kernels need the batch first and the channels last. It transposes any other convolution
to suit, but only outside loops and branches. Inside them, those of a gradient run on a naive kernel
that is ten or twenty times as slow. So the transposes are put into the jaxpr.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgd._jax.jaxprs import (
    AnyJaxpr,
    Atom,
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    all_equations,
    bodies_of,
    constants_of,
    opened,
)

_CONVOLUTION = "conv_general_dilated"


def convolves(jaxpr: Jaxpr) -> bool:
    """Whether there is any convolution in a jaxpr or its bodies."""
    return any(equation.primitive.name == _CONVOLUTION for equation in all_equations(jaxpr))


def has_slow_convolution(jaxpr: AnyJaxpr) -> bool:
    """Whether a body of the jaxpr holds a convolution whose axes are in another order."""
    bodies = (body for equation in opened(jaxpr).eqns for body in bodies_of(equation))
    return any(any(map(_is_out_of_order, all_equations(body))) for body in bodies)


def as_fast_function(closed: ClosedJaxpr) -> Callable[..., list[jax.Array]]:
    """The function of a jaxpr, with transposes around each convolution that needs them."""
    faster = _with_channels_last(closed)
    return lambda *inputs: jax.core.eval_jaxpr(opened(faster), constants_of(faster), *inputs)


def _with_channels_last(given: AnyJaxpr) -> AnyJaxpr:
    jaxpr = opened(given)
    if not any(map(_is_out_of_order, all_equations(jaxpr))):
        return given
    equations = []
    for equation in jaxpr.eqns:
        if _is_out_of_order(equation):
            equations += _reordered(equation)
        else:
            params = {name: _param(value) for name, value in equation.params.items()}
            equations.append(equation.replace(params=params))
    rewritten = jaxpr.replace(eqns=equations)
    return rewritten if given is jaxpr else ClosedJaxpr(rewritten, constants_of(given))


def _param(value: object) -> object:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _with_channels_last(value)
    return tuple(map(_param, value)) if type(value) is tuple else value


def _fast_order(rank: int) -> lax.ConvDimensionNumbers:
    """NHWC for the images and HWIO for the kernel, with any number of spatial axes."""
    images = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(images, (rank - 1, rank - 2, *range(rank - 2)), images)


def _is_out_of_order(equation: JaxprEqn) -> bool:
    if equation.primitive.name != _CONVOLUTION:
        return False
    order = equation.params["dimension_numbers"]
    return bool(order != _fast_order(len(order.lhs_spec)))


def _reordered(equation: JaxprEqn) -> list[JaxprEqn]:
    """Equations that compute a convolution's result from its operands, in the fast order."""
    convolve = functools.partial(_convolve_in_order, equation)
    with equation.ctx.manager:
        body = jax.make_jaxpr(convolve)(*(x.aval for x in equation.invars)).jaxpr
    outer: dict[Atom, Any] = dict(zip(body.invars, equation.invars, strict=True))
    outer[body.outvars[0]] = equation.outvars[0]
    return [
        x.replace(
            invars=[outer.get(v, v) for v in x.invars], outvars=[outer.get(v, v) for v in x.outvars]
        )
        for x in body.eqns
    ]


def _convolve_in_order(equation: JaxprEqn, images: jax.Array, kernel: jax.Array) -> jax.Array:
    old, new = equation.params["dimension_numbers"], _fast_order(images.ndim)
    images = _moved(images, old.lhs_spec, new.lhs_spec)
    kernel = _moved(kernel, old.rhs_spec, new.rhs_spec)
    result = equation.primitive.bind(images, kernel, **equation.params | {"dimension_numbers": new})
    return _moved(result, new.out_spec, old.out_spec)


def _moved(x: jax.Array, sources: Sequence[int], destinations: Sequence[int]) -> jax.Array:
    return lax.transpose(x, np.array(sources)[np.argsort(destinations)].tolist())
