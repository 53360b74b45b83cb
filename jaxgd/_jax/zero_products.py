"""Take 0 * inf and 0 / 0 for 0 in a derivative, where JAX gives NaN beside a finite value.

The chain rule multiplies the slopes of each operation. In `1 / (1 + exp(z))` at z = 1000, or in
`(t / k) ** 0.6` at t = 0, one slope is infinite and another is zero, and the function is level.
So it is in the branch of a `where` that is not taken.

The slope of a quotient q = a / b is (da - q * db) / b. Just before b overflows, db does, and makes
infinity of a slope that has all but underflowed. That counts as 0 too. All else is kept as it is.
"""

import enum
import weakref
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxgd._core.trees import PyTree
from jaxgd._jax.jaxprs import (
    Atom,
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    array_type,
    bodies_of,
)
from jaxgd._jax.rewriting import jaxpr_of, through_jaxpr
from jaxgd._jax.staging import Program, Staged

# At some point, each of these has a finite value and no finite slope.
_STEEP = {"sqrt", "cbrt", "pow", "asin", "acos", "acosh", "atan2"}
# These can make infinity or NaN of a finite number.
_UNBOUNDED = {"exp", "exp2", "expm1", "sinh", "cosh", "log", "log1p", "rsqrt", "atanh", "lgamma"}
# And these can make a finite number of it again.
_ABSORBING = {"exp", "expm1", "tanh", "logistic", "atan", "erf", "erfc"}
_ABSORBING |= {"select_n", "min", "max", "clamp", "reduce_min", "reduce_max"}


class _Reach(enum.IntEnum):
    """What the arguments can do to an intermediate value. Each includes those before it."""

    CONSTANT = 0
    FINITE = 1
    NOT_FINITE = 2
    NAN_SLOPE = 3


_known: weakref.WeakKeyDictionary[Program, bool] = weakref.WeakKeyDictionary()


def may_have_nan_slope(functions: PyTree) -> bool:
    """Whether any `Staged` in the tree can have a finite value with a derivative that is NaN.

    A custom derivative rule is trusted. Other functions need no `with_zero_products`.
    """
    nodes = jax.tree.leaves(functions, is_leaf=lambda x: isinstance(x, Staged))
    programs = [x.program for x in nodes if isinstance(x, Staged)]
    for program in programs:
        if program not in _known:
            jaxpr = program.jaxpr
            reach = _reach_of_outputs(jaxpr, [_Reach.FINITE] * len(jaxpr.invars))
            _known[program] = _Reach.NAN_SLOPE in reach
    return any(_known[program] for program in programs)


def with_zero_products(derivative: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`derivative`, in which a product or a quotient of zero is zero, whatever the other factor.

    The bodies of `while` loops and of custom derivative rules stay as they are.
    """
    return lambda *args: through_jaxpr(lambda: derivative(*args), _evaluate)


def _reach_of_outputs(jaxpr: Jaxpr, inputs: Sequence[_Reach]) -> list[_Reach]:
    reach = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Atom) -> _Reach:
        return _Reach.CONSTANT if isinstance(atom, Literal) else reach.get(atom, _Reach.CONSTANT)

    for equation in jaxpr.eqns:
        after = _reach_after(equation, list(map(read, equation.invars)))
        reach.update(dict.fromkeys(equation.outvars, after))
    return list(map(read, jaxpr.outvars))


def _reach_after(equation: JaxprEqn, inputs: list[_Reach]) -> _Reach:
    name, most = equation.primitive.name, max(inputs, default=_Reach.CONSTANT)
    if most in (_Reach.CONSTANT, _Reach.NAN_SLOPE) or name.startswith("custom_"):
        return most
    if name == "stop_gradient" or not any(map(_is_inexact, equation.outvars)):
        return _Reach.CONSTANT
    for body in bodies_of(equation):
        given = inputs if name == "jit" else [most] * len(body.invars)
        most = max([most, *_reach_of_outputs(body, given)])
    denominator = _Reach.CONSTANT
    if name == "div" or (name == "integer_pow" and equation.params["y"] < 0):
        denominator = inputs[-1]
    if name in _STEEP or denominator == _Reach.NOT_FINITE:
        return _Reach.NAN_SLOPE
    if name in _ABSORBING and most == _Reach.NOT_FINITE:
        return _Reach.NAN_SLOPE
    if name in _UNBOUNDED or denominator == _Reach.FINITE:
        return max(most, _Reach.NOT_FINITE)
    return most


def _is_inexact(variable: Var) -> bool:
    return jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.inexact)


def _evaluate(closed: ClosedJaxpr, *inputs: jax.Array) -> list[jax.Array]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))

    def read(atom: Atom) -> PyTree:
        return atom.val if isinstance(atom, Literal) else values[atom]

    slopes_of_quotients = _second_divisions(jaxpr)
    for equation in jaxpr.eqns:
        alone = jaxpr_of([_with_new_bodies(equation)], equation.outvars)
        outputs = jax.core.eval_jaxpr(alone, [], *map(read, alone.invars))
        if _is_product(equation):
            first, second = map(read, equation.invars)
            has_zero = first == 0
            if equation.primitive.name == "mul":
                has_zero |= second == 0
            outputs = [jnp.where(has_zero & jnp.isnan(x), jnp.zeros_like(x), x) for x in outputs]
        if id(equation) in slopes_of_quotients:
            (slope,), divisor = outputs, read(equation.invars[1])
            is_level = jnp.isinf(slope) & jnp.isinf(divisor * divisor)
            outputs = [jnp.where(is_level, jnp.zeros_like(slope), slope)]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [
        jnp.asarray(x.val, array_type(x).dtype) if isinstance(x, Literal) else values[x]
        for x in jaxpr.outvars
    ]


def _second_divisions(jaxpr: Jaxpr) -> set[int]:
    """The ids of the equations that divide by an array by which an earlier one has divided."""
    originals: dict[Var, Var] = {}  # of the copies that `vmap` broadcasts
    divisors, found = set(), set()
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name not in ("broadcast_in_dim", "div") or not equation.invars:
            continue
        if isinstance(operand := equation.invars[-1], Literal) or not _is_inexact(operand):
            continue
        original = originals.get(operand, operand)
        if name == "broadcast_in_dim":
            originals[equation.outvars[0]] = original
        elif original in divisors:
            found.add(id(equation))
        else:
            divisors.add(original)
    return found


def _is_product(equation: JaxprEqn) -> bool:
    """Whether it multiplies or divides two floating arrays, neither of them a plain number."""
    if equation.primitive.name not in ("mul", "div") or not _is_inexact(equation.outvars[0]):
        return False
    return not any(isinstance(x, Literal) and x.val != 0 for x in equation.invars)


def _with_new_bodies(equation: JaxprEqn) -> JaxprEqn:
    def rewritten(body: ClosedJaxpr) -> ClosedJaxpr:
        return jax.make_jaxpr(lambda *inputs: _evaluate(body, *inputs))(*body.in_avals)

    name, params = equation.primitive.name, equation.params
    if name in ("jit", "scan"):
        return equation.replace(params=params | {"jaxpr": rewritten(params["jaxpr"])})
    if name == "cond":
        return equation.replace(
            params=params | {"branches": tuple(map(rewritten, params["branches"]))}
        )
    return equation
