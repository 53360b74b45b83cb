"""Each NumPy rule against lax, on seeded random shapes, settings and values.

A case draws `(fun, *operands)`, where `fun` applies the primitive once, to just those operands.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd._jax import in_numpy
from jaxgd._jax.jaxprs import all_equations
from jaxgd._jax.xla_options import QUICK_TO_COMPILE

REAL, COMPLEX = ("float32", "float64"), ("complex64", "complex128")
WHOLE, BITS = ("int32", "int64", "uint32"), ("bool", "int32", "uint32")
ORDERED, NUMBERS = REAL + WHOLE, REAL + COMPLEX + WHOLE
EVERY = (*NUMBERS, "bool")
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]
DRAWS = 8  # at least; each dtype comes at least once


class Draw:
    """Random input of one dtype."""

    def __init__(self, seed, dtype):
        self.rng, self.dtype = np.random.default_rng(seed), np.dtype(dtype)

    def below(self, limit):
        return int(self.rng.integers(limit))

    def choice(self, *options):
        return options[self.below(len(options))]

    def shape(self, least_rank=0, shortest=1):
        rank = self.rng.integers(least_rank, 4)
        return tuple(self.rng.integers(shortest, 5, rank).tolist())

    def axes(self, rank, count=None):
        count = self.below(rank + 1) if count is None else count
        return tuple(self.rng.permutation(rank)[:count].tolist())

    def finite(self, shape):
        if self.dtype.kind in "biu":
            low, high = {"b": (0, 2), "i": (-9, 10), "u": (0, 20)}[self.dtype.kind]
            return np.asarray(self.rng.integers(low, high, shape), self.dtype)
        real, imag = 3 * self.rng.normal(size=(2, *shape))
        return np.asarray(real + 1j * imag if self.dtype.kind == "c" else real, self.dtype)

    def array(self, shape):
        """A third of the real numbers are zeros, ones, infinities and NaN."""
        x = self.finite(shape)
        if self.dtype.kind != "f":
            return x
        special = self.rng.choice(SPECIAL, shape)
        return np.where(self.rng.random(shape) < 1 / 3, special, x).astype(self.dtype)

    def operands(self, count):
        """Of one shape, but for some scalars, as elementwise primitives allow."""
        shape = self.choice((), (40,), (3, 20))
        return [self.array(self.choice(shape, shape, ()) if i else shape) for i in range(count)]


def elementwise(fun, count, dtypes):
    return dtypes, lambda draw: (fun, *draw.operands(count))


def add_any(x, y):
    return jax.vjp(lambda v: (v, v), x)[1]((x, y))


def same_shape(fun):
    return lambda draw: (fun, draw.array(shape := draw.shape()), draw.array(shape))


def division(fun):
    def case(draw):
        x, y = draw.operands(2)
        return fun, x, y if draw.dtype.kind in "fc" else np.where(y == 0, 1, y)  # else undefined

    return case


def clamp(draw):
    x, low, high = draw.operands(3)
    return lax.clamp, low, x, high


def power(draw):
    x, y = draw.operands(2)
    return lax.pow, x, draw.choice(y, draw.rng.integers(-3, 4, x.shape, np.int32))


def integer_pow(draw):
    y = draw.choice(2, 3, 5) if draw.dtype.kind in "iu" else draw.choice(-3, -1, 2, 5)
    return functools.partial(lax.integer_pow, y=y), *draw.operands(1)


def shift(draw):
    places = draw.rng.integers(8 * draw.dtype.itemsize + 3, size=40).astype(draw.dtype)
    return lax.shift_right_logical, draw.array((40,)), places


def select_n(draw):
    shape, count = draw.shape(), draw.choice(2, 2, 3)
    which = draw.rng.integers(count, size=draw.choice(shape, ()))
    which = np.asarray(which, bool if count == 2 else np.int32)
    return lax.select_n, which, *(draw.array(shape) for _ in range(count))


def convert(draw):
    targets = REAL + COMPLEX if draw.dtype.kind == "c" else EVERY
    dtype = np.dtype(draw.choice(*(x for x in targets if x != draw.dtype)))
    # A float outside an integer's range has no defined result.
    x = draw.finite((40,)) if dtype.kind in "iu" else draw.array((40,))
    return lambda x: lax.convert_element_type(x, dtype), abs(x) if dtype.kind == "u" else x


def reduce_precision(draw):
    bits = draw.choice((8, 23), (5, 10), (8, 7))
    return lambda x: lax.reduce_precision(x, *bits), draw.array((40,))


def broadcast_in_dim(draw):
    shape = draw.shape(least_rank=1)
    axes = sorted(draw.axes(len(shape), draw.below(len(shape))))
    x = draw.array(tuple(draw.choice(1, shape[axis]) for axis in axes))
    return lambda x: lax.broadcast_in_dim(x, shape, axes), x


def reshape(draw):
    x = draw.array(draw.shape(least_rank=2))
    order = draw.choice(None, draw.axes(x.ndim, x.ndim))
    return lambda x: lax.reshape(x, (1, 1, x.shape[-1], x.size // x.shape[-1]), order), x


def slice_(draw):
    x = draw.array(draw.shape(least_rank=1, shortest=2))
    starts = [1] + [draw.below(length) for length in x.shape[1:]]
    limits = [a + draw.below(b - a + 1) for a, b in zip(starts, x.shape, strict=True)]
    strides = draw.choice(None, [draw.choice(1, 2) for _ in starts])
    return lambda x: lax.slice(x, starts, limits, strides), x


def dynamic_slice(draw):
    x = draw.array(draw.shape(least_rank=1, shortest=2))
    sizes = [1 + draw.below(length - 1) for length in x.shape]
    starts = [np.int32(draw.below(8) - 2) for _ in sizes]
    return lambda x, *at: lax.dynamic_slice(x, at, sizes, allow_negative_indices=False), x, *starts


def split(draw):
    x = draw.array(draw.shape(least_rank=1))
    axis = draw.below(x.ndim)
    sizes = draw.rng.multinomial(x.shape[axis], [1 / 3] * 3).tolist()
    return lambda x: lax.split(x, sizes, axis), x


def pad(draw):
    x = draw.array(draw.shape(least_rank=1, shortest=0))
    config = list(map(tuple, draw.rng.integers(3, size=(x.ndim, 3)).tolist()))
    return lambda x, fill: lax.pad(x, fill, config), x, draw.array(())


def iota(draw):
    shape = draw.shape(least_rank=1)
    axis = draw.below(len(shape))
    return (lambda: lax.broadcasted_iota(draw.dtype, shape, axis),)


def joining(fun):
    def case(draw):
        shape = draw.shape(least_rank=1)
        axis = draw.below(len(shape))
        return lambda *parts: fun(parts, axis), *(draw.array(shape) for _ in range(3))

    return case


def along_an_axis(fun):
    def case(draw):
        x = draw.array(draw.shape(least_rank=1))
        axis = draw.below(x.ndim)
        return lambda x: fun(x, axis), x

    return case


def squeeze(draw):
    shape = draw.shape()
    axes = draw.axes(len(shape) + 2, draw.choice(1, 2))
    return lambda x: lax.squeeze(x, axes), np.expand_dims(draw.array((*shape, 1)), axes)


def transpose(draw):
    x = draw.array(draw.shape(least_rank=2))
    order = np.roll(range(x.ndim), 1 + draw.below(x.ndim - 1)).tolist()
    return lambda x: lax.transpose(x, order), x


def reduction(fun):
    def case(draw):
        x = draw.array(draw.shape(least_rank=1, shortest=0))
        axes = draw.axes(x.ndim, 1 + draw.below(x.ndim))
        return lambda x: fun(x, axes), x

    return case


def dot_general(draw):
    left, right = list(draw.shape(least_rank=1)), list(draw.shape(least_rank=1))
    count = draw.choice(1, draw.below(min(len(left), len(right)) + 1))
    summed = draw.axes(len(left), count), draw.axes(len(right), count)
    for i, j in zip(*summed, strict=True):
        right[j] = left[i]
    x, y = draw.finite(tuple(left)), draw.finite(tuple(right))
    return lambda x, y: lax.dot_general(x, y, (summed, ((), ()))), x, y


def platform_index(draw):
    names = draw.choice(["cpu"], ["tpu"], ["tpu", "cpu"], ["cuda", "tpu"])
    branches = {name: functools.partial(int, i) for i, name in enumerate(names)}
    return (lambda: lax.platform_dependent(**branches, default=lambda: 9),)


def eigh(draw):
    size, lower = draw.choice(1, 3, 5), draw.choice(False, True)
    x = draw.finite((size, size))
    np.fill_diagonal(x, x.diagonal().real)
    return lambda x: lax.linalg.eigh(x, lower=lower, symmetrize_input=False), x


def qr_or_svd(fun):
    def case(draw):
        x = draw.finite(draw.choice((4, 4), (5, 3), (3, 5)))
        return functools.partial(fun, full_matrices=draw.choice(False, True)), x

    return case


CASES = {
    "abs": elementwise(lax.abs, 1, (*REAL, *COMPLEX, "int32")),
    "add": elementwise(lax.add, 2, NUMBERS),
    "add_any": (REAL + COMPLEX, same_shape(add_any)),
    "and": elementwise(lax.bitwise_and, 2, BITS),
    "argmax": (ORDERED, along_an_axis(lambda x, axis: lax.argmax(x, axis, np.int32))),
    "argmin": (ORDERED, along_an_axis(lambda x, axis: lax.argmin(x, axis, np.int64))),
    "broadcast_in_dim": (EVERY, broadcast_in_dim),
    "clamp": (ORDERED, clamp),
    "complex": (REAL, same_shape(lax.complex)),
    "concatenate": (EVERY, joining(lax.concatenate)),
    "conj": elementwise(lax.conj, 1, COMPLEX),
    "convert_element_type": (EVERY, convert),
    "copy": elementwise(jnp.copy, 1, EVERY),
    "div": (NUMBERS, division(lax.div)),
    "dot_general": (NUMBERS, dot_general),
    "dynamic_slice": (EVERY, dynamic_slice),
    "eigh": (REAL + COMPLEX, eigh),
    "eq": elementwise(lax.eq, 2, EVERY),
    "exp": elementwise(lax.exp, 1, REAL + COMPLEX),
    "ge": elementwise(lax.ge, 2, ORDERED),
    "gt": elementwise(lax.gt, 2, ORDERED),
    "imag": elementwise(lax.imag, 1, COMPLEX),
    "integer_pow": (NUMBERS, integer_pow),
    "iota": (ORDERED, iota),
    "is_finite": elementwise(lax.is_finite, 1, REAL),
    "le": elementwise(lax.le, 2, ORDERED),
    "log": elementwise(lax.log, 1, REAL + COMPLEX),
    "lt": elementwise(lax.lt, 2, ORDERED),
    "max": elementwise(lax.max, 2, (*ORDERED, "bool")),
    "min": elementwise(lax.min, 2, (*ORDERED, "bool")),
    "mul": elementwise(lax.mul, 2, NUMBERS),
    "ne": elementwise(lax.ne, 2, EVERY),
    "neg": elementwise(lax.neg, 1, NUMBERS),
    "not": elementwise(lax.bitwise_not, 1, BITS),
    "or": elementwise(lax.bitwise_or, 2, BITS),
    "pad": (EVERY, pad),
    "platform_index": (("int32",), platform_index),
    "pow": (REAL, power),
    "qr": (REAL + COMPLEX, qr_or_svd(lax.linalg.qr)),
    "real": elementwise(lax.real, 1, COMPLEX),
    "reduce_and": (BITS, reduction(lax.reduce_and)),
    "reduce_max": ((*ORDERED, "bool"), reduction(lax.reduce_max)),
    "reduce_min": ((*ORDERED, "bool"), reduction(lax.reduce_min)),
    "reduce_or": (BITS, reduction(lax.reduce_or)),
    "reduce_precision": (REAL, reduce_precision),
    "reduce_sum": (NUMBERS, reduction(lax.reduce_sum)),
    "rem": (ORDERED, division(lax.rem)),
    "reshape": (EVERY, reshape),
    "select_n": (EVERY, select_n),
    "shift_right_logical": (WHOLE, shift),
    "sign": elementwise(lax.sign, 1, NUMBERS),
    "slice": (EVERY, slice_),
    "split": (EVERY, split),
    "sqrt": elementwise(lax.sqrt, 1, REAL + COMPLEX),
    "square": elementwise(lax.square, 1, NUMBERS),
    "squeeze": (EVERY, squeeze),
    "stack": (EVERY, joining(jnp.stack)),
    "stop_gradient": elementwise(lax.stop_gradient, 1, REAL + COMPLEX),
    "sub": elementwise(lax.sub, 2, NUMBERS),
    "svd": (REAL + COMPLEX, qr_or_svd(lax.linalg.svd)),
    "transpose": (EVERY, transpose),
    "unstack": (EVERY, along_an_axis(lambda x, axis: jnp.unstack(x, axis=axis))),
    "xor": elementwise(lax.bitwise_xor, 2, BITS),
}


def equation_of(name, fun, *operands):
    jaxpr = jax.make_jaxpr(fun)(*operands).jaxpr
    (equation,) = [x for x in all_equations(jaxpr) if x.primitive.name == name]
    return equation


def by_lax(equations, operands):
    def bind_all(operands):
        return [x.primitive.bind(*y, **x.params) for x, y in zip(equations, operands, strict=True)]

    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(bind_all, compiler_options=dict(QUICK_TO_COMPILE))(operands))


def test_every_rule_has_a_case():
    assert CASES.keys() == {*in_numpy._ELEMENTWISE, *in_numpy._RULES}


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("name", CASES)
@jax.enable_x64(True)
@np.errstate(all="ignore")
def test_a_rule_gives_what_lax_gives(name):
    dtypes, case = CASES[name]
    seeds = range(max(DRAWS, len(dtypes)))
    drawn = [case(Draw([seed, *name.encode()], dtypes[seed % len(dtypes)])) for seed in seeds]
    equations = [equation_of(name, *x) for x in drawn]
    operands = [[np.asarray(x)[()] for x in some] for _, *some in drawn]

    for equation, some, expected in zip(
        equations, operands, by_lax(equations, operands), strict=True
    ):
        found = in_numpy.in_numpy(equation)(*some)
        if not equation.primitive.multiple_results:
            found, expected = [found], [expected]
        for ours, theirs in zip(found, expected, strict=True):
            if theirs.dtype.kind in "biu":
                assert_array_equal(ours, theirs, strict=True)
                continue
            assert ours.dtype == theirs.dtype
            if name in ("eigh", "qr", "svd"):
                ours, theirs = (what_is_unique(x, min(some[0].shape)) for x in (ours, theirs))
            rounding = 200 * np.finfo(theirs.dtype).eps
            can_cancel = name in ("eigh", "qr", "svd", "dot_general", "reduce_sum", "log")
            assert_allclose(ours, theirs, rounding, 5 * rounding * can_cancel, strict=True)


def what_is_unique(factor, rank):
    """A factor without its signs, and with zeros for the vectors that only complete a basis."""
    unique = np.zeros_like(abs(factor))
    corner = (slice(rank),) * factor.ndim
    unique[corner] = abs(factor[corner])
    return unique


@pytest.mark.parametrize("name", ["eigh", "qr", "svd"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_gives_nan_and_no_error(name, bad):
    matrix = np.float32([[1, bad], [bad, 2]])
    factors = in_numpy.in_numpy(equation_of(name, getattr(lax.linalg, name), matrix))(matrix)
    assert all(np.isnan(x).all() for x in factors)


UNCOVERED = {
    "pad": lambda x: lax.pad(x, 0.0, [(-1, 0, 0)] * 3),
    "dot_general": lambda x: x @ x,
    "reduce_precision": lambda x: lax.reduce_precision(x, 4, 9),
    "eigh": lax.linalg.eigh,
    "qr": lambda x: lax.linalg.qr(x[0], pivoting=True),
    "svd": lambda x: lax.linalg.svd(x[0], compute_uv=False),
    "exp": lambda x: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST),
    "sort": jnp.sort,
}


@pytest.mark.parametrize("name", UNCOVERED)
def test_what_no_rule_covers_is_left_to_xla(name):
    assert in_numpy.in_numpy(equation_of(name, UNCOVERED[name], jnp.ones((2, 2, 2)))) is None
