"""The primitives of jaxgd's own arithmetic, computed by NumPy.

Each rule takes an equation and gives the function of its operands. A jaxpr has already made every
promotion and broadcast explicit, so none of NumPy's own rules for those come into play.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

Rule = Callable[[Any], Callable[..., Any]]

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": operator.add,
    "add_any": operator.add,
    "and": operator.and_,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "complex": lambda real, imag: np.stack([real, imag], -1).view(f"c{2 * real.itemsize}")[..., 0],
    "conj": np.conj,
    "copy": lambda x: x,
    "eq": operator.eq,
    "exp": np.exp,
    "ge": operator.ge,
    "gt": operator.gt,
    "imag": np.imag,
    "is_finite": np.isfinite,
    "le": operator.le,
    "log": np.log,
    "lt": operator.lt,
    "max": np.maximum,
    "min": np.minimum,
    "mul": operator.mul,
    "ne": operator.ne,
    "neg": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "pow": lambda x, y: np.power(x, y.astype(x.dtype)),
    "real": np.real,
    "rem": np.fmod,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "stop_gradient": lambda x: x,
    "sub": operator.sub,
    "xor": operator.xor,
}


def _shape(equation: Any) -> tuple[int, ...]:
    return tuple(equation.outvars[0].aval.shape)


def _dtype(equation: Any) -> np.dtype:
    return np.dtype(equation.outvars[0].aval.dtype)


def _div(equation: Any) -> Callable[..., Any]:
    if jnp.issubdtype(_dtype(equation), jnp.inexact):
        return operator.truediv
    return lambda x, y: (x - np.fmod(x, y)) // y  # towards zero


def _shift_right_logical(equation: Any) -> Callable[..., Any]:
    dtype, unsigned = _dtype(equation), f"u{_dtype(equation).itemsize}"
    return lambda x, y: (x.astype(unsigned) >> y.astype(unsigned)).astype(dtype)


def _select_n(equation: Any) -> Callable[..., Any]:
    which = equation.invars[0].aval
    if which.shape == ():
        return lambda which, *cases: cases[int(which)]
    if which.dtype == bool:
        return lambda which, if_false, if_true: np.where(which, if_true, if_false)
    return lambda which, *cases: np.choose(which, cases)


def _convert(equation: Any) -> Callable[..., Any]:
    dtype = _dtype(equation)
    if dtype == equation.invars[0].aval.dtype:
        return lambda x: x
    return (lambda x: x.astype(dtype)) if dtype.kind == "c" else lambda x: x.real.astype(dtype)


def _reduce_precision(equation: Any) -> Callable[..., Any]:
    bits = equation.params["exponent_bits"], equation.params["mantissa_bits"]
    formats = map(jnp.finfo, (np.float64, np.float32, np.float16, jnp.bfloat16))
    narrow, dtype = {(f.nexp, f.nmant): f.dtype for f in formats}[bits], _dtype(equation)
    return lambda x: x.astype(narrow).astype(dtype)


def _broadcast_in_dim(equation: Any) -> Callable[..., Any]:
    shape, dtype = _shape(equation), _dtype(equation)
    axes = equation.params["broadcast_dimensions"]
    lengths = dict(zip(axes, equation.invars[0].aval.shape, strict=True))
    aligned = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
    if aligned == shape:
        return lambda x: x.reshape(shape)
    return lambda x: np.full(shape, x.reshape(aligned), dtype)


def _reshape(equation: Any) -> Callable[..., Any]:
    shape, order = _shape(equation), equation.params["dimensions"]
    return lambda x: (x if order is None else x.transpose(order)).reshape(shape)


def _slice(equation: Any) -> Callable[..., Any]:
    starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
    strides = equation.params["strides"] or [1] * len(starts)
    return operator.itemgetter(tuple(map(slice, starts, limits, strides)))


def _dynamic_slice(equation: Any) -> Callable[..., Any]:
    sizes = _shape(equation)

    def take(x: Any, *starts: Any) -> Any:
        sides = zip(starts, sizes, x.shape, strict=True)
        firsts = [min(max(int(start), 0), length - size) for start, size, length in sides]
        return x[
            tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))
        ]

    return take


def _split(equation: Any) -> Callable[..., Any]:
    ends, axis = np.cumsum(equation.params["sizes"])[:-1], equation.params["axis"]
    return lambda x: np.split(x, ends, axis)


def _pad(equation: Any) -> Callable[..., Any]:
    shape, dtype, config = _shape(equation), _dtype(equation), equation.params["padding_config"]
    if any(low < 0 or high < 0 for low, high, _ in config):
        raise KeyError(config)
    sides = zip(config, shape, strict=True)
    inside = tuple(slice(low, length - high, gap + 1) for (low, high, gap), length in sides)

    def pad(x: Any, fill: Any) -> Any:
        padded = np.full(shape, fill, dtype)
        padded[inside] = x
        return padded

    return pad


def _iota(equation: Any) -> Callable[..., Any]:
    shape, dtype, axis = _shape(equation), _dtype(equation), equation.params["dimension"]
    return lambda: np.indices(shape, dtype)[axis]


def _reduction(ufunc: np.ufunc, neutral: Callable[[np.dtype], Any]) -> Rule:
    def rule(equation: Any) -> Callable[..., Any]:
        axes, dtype = tuple(equation.params["axes"]), _dtype(equation)
        initial = neutral(dtype)
        return lambda x: ufunc.reduce(x, axes, dtype, initial=initial)

    return rule


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _argument(equation: Any) -> Callable[..., Any]:
    find = getattr(np, equation.primitive.name)
    (axis,), dtype = equation.params["axes"], _dtype(equation)
    return lambda x: find(x, axis).astype(dtype)


def _dot_general(equation: Any) -> Callable[..., Any]:
    (summed, batch), dtype = equation.params["dimension_numbers"], _dtype(equation)
    if batch[0]:
        raise KeyError(batch)
    if all(x.aval.ndim <= 2 for x in equation.invars) and len(summed[0]) == 1:
        turn_x, turn_y = summed[0][0] == 0, summed[1][0] == 1
        return lambda x, y: np.dot(x.T if turn_x else x, y.T if turn_y else y).astype(dtype)
    return lambda x, y: np.tensordot(x, y, summed).astype(dtype, copy=False)


def _platform_index(equation: Any) -> Callable[..., Any]:
    suits = [names is None or "cpu" in names for names in equation.params["platforms"]]
    index = np.int32(suits.index(True))
    return lambda: index


def _factorisation(factorise: Callable[[Any, Any], Any]) -> Rule:
    """NumPy raises for a matrix that is not finite or does not converge, where JAX gives NaN."""

    def rule(equation: Any) -> Callable[..., Any]:
        params, outputs = equation.params, [x.aval for x in equation.outvars]
        if params.get("subset_by_index") or params.get("pivoting") or len(outputs) == 1:
            raise KeyError(params)

        def compute(matrix: Any) -> Any:
            if np.isfinite(matrix).all():
                with contextlib.suppress(np.linalg.LinAlgError):
                    return factorise(matrix, params)
            return [np.full(x.shape, np.nan, x.dtype) for x in outputs]

        return compute

    return rule


def _svd(matrix: Any, params: Any) -> Any:
    left, values, right = np.linalg.svd(matrix, params["full_matrices"])
    return values, left, right


def _with(name: str, compute: Callable[..., Any]) -> Rule:
    """For a primitive that needs only one of its parameters."""

    def rule(equation: Any) -> Callable[..., Any]:
        value = equation.params[name]
        return lambda *operands: compute(value, *operands)

    return rule


_RULES: dict[str, Rule] = {
    "argmax": _argument,
    "argmin": _argument,
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _with("dimension", lambda axis, *parts: np.concatenate(parts, axis)),
    "convert_element_type": _convert,
    "div": _div,
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "eigh": _factorisation(lambda x, p: np.linalg.eigh(x, "L" if p["lower"] else "U")[::-1]),
    "integer_pow": _with("y", lambda y, x: (x**y).astype(x.dtype)),
    "iota": _iota,
    "pad": _pad,
    "platform_index": _platform_index,
    "qr": _factorisation(
        lambda x, p: np.linalg.qr(x, "complete" if p["full_matrices"] else "reduced")
    ),
    "reduce_and": _reduction(np.bitwise_and, lambda dtype: ~np.zeros((), dtype)),
    "reduce_max": _reduction(np.maximum, lambda dtype: _extremes(dtype)[0]),
    "reduce_min": _reduction(np.minimum, lambda dtype: _extremes(dtype)[1]),
    "reduce_or": _reduction(np.bitwise_or, lambda dtype: np.zeros((), dtype)),
    "reduce_precision": _reduce_precision,
    "reduce_sum": _reduction(np.add, lambda dtype: np.zeros((), dtype)),
    "reshape": _reshape,
    "select_n": _select_n,
    "shift_right_logical": _shift_right_logical,
    "slice": _slice,
    "split": _split,
    "squeeze": _with("dimensions", lambda axes, x: x.squeeze(axes)),
    "stack": _with("axis", lambda axis, *parts: np.stack(parts, axis)),
    "svd": _factorisation(_svd),
    "transpose": _with("permutation", lambda order, x: x.transpose(order)),
    "unstack": _with("axis", lambda axis, x: list(np.moveaxis(x, axis, 0))),
}


def in_numpy(equation: Any) -> Callable[..., Any] | None:
    """The equation as a function of NumPy operands, or `None` if no rule covers it."""
    name = equation.primitive.name
    try:
        return _ELEMENTWISE.get(name) or _RULES[name](equation)
    except KeyError:
        return None
