"""Compute the primitives of jaxgd's own arithmetic in NumPy, which needs no compilation.

A rule takes an equation and returns the function of its operands, or `None` to leave it to XLA. A
jaxpr has already made every promotion and broadcast explicit, so none of NumPy's own rules for
those come into play.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxgd._jax.jaxprs import JaxprEqn, array_type

# From an equation's operands to its result, or to a sequence if the primitive gives several.
NumpyFunction: TypeAlias = Callable[..., Any]
Rule: TypeAlias = Callable[[JaxprEqn], NumpyFunction | None]

# Parameters that the rules either read or can do without. Any other that is set, such as one that
# a later JAX adds, may change the result. So it leaves the equation to XLA.
_KNOWN_PARAMS = frozenset(
    """
    algorithm axes axis broadcast_dimensions compute_uv dimension dimension_numbers dimensions dtype
    exponent_bits full_matrices index_dtype input_dtype limit_indices lower mantissa_bits new_dtype
    new_sizes out_sharding padding_config permutation pivoting platforms precision
    preferred_element_type shape sharding sizes slice_sizes sort_eigenvalues start_indices strides
    use_magma weak_type y
    """.split()  # noqa: SIM905
)


def in_numpy(equation: JaxprEqn) -> NumpyFunction | None:
    """The equation as a function of NumPy operands, or `None` if no rule covers it."""
    if any(x is not None and name not in _KNOWN_PARAMS for name, x in equation.params.items()):
        return None
    name = equation.primitive.name
    if name in _RULES:
        return _RULES[name](equation)
    return _ELEMENTWISE.get(name)


def _complex(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    """Pairs the parts with no arithmetic, which would spread an infinity from one to the other."""
    return np.stack([real, imag], -1).view(f"c{2 * real.itemsize}")[..., 0]


_ELEMENTWISE: dict[str, NumpyFunction] = {
    "abs": abs,
    "add": operator.add,
    "add_any": operator.add,
    "and": operator.and_,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "complex": _complex,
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


def _result_shape(equation: JaxprEqn) -> tuple[int, ...]:
    return tuple(array_type(equation.outvars[0]).shape)


def _result_dtype(equation: JaxprEqn) -> np.dtype:
    return np.dtype(array_type(equation.outvars[0]).dtype)


def _div(equation: JaxprEqn) -> NumpyFunction:
    if jnp.issubdtype(_result_dtype(equation), jnp.inexact):
        return operator.truediv
    return lambda x, y: (x - np.fmod(x, y)) // y  # towards zero


def _shift_right_logical(equation: JaxprEqn) -> NumpyFunction:
    dtype = _result_dtype(equation)
    unsigned = f"u{dtype.itemsize}"
    return lambda x, y: (x.astype(unsigned) >> y.astype(unsigned)).astype(dtype)


def _select_n(equation: JaxprEqn) -> NumpyFunction:
    selector = array_type(equation.invars[0])
    if selector.shape == ():
        return lambda which, *cases: cases[int(which)]
    if selector.dtype == bool:
        return lambda which, if_false, if_true: np.where(which, if_true, if_false)
    return lambda which, *cases: np.choose(which, cases)


def _convert(equation: JaxprEqn) -> NumpyFunction:
    dtype = _result_dtype(equation)
    if dtype == array_type(equation.invars[0]).dtype:
        return lambda x: x
    if dtype.kind == "c":
        return lambda x: x.astype(dtype)
    return lambda x: x.real.astype(dtype)


def _reduce_precision(equation: JaxprEqn) -> NumpyFunction | None:
    """Covers only the formats that NumPy can round to."""
    bits = equation.params["exponent_bits"], equation.params["mantissa_bits"]
    formats = map(jnp.finfo, (np.float64, np.float32, np.float16, jnp.bfloat16))
    narrow = {(x.nexp, x.nmant): x.dtype for x in formats}.get(bits)
    dtype = _result_dtype(equation)
    return None if narrow is None else lambda x: x.astype(narrow).astype(dtype)


def _broadcast_in_dim(equation: JaxprEqn) -> NumpyFunction:
    shape, dtype = _result_shape(equation), _result_dtype(equation)
    axes = equation.params["broadcast_dimensions"]
    lengths = dict(zip(axes, array_type(equation.invars[0]).shape, strict=True))
    aligned = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
    if aligned == shape:
        return lambda x: x.reshape(shape)
    return lambda x: np.full(shape, x.reshape(aligned), dtype)


def _reshape(equation: JaxprEqn) -> NumpyFunction:
    shape, order = _result_shape(equation), equation.params["dimensions"]
    if order is None:
        return lambda x: x.reshape(shape)
    return lambda x: x.transpose(order).reshape(shape)


def _slice(equation: JaxprEqn) -> NumpyFunction:
    starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
    strides = equation.params["strides"] or [1] * len(starts)
    return operator.itemgetter(tuple(map(slice, starts, limits, strides)))


def _dynamic_slice(equation: JaxprEqn) -> NumpyFunction:
    sizes = _result_shape(equation)

    def take(x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
        window = []
        for start, size, length in zip(starts, sizes, x.shape, strict=True):
            first = min(max(int(start), 0), length - size)  # lax moves the window inside
            window.append(slice(first, first + size))
        return x[tuple(window)]

    return take


def _split(equation: JaxprEqn) -> NumpyFunction:
    ends, axis = np.cumsum(equation.params["sizes"])[:-1], equation.params["axis"]
    return lambda x: np.split(x, ends, axis)


def _pad(equation: JaxprEqn) -> NumpyFunction | None:
    """Does not cover negative padding, which crops."""
    shape, dtype = _result_shape(equation), _result_dtype(equation)
    config = equation.params["padding_config"]
    if any(low < 0 or high < 0 for low, high, _ in config):
        return None
    sides = zip(config, shape, strict=True)
    inside = tuple(slice(low, length - high, gap + 1) for (low, high, gap), length in sides)

    def pad(x: np.ndarray, fill: np.ndarray) -> np.ndarray:
        padded = np.full(shape, fill, dtype)
        padded[inside] = x
        return padded

    return pad


def _iota(equation: JaxprEqn) -> NumpyFunction:
    shape, dtype = _result_shape(equation), _result_dtype(equation)
    axis = equation.params["dimension"]
    return lambda: np.indices(shape, dtype)[axis]


def _reduction(ufunc: np.ufunc, neutral: Callable[[np.dtype], Any]) -> Rule:
    """The rule that reduces by `ufunc`. `neutral(dtype)` is the result for no entries."""

    def rule(equation: JaxprEqn) -> NumpyFunction:
        axes, dtype = tuple(equation.params["axes"]), _result_dtype(equation)
        initial = neutral(dtype)
        return lambda x: ufunc.reduce(x, axes, dtype, initial=initial)

    return rule


def _lowest(dtype: np.dtype) -> float:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min
    return False if dtype.kind == "b" else -np.inf


def _highest(dtype: np.dtype) -> float:
    if dtype.kind in "iu":
        return np.iinfo(dtype).max
    return True if dtype.kind == "b" else np.inf


def _argmin_or_argmax(equation: JaxprEqn) -> NumpyFunction:
    find = getattr(np, equation.primitive.name)
    (axis,), dtype = equation.params["axes"], _result_dtype(equation)
    return lambda x: find(x, axis).astype(dtype)


def _dot_general(equation: JaxprEqn) -> NumpyFunction | None:
    """Does not cover batches of products, nor sums in another dtype than the operands'."""
    (left_axes, right_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    left, right = map(array_type, equation.invars)
    dtype = _result_dtype(equation)
    if batch_axes or np.result_type(left.dtype, right.dtype) != dtype:
        return None
    if left.ndim <= 2 and right.ndim <= 2 and len(left_axes) == 1:  # `dot` starts sooner
        turn_x, turn_y = left_axes[0] == 0, right_axes[0] == 1
        return lambda x, y: np.dot(x.T if turn_x else x, y.T if turn_y else y).astype(dtype)
    return lambda x, y: np.tensordot(x, y, (left_axes, right_axes)).astype(dtype, copy=False)


def _platform_index(equation: JaxprEqn) -> NumpyFunction:
    """Picks the branch of a `lax.platform_dependent` that is for a CPU."""
    suits = [names is None or "cpu" in names for names in equation.params["platforms"]]
    index = np.int32(suits.index(True))
    return lambda: index


def _factorisation(factorise: Callable[[np.ndarray, Mapping[str, bool]], Sequence]) -> Rule:
    """The rule that finds all the factors of one matrix by `factorise(matrix, params)`.

    NumPy raises for a matrix that is not finite or does not converge, where JAX gives NaN.
    """

    def rule(equation: JaxprEqn) -> NumpyFunction | None:
        params, factors = equation.params, list(map(array_type, equation.outvars))
        is_batch = array_type(equation.invars[0]).ndim > 2
        if is_batch or params.get("pivoting") or len(factors) == 1:
            return None

        def compute(matrix: np.ndarray) -> Sequence[np.ndarray]:
            if np.isfinite(matrix).all():
                with contextlib.suppress(np.linalg.LinAlgError):
                    return factorise(matrix, params)
            return [np.full(x.shape, np.nan, x.dtype) for x in factors]

        return compute

    return rule


def _eigh(matrix: np.ndarray, params: Mapping[str, bool]) -> Sequence[np.ndarray]:
    values, vectors = np.linalg.eigh(matrix, "L" if params["lower"] else "U")
    return vectors, values


def _qr(matrix: np.ndarray, params: Mapping[str, bool]) -> Sequence[np.ndarray]:
    return np.linalg.qr(matrix, "complete" if params["full_matrices"] else "reduced")


def _svd(matrix: np.ndarray, params: Mapping[str, bool]) -> Sequence[np.ndarray]:
    left, values, right = np.linalg.svd(matrix, params["full_matrices"])
    return values, left, right


def _with_param(name: str, compute: NumpyFunction) -> Rule:
    """The rule that calls `compute` with one of the equation's parameters, then its operands."""

    def rule(equation: JaxprEqn) -> NumpyFunction:
        value = equation.params[name]
        return lambda *operands: compute(value, *operands)

    return rule


_RULES: dict[str, Rule] = {
    "argmax": _argmin_or_argmax,
    "argmin": _argmin_or_argmax,
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _with_param("dimension", lambda axis, *parts: np.concatenate(parts, axis)),
    "convert_element_type": _convert,
    "div": _div,
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "eigh": _factorisation(_eigh),
    "integer_pow": _with_param("y", lambda y, x: (x**y).astype(x.dtype)),
    "iota": _iota,
    "pad": _pad,
    "platform_index": _platform_index,
    "qr": _factorisation(_qr),
    "reduce_and": _reduction(np.bitwise_and, lambda dtype: ~np.zeros((), dtype)),
    "reduce_max": _reduction(np.maximum, _lowest),
    "reduce_min": _reduction(np.minimum, _highest),
    "reduce_or": _reduction(np.bitwise_or, lambda dtype: np.zeros((), dtype)),
    "reduce_precision": _reduce_precision,
    "reduce_sum": _reduction(np.add, lambda dtype: np.zeros((), dtype)),
    "reshape": _reshape,
    "select_n": _select_n,
    "shift_right_logical": _shift_right_logical,
    "slice": _slice,
    "split": _split,
    "squeeze": _with_param("dimensions", lambda axes, x: x.squeeze(axes)),
    "stack": _with_param("axis", lambda axis, *parts: np.stack(parts, axis)),
    "svd": _factorisation(_svd),
    "transpose": _with_param("permutation", lambda order, x: x.transpose(order)),
    "unstack": _with_param("axis", lambda axis, x: list(np.moveaxis(x, axis, 0))),
}
