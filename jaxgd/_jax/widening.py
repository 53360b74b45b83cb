"""Compute part of a program in float64, even inside a caller's 32-bit `jit`, `vmap` or `grad`.

JAX cannot batch, differentiate or lower 64-bit operations while 64-bit types are off. So the part
stays one operation, in its own dtypes, until it is lowered. Only then is its arithmetic widened.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxgd._core.trees import PyTree
from jaxgd._jax.rewriting import Rewriter, through_jaxpr

_DTYPE_PARAMS = ("dtype", "new_dtype", "preferred_element_type", "out_dtype", "input_dtype")


def in_float64(compute: Callable[[], PyTree]) -> PyTree:
    """`compute()` with all of its floating arithmetic in 64 bits, rounded back at the end."""

    def evaluate(closed: Any) -> list[Any]:
        jaxpr = ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)).jaxpr
        return _bind(lambda *constants: jax.core.eval_jaxpr(jaxpr, constants), *closed.consts)

    return through_jaxpr(compute, evaluate)


def _wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64)
    return np.dtype(np.complex128) if jnp.issubdtype(dtype, jnp.complexfloating) else dtype


def _cast(x: Any, dtype: Any) -> Any:
    return lax.convert_element_type(x, dtype) if jnp.issubdtype(dtype, jnp.inexact) else x


class _Widen(Rewriter):
    def constant(self, value: Any, aval: Any) -> Any:
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            return value
        return np.asarray(value, aval.dtype).astype(_wide(aval.dtype))

    def type_of(self, aval: Any) -> Any:
        return aval.update(dtype=_wide(aval.dtype))

    def params(self, equation: JaxprEqn) -> dict[str, Any]:
        params = super().params(equation)
        params |= {name: _wide(params[name]) for name in _DTYPE_PARAMS if params.get(name)}
        return params | {"precision": None} if "precision" in params else params

    def unchanged(self, equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        types: list[Any] = [x.aval for x in equation.invars]
        narrow = [_cast(x, aval.dtype) for x, aval in zip(inputs, types, strict=True)]
        return [_cast(x, _wide(x.dtype)) for x in super().unchanged(equation, narrow)]


def _widened(*inputs: Any, jaxpr: Any) -> list[Any]:
    with jax.enable_x64(True):
        outputs = _Widen().evaluate(jaxpr, *(_cast(x, _wide(x.dtype)) for x in inputs))
        return [_cast(x, aval.dtype) for x, aval in zip(outputs, jaxpr.out_avals, strict=True)]


def widened_jaxpr(jaxpr: Any) -> Any:
    """What the primitive that holds `jaxpr` computes. It needs 64-bit types to be on."""
    return jax.make_jaxpr(functools.partial(_widened, jaxpr=jaxpr))(*jaxpr.in_avals)


def _bind(fun: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
    return _in_float64_p.bind(*inputs, jaxpr=jax.make_jaxpr(fun)(*inputs))


def _as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    return functools.partial(jax.core.eval_jaxpr, jaxpr.jaxpr, jaxpr.consts)


def _with_some(jaxpr: Any, inputs: Sequence[Any], chosen: list[int]) -> Callable[..., list[Any]]:
    """The jaxpr as a function of its chosen inputs alone."""

    def call(*some: Any) -> list[Any]:
        given = dict(zip(chosen, some, strict=True))
        return _as_function(jaxpr)(*(given.get(i, x) for i, x in enumerate(inputs)))

    return call


def _lower(context: Any, *inputs: Any, jaxpr: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_widened)(context, *inputs, jaxpr=jaxpr)


def _batch(inputs: Sequence[Any], axes: Sequence[Any], *, jaxpr: Any) -> Any:
    outputs = _bind(jax.vmap(_as_function(jaxpr), tuple(axes)), *inputs)
    return outputs, [0] * len(outputs)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def push(*inputs: Any) -> list[Any]:
        points, directions = inputs[: len(primals)], inputs[len(primals) :]
        function = _with_some(jaxpr, points, moving)
        return jax.jvp(function, tuple(points[i] for i in moving), directions)[1]

    outputs = _in_float64_p.bind(*primals, jaxpr=jaxpr)
    return outputs, _bind(push, *primals, *(tangents[i] for i in moving))


def _transpose(cotangents: Sequence[Any], *inputs: Any, jaxpr: Any) -> list[Any]:
    linear = [i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)]
    types = [jaxpr.in_avals[i] for i in linear]
    given = list(map(ad.instantiate_zeros, cotangents))
    pulled = in_float64(
        lambda: jax.linear_transpose(_with_some(jaxpr, inputs, linear), *types)(given)
    )
    return list(map(dict(zip(linear, pulled, strict=True)).get, range(len(inputs))))


class _InFloat64(Primitive):
    multiple_results = True

    def is_high(self, *_: Any, **__: Any) -> bool:
        return False  # widening expands the high-level operations that it holds, such as einsum


_in_float64_p = _InFloat64("in_float64")
_in_float64_p.def_impl(_widened)
_in_float64_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_in_float64_p, _lower)
batching.primitive_batchers[_in_float64_p] = _batch
ad.primitive_jvps[_in_float64_p] = _jvp
ad.primitive_transposes[_in_float64_p] = _transpose
