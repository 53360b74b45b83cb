"""Translate a jaxpr into a Python function, whose outlined calls are executables of their own.

`hosting` says why, and is the way in. The function keeps no equation, since one could hold on to
the caller's arrays for as long as the function is cached.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgd._core.trees import Array, PyTree, is_key
from jaxgd._jax import launch, widening
from jaxgd._jax.callback_errors import is_callback_error
from jaxgd._jax.callbacks import callbacks_of
from jaxgd._jax.fingerprint import Reading
from jaxgd._jax.in_numpy import in_numpy
from jaxgd._jax.jaxprs import (
    Atom,
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    ShapedArray,
    Var,
    array_type,
    bodies_of,
    without_constants,
)
from jaxgd._jax.rewriting import jaxpr_of
from jaxgd._jax.staging import Program, Staged
from jaxgd._jax.xla_options import XlaOptions

LARGEST_IN_NUMPY = 2**17  # elements; a whole Hessian of 256 parameters has half as many
LARGEST_FOLDED = 16  # elements of a result that is computed once, if its operands are constants
OUTLINED_NAME = "jaxgd_outlined"  # of the `jit` that marks an outlined call

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_HIGHER_ORDER = {"cond", "while", "scan", "in_float64", *_CALLS}

Function = Callable[..., Sequence[Array]]  # from a flat list of arrays to another


class Listener(NamedTuple):
    """What a running program reports to. `launch_hosted` documents both."""

    after_each_call: Callable[[], None]
    on_error: Callable[[Exception], None] | None


_listener: contextvars.ContextVar[Listener] = contextvars.ContextVar("listener")


@contextlib.contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """The context in which a translated function must be called."""
    token = _listener.set(listener)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _listener.reset(token)


def translate(closed: ClosedJaxpr, options: XlaOptions) -> Function:
    """`closed` as a Python function. Another core starts compiling its pieces with `options`."""
    count = len(closed.in_avals)
    builder = _Builder(count, options)
    results = builder.add_jaxpr(closed, range(count))
    instructions, other_registers = builder.instructions, builder.registers[count:]

    def execute(*inputs: Array) -> list[Array]:
        registers: list[PyTree] = [*inputs, *other_registers]
        read = registers.__getitem__
        for compute, operands, written in instructions:
            registers[written] = compute(*map(read, operands))
        return list(map(read, results))

    return execute


class _Instruction(NamedTuple):
    compute: Callable[..., PyTree]
    operands: list[int]  # the registers that it reads
    written: int | slice  # the register of its result, or those of its list of results


class _Builder:
    """Turns equations into instructions on a list of registers, which begins with the inputs."""

    def __init__(self, inputs: int, options: XlaOptions) -> None:
        self.registers: list[Array | None] = [None] * inputs  # `None` unless it holds a constant
        self.instructions: list[_Instruction] = []
        self._numpy_register: dict[int, int] = {}  # for a register, one with its value as NumPy's
        self._options = options

    def add_jaxpr(self, closed: ClosedJaxpr, inputs: Iterable[int]) -> list[int]:
        """Add the instructions of a call of `closed`, and return the registers of its results."""
        jaxpr = closed.jaxpr
        registers = dict(zip(jaxpr.invars, inputs, strict=True))
        registers.update(zip(jaxpr.constvars, map(self._constant, closed.consts), strict=True))

        def read(atom: Atom) -> int:
            if isinstance(atom, Literal):
                return self._constant(np.array(atom.val, array_type(atom).dtype))
            return registers[atom]

        for equations, read_later in _cut_at_outlined_calls(closed):
            if _holds_outlined(equations[0]) or all(map(_suits_numpy, equations)):
                for equation in equations:
                    written = self._add_equation(equation, list(map(read, equation.invars)))
                    registers.update(zip(equation.outvars, written, strict=True))
            else:
                outputs = [x for equation in equations for x in equation.outvars if x in read_later]
                piece = jaxpr_of(equations, outputs)
                compute = _compiled(ClosedJaxpr(piece, []), self._options)
                written = self._add(compute, list(map(read, piece.invars)), len(outputs))
                registers.update(zip(outputs, written, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add_equation(self, equation: JaxprEqn, operands: list[int]) -> Sequence[int]:
        name, count = equation.primitive.name, len(equation.outvars)
        if name in _CALLS and not _is_outlined(equation):
            return self.add_jaxpr(equation.params[_CALLS[name]], operands)
        if (rule := in_numpy(equation)) is None:
            return self._add(_higher_order(equation, self._options), operands, count)
        operands = list(map(self._in_numpy, operands))
        gives_list = equation.primitive.multiple_results
        known = [self.registers[operand] for operand in operands]
        is_small = not gives_list and array_type(equation.outvars[0]).size <= LARGEST_FOLDED
        if is_small and all(x is not None for x in known):
            return [self._constant(rule(*known))]
        written = self._add(rule, operands, count if gives_list else None)
        self._numpy_register.update(zip(written, written, strict=True))
        return written

    def _add(self, compute: Callable[..., PyTree], operands: list[int], count: int | None) -> range:
        """Add an instruction that gives a list of `count` values, or with `None` a bare value."""
        first = len(self.registers)
        self.registers += [None] * (1 if count is None else count)
        written = first if count is None else slice(first, first + count)
        self.instructions.append(_Instruction(compute, operands, written))
        return range(first, len(self.registers))

    def _constant(self, value: Array) -> int:
        register = len(self.registers)
        self.registers.append(np.array(value)[()])
        self._numpy_register[register] = register
        return register

    def _in_numpy(self, register: int) -> int:
        """A register with the same value as NumPy's. Each is fetched from the device only once."""
        if register not in self._numpy_register:
            self._numpy_register[register] = self._add(_fetch, [register], None)[0]
        return self._numpy_register[register]


