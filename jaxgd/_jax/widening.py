"""Compute part of a program in float64, even inside a caller's 32-bit `jit`, `vmap` or `grad`.

JAX cannot batch, differentiate or lower 64-bit operations while 64-bit types are off. So the part
stays one operation, in its own dtypes, until it is lowered. Only then is its arithmetic widened.
That operation is the primitive `in_float64`, whose parameter `jaxpr` holds the part.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgd._core.trees import Array, PyTree
from jaxgd._jax.jaxprs import ClosedJaxpr, JaxprEqn, ShapedArray, array_type, without_constants
from jaxgd._jax.rewriting import Rewriter, through_jaxpr

_DTYPE_PARAMS = ("dtype", "new_dtype", "preferred_element_type", "out_dtype", "input_dtype")

_FlatFunction: TypeAlias = Callable[..., list[jax.Array]]


def in_float64(compute: Callable[[], PyTree]) -> PyTree:
    """Return `compute()` with all its floating arithmetic in 64 bits, rounded back at the end."""

    def evaluate(closed: ClosedJaxpr) -> list[jax.Array]:
        jaxpr = without_constants(closed)
        return _bind(lambda *constants: jax.core.eval_jaxpr(jaxpr, constants), *closed.consts)

    return through_jaxpr(compute, evaluate)


def widened_jaxpr(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """What the primitive that holds `jaxpr` computes. It needs 64-bit types to be on."""
    return jax.make_jaxpr(functools.partial(_widened, jaxpr=jaxpr))(*jaxpr.in_avals)


def _wide(dtype: np.dtype) -> np.dtype:
    """The 64-bit counterpart of a floating or complex dtype. Any other stays as it is."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return dtype


def _cast_if_inexact(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.convert_element_type(x, dtype) if jnp.issubdtype(dtype, jnp.inexact) else x


def _to_wide(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return [_cast_if_inexact(x, _wide(x.dtype)) for x in arrays]


def _to_types(arrays: Sequence[jax.Array], types: Sequence[ShapedArray]) -> list[jax.Array]:
    return [_cast_if_inexact(x, aval.dtype) for x, aval in zip(arrays, types, strict=True)]


class _Widen(Rewriter):
    """Gives every floating value 64 bits."""

    def constant(self, value: Array, aval: ShapedArray) -> Array:
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            return value
        return np.asarray(value, aval.dtype).astype(_wide(aval.dtype))

    def type_of(self, aval: ShapedArray) -> ShapedArray:
        return aval.update(dtype=_wide(aval.dtype))

    def params(self, equation: JaxprEqn) -> dict[str, Any]:
        params = super().params(equation)
        params |= {name: _wide(params[name]) for name in _DTYPE_PARAMS if params.get(name)}
        if "precision" in params:
            params["precision"] = None
        return params

    def unchanged(self, equation: JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        narrow = _to_types(inputs, list(map(array_type, equation.invars)))
        return _to_wide(super().unchanged(equation, narrow))


def _widened(*inputs: jax.Array, jaxpr: ClosedJaxpr) -> list[jax.Array]:
    """Compute `jaxpr` in 64 bits, from and to its own dtypes."""
    with jax.enable_x64(True):
        return _to_types(_Widen().evaluate(jaxpr, *_to_wide(inputs)), jaxpr.out_avals)


def _bind(fun: _FlatFunction, *inputs: jax.Array) -> list[jax.Array]:
    """Compute `fun(*inputs)` as one application of the primitive."""
    return _in_float64_p.bind(*inputs, jaxpr=jax.make_jaxpr(fun)(*inputs))


def _as_function(jaxpr: ClosedJaxpr) -> _FlatFunction:
    return functools.partial(jax.core.eval_jaxpr, jaxpr.jaxpr, jaxpr.consts)


def _as_function_of(
    chosen: list[int], jaxpr: ClosedJaxpr, inputs: Sequence[jax.Array | ad.UndefinedPrimal]
) -> _FlatFunction:
    """The jaxpr as a function of its chosen inputs alone, with the others as in `inputs`."""

    def call(*some: jax.Array) -> list[jax.Array]:
        given = dict(zip(chosen, some, strict=True))
        return _as_function(jaxpr)(*(given.get(i, x) for i, x in enumerate(inputs)))

    return call


def _lowering_rule(context: mlir.LoweringRuleContext, *inputs: object, jaxpr: ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_widened)(context, *inputs, jaxpr=jaxpr)


def _batching_rule(
    inputs: Sequence[jax.Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr
) -> tuple[list[jax.Array], list[int]]:
    outputs = _bind(jax.vmap(_as_function(jaxpr), tuple(axes)), *inputs)
    return outputs, [0] * len(outputs)


def _jvp_rule(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, jaxpr: ClosedJaxpr
) -> tuple[list[jax.Array], list[jax.Array]]:
    nonzero = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def push_forward(*inputs: jax.Array) -> list[jax.Array]:
        points, directions = inputs[: len(primals)], inputs[len(primals) :]
        function = _as_function_of(list(nonzero), jaxpr, points)
        _, pushed = jax.jvp(function, tuple(points[i] for i in nonzero), directions)
        return pushed

    outputs = _in_float64_p.bind(*primals, jaxpr=jaxpr)
    return outputs, _bind(push_forward, *primals, *nonzero.values())


def _transpose_rule(
    cotangents: Sequence[jax.Array | ad.Zero],
    *inputs: jax.Array | ad.UndefinedPrimal,
    jaxpr: ClosedJaxpr,
) -> list[jax.Array | None]:
    linear = [i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)]
    function = _as_function_of(linear, jaxpr, inputs)
    types = [jaxpr.in_avals[i] for i in linear]
    given = list(map(ad.instantiate_zeros, cotangents))
    pulled = in_float64(lambda: jax.linear_transpose(function, *types)(given))
    by_input = dict(zip(linear, pulled, strict=True))
    return [by_input.get(i) for i in range(len(inputs))]


class _InFloat64(Primitive):
    multiple_results = True

    def is_high(self, *_: object, **__: object) -> bool:
        return False  # widening expands the high-level operations that it holds, such as einsum


_in_float64_p = _InFloat64("in_float64")
_in_float64_p.def_impl(_widened)
_in_float64_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_in_float64_p, _lowering_rule)
batching.primitive_batchers[_in_float64_p] = _batching_rule
ad.primitive_jvps[_in_float64_p] = _jvp_rule
ad.primitive_transposes[_in_float64_p] = _transpose_rule
