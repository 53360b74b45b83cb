"""Tell whether a rule's update of some rows of a table is the same without the other rows.

The update is traced for the whole tables and for a few rows of each, and the two jaxprs are read
side by side. An axis of rows is one whose length differs between them. Unlike a numerical test,
this needs no compilation, and is not fooled by a rate of zero or a limit that is not yet reached.
"""

import enum
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxgd._core.trees import PyTree
from jaxgd._jax.jaxprs import Atom, Jaxpr, JaxprEqn, Literal, array_type, bodies_of

_CALLS = ("jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call", "cond")
_TOTALS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
_ALONG_AN_AXIS = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort", "rev")
_KEEP_ZERO = frozenset(
    """
    abs add add_any broadcast_in_dim conj convert_element_type copy imag max min neg real
    reduce_sum reshape sharding_constraint sign sqrt square squeeze sub transpose
    """.split()  # noqa: SIM905
)

DEPENDS_ON_LENGTH = "depends on the number of rows, as a mean or a mask chosen by size does"


class MixesRowsError(Exception):
    """An update needs the rows that were not read. The message says how, after "the rule"."""


class _Unread(enum.IntEnum):
    """What an array holds in the rows whose gradient is zero."""

    ZERO = 0
    CONSTANT = 1
    ANYTHING = 2


def check_by_rows(
    update: Callable[[PyTree, PyTree], PyTree],
    whole: tuple[PyTree, PyTree],
    few: tuple[PyTree, PyTree],
) -> None:
    """Raise `MixesRowsError` unless `update(grad, held)` treats each row by itself.

    `held` is the parameters and the rule's state. `whole` and `few` have the shapes of both
    arguments. A total over the gradient is allowed, since rows that were not read add nothing.
    """
    large = jax.make_jaxpr(lambda *x: update(*x))(*whole).jaxpr
    try:
        small = jax.make_jaxpr(lambda *x: update(*x))(*few).jaxpr
    except (TypeError, ValueError) as error:
        raise MixesRowsError(DEPENDS_ON_LENGTH) from error
    grads, held = (len(jax.tree.leaves(x)) for x in few)
    _follow(large, small, [_Unread.ZERO] * grads + [_Unread.ANYTHING] * held)


def _follow(large: Jaxpr, small: Jaxpr, inputs: Sequence[_Unread]) -> list[_Unread]:
    if [x.primitive for x in large.eqns] != [x.primitive for x in small.eqns]:
        raise MixesRowsError(DEPENDS_ON_LENGTH)
    known = dict(zip(large.invars, inputs, strict=True))

    def unread(atom: Atom, other: Atom) -> _Unread:
        if isinstance(atom, Literal):
            if not (isinstance(other, Literal) and _are_equal(atom.val, other.val)):
                raise MixesRowsError(DEPENDS_ON_LENGTH)
            return _Unread.CONSTANT if np.any(atom.val) else _Unread.ZERO
        return known.get(atom, _Unread.CONSTANT) if _row_axes(atom, other) else _Unread.CONSTANT

    for a, b in zip(large.eqns, small.eqns, strict=True):
        operands = list(map(unread, a.invars, b.invars))
        if any(map(_row_axes, (*a.invars, *a.outvars), (*b.invars, *b.outvars))):
            known.update(zip(a.outvars, _results(a, b, operands), strict=True))
    return list(map(unread, large.outvars, small.outvars))


def _results(large: JaxprEqn, small: JaxprEqn, operands: list[_Unread]) -> list[_Unread]:
    """What the results of an equation on rows hold. Raises if it mixes those rows."""
    name = large.primitive.name
    if name in _CALLS:
        inputs = operands[1:] if name == "cond" else operands
        pairs = zip(bodies_of(large), bodies_of(small), strict=True)
        return [max(x) for x in zip(*(_follow(a, b, inputs) for a, b in pairs), strict=True)]
    result = _result_of(large, operands)
    is_total = name in _TOTALS or (name == "dot_general" and not array_type(large.outvars[0]).ndim)
    if not _keeps_rows(large, small):
        if not is_total:
            raise MixesRowsError(f"mixes the rows (in `{name}`), as Muon and Shampoo do")
        if result is _Unread.ANYTHING:
            raise MixesRowsError(
                "takes a norm or a total over all rows of the parameters or of its state, as LAMB "
                "does, or clipping that comes after momentum and not before"
            )
    return [result] * len(large.outvars)


def _result_of(equation: JaxprEqn, operands: list[_Unread]) -> _Unread:
    name = equation.primitive.name
    factors = {"mul": operands, "dot_general": operands, "div": operands[:1]}.get(name, ())
    if _Unread.ZERO in factors:
        return _Unread.ZERO
    if name in _KEEP_ZERO or (name == "integer_pow" and equation.params["y"] > 0):
        return max(operands)
    if name == "select_n" and max(operands[1:]) is _Unread.ZERO:
        return _Unread.ZERO
    return max([_Unread.CONSTANT, *operands])


def _keeps_rows(large: JaxprEqn, small: JaxprEqn) -> bool:
    """Whether each row of an equation's results comes from the same row of its operands."""
    name, params = large.primitive.name, large.params
    if name in ("scan", "while", "iota"):
        return False
    if name in _ALONG_AN_AXIS:
        axes = params.get("dimensions", (params.get("axis", params.get("dimension")),))
        return not set(axes) & set(_row_axes(large.invars[0], small.invars[0]))
    # A slice, a padding or a join along the rows changes the ratio of the two lengths.
    ratios = {x for x in map(_ratios, large.invars, small.invars) if x}
    results = map(_ratios, large.outvars, small.outvars)
    return all(len(x) == 1 and (not ratios or x in ratios) for x in results)


def _row_axes(large: Atom, small: Atom) -> list[int]:
    a, b = getattr(large.aval, "shape", ()), getattr(small.aval, "shape", ())
    if len(a) != len(b):
        raise MixesRowsError(DEPENDS_ON_LENGTH)
    return [axis for axis in range(len(a)) if a[axis] != b[axis]]


def _ratios(large: Atom, small: Atom) -> tuple[float, ...]:
    axes = _row_axes(large, small)
    return tuple(array_type(small).shape[i] / max(1, array_type(large).shape[i]) for i in axes)


def _are_equal(a: object, b: object) -> bool:
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()