def _fetch(x: Array) -> Array:
    return x if isinstance(x, np.ndarray | np.generic) else np.array(x)[()]


class _Stretch(NamedTuple):
    """One equation that holds an outlined call, or all those between two such equations."""

    equations: list[JaxprEqn]
    read_later: set[Var]


def _cut_at_outlined_calls(closed: ClosedJaxpr) -> list[_Stretch]:
    """The equations in stretches, without those that have no effect and no used result."""
    stretches: list[_Stretch] = []
    needed = {x for x in closed.jaxpr.outvars if not isinstance(x, Literal)}
    next_stands_alone = True
    for equation in reversed(closed.jaxpr.eqns):
        if not (equation.effects or needed.intersection(equation.outvars)):
            continue
        stands_alone = _holds_outlined(equation)
        if stands_alone or next_stands_alone:
            stretches.append(_Stretch([], set(needed)))
        stretches[-1].equations.insert(0, equation)
        needed.update(x for x in equation.invars if not isinstance(x, Literal))
        next_stands_alone = stands_alone
    return stretches[::-1]


def _inner_equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    return (inner for body in bodies_of(equation) for inner in body.eqns)


def _is_outlined(equation: JaxprEqn) -> bool:
    """Whether it is a marked call with no other inside it, since only the innermost count."""
    is_marked = equation.primitive.name == "jit" and equation.params["name"] == OUTLINED_NAME
    return is_marked and not any(map(_holds_outlined, _inner_equations(equation)))


def _holds_outlined(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "jit" and equation.params["name"] == OUTLINED_NAME:
        return True
    is_higher_order = equation.primitive.name in _HIGHER_ORDER
    return is_higher_order and any(map(_holds_outlined, _inner_equations(equation)))


def _suits_numpy(equation: JaxprEqn) -> bool:
    """Whether NumPy has a rule for the equation, and its arrays are small."""
    for x in map(array_type, (*equation.invars, *equation.outvars)):
        if x.size > LARGEST_IN_NUMPY or not isinstance(x.dtype, np.dtype):
            return False
    if equation.primitive.name in _HIGHER_ORDER:
        return all(map(_suits_numpy, _inner_equations(equation)))
    return in_numpy(equation) is not None


def _compiled(closed: ClosedJaxpr, options: XlaOptions) -> Function:
    """`closed` as one executable, which equal jaxprs share."""
    jaxpr, constants = closed.jaxpr, tuple(x if is_key(x) else np.array(x) for x in closed.consts)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(array_type, jaxpr.invars)]
    # An executable would copy an input that it hands on, such as the data among a pullback's parts.
    input_places = {x: place for place, x in enumerate(jaxpr.invars)}
    computed: list[Atom] = []
    places = []  # of the results, among the inputs followed by the executable's outputs
    for atom in jaxpr.outvars:
        if not isinstance(atom, Literal) and atom in input_places:
            places.append(input_places[atom])
        else:
            places.append(len(types) + len(computed))
            computed.append(atom)
    code = without_constants(ClosedJaxpr(jaxpr_of(jaxpr.eqns, computed, like=jaxpr), constants))
    program = Program(code, [0] * len(computed), Reading(code).fingerprint, callbacks_of(code))
    executable = launch.compile_ahead(
        _evaluate, Staged(constants, program), types, cpu_options=options
    )

    def compute(*inputs: Array) -> list[Array]:
        values = [*inputs, *jax.block_until_ready(executable(*constants, *inputs))]
        _listener.get().after_each_call()
        return [values[place] for place in places]

    return compute


def _evaluate(piece: Staged, inputs: list[jax.Array]) -> PyTree:
    return piece(inputs)


def _higher_order(equation: JaxprEqn, options: XlaOptions) -> Function:
    """An outlined call, or a branch, a loop or a widened part that Python is to run."""
    name, params = equation.primitive.name, equation.params
    if _is_outlined(equation):
        types = list(map(array_type, equation.outvars))
        return _nan_on_error(_compiled(params["jaxpr"], options), types)
    if name == "cond":
        branches = [translate(branch, options) for branch in params["branches"]]
        return lambda index, *operands: branches[int(index)](*operands)
    if name == "while":
        return _while(equation, options)
    if name == "scan":
        return _scan(equation, options)
    return _widened(equation, options)


def _nan_on_error(compute: Function, types: list[ShapedArray]) -> Function:
    """`compute`, which gives NaN if a callback raises and the listener takes the error."""

    def guarded(*inputs: Array) -> Sequence[Array]:
        listener = _listener.get()
        try:
            return compute(*inputs)
        except Exception as error:
            if listener.on_error is None or not is_callback_error(error):
                raise
            listener.on_error(error)
        listener.after_each_call()
        return [_nan_or_zeros(x.shape, x.dtype) for x in types]

    return guarded


def _nan_or_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.full(shape, np.nan, dtype)[()]
    if isinstance(dtype, np.dtype):
        return np.zeros(shape, dtype)[()]
    return jnp.zeros(shape, dtype)  # of PRNG keys


def _widened(equation: JaxprEqn, options: XlaOptions) -> Function:
    with jax.enable_x64(True):
        compute = translate(widening.widened_jaxpr(equation.params["jaxpr"]), options)

    def in_float64(*inputs: Array) -> Sequence[Array]:
        with jax.enable_x64(True):
            return compute(*inputs)

    return in_float64


def _while(equation: JaxprEqn, options: XlaOptions) -> Function:
    condition = translate(equation.params["cond_jaxpr"], options)
    body = translate(equation.params["body_jaxpr"], options)
    body_start = equation.params["cond_nconsts"]
    carry_start = body_start + equation.params["body_nconsts"]

    def loop(*inputs: Array) -> Sequence[Array]:
        for_condition, for_body = inputs[:body_start], inputs[body_start:carry_start]
        carry: Sequence[Array] = inputs[carry_start:]
        while condition(*for_condition, *carry)[0]:
            carry = body(*for_body, *carry)
        return carry

    return loop


def _scan(equation: JaxprEqn, options: XlaOptions) -> Function:
    # JAX's releases describe the three kinds of operand differently, but their ranks tell.
    def count_unsliced(outside: Sequence[Atom], inside: Sequence[Atom]) -> int:
        pairs = zip(outside, inside, strict=True)
        return sum(array_type(a).ndim == array_type(b).ndim for a, b in pairs)

    closed = equation.params["jaxpr"]
    body = translate(closed, options)
    carried = count_unsliced(equation.outvars, closed.jaxpr.outvars)
    fixed = count_unsliced(equation.invars, closed.jaxpr.invars) - carried
    turns = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]
    table_types = list(map(array_type, equation.outvars[carried:]))

    def loop(*inputs: Array) -> list[Array]:
        carry: Sequence[Array] = inputs[fixed : fixed + carried]
        scanned = list(map(np.asarray, inputs[fixed + carried :]))
        tables = [np.empty(x.shape, x.dtype) for x in table_types]
        for turn in turns:
            outputs = body(*inputs[:fixed], *carry, *(x[turn] for x in scanned))
            carry = outputs[:carried]
            for table, row in zip(tables, outputs[carried:], strict=True):
                table[turn] = row
        return [*carry, *tables]

    return loop
