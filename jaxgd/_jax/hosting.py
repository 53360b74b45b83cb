"""Run a function of jaxgd's from the host, with the caller's code compiled apart from it.

XLA takes about 5 ms to compile a kernel, so a thousand small operations that run once or twice cost
a second, and a compiled loop cannot be interrupted. `launch_hosted` traces its function as `launch`
does, and then splits the jaxpr:

- A call marked with `outlined` becomes an executable. Equal calls share one, wherever they stand.
- A loop or a branch that holds such a call is run by Python.
- What lies between is computed by NumPy, or compiled if its arrays are large. It does not depend
  on the caller's code, so the next problem of that size finds it compiled.

Under a transformation `outlined` does nothing, so one implementation serves both.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params

from jaxgd._core import call
from jaxgd._core.trees import PyTree, is_key
from jaxgd._jax import launch, tracing, widening
from jaxgd._jax.callback_errors import is_callback_error, may_raise
from jaxgd._jax.fingerprint import Reading
from jaxgd._jax.in_numpy import in_numpy
from jaxgd._jax.rewriting import jaxpr_of
from jaxgd._jax.staging import Program, Staged

LARGEST_IN_NUMPY = 2**17  # elements; a whole Hessian of 256 parameters has half as many
_MARK = "jaxgd_outlined"
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vmap_call": "call"}

_Function = Callable[..., Sequence[Any]]
_Options = tuple[tuple[str, Any], ...]

_outlining = contextvars.ContextVar("outlining", default=False)
_calls_may_raise = contextvars.ContextVar("calls_may_raise", default=False)
_after_each_call: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar("observer")
_on_error: contextvars.ContextVar[Callable[[Exception], None] | None] = contextvars.ContextVar(
    "on_error"
)


def is_outlining() -> bool:
    """Whether `outlined` marks anything in the trace in progress."""
    return _outlining.get()


def outlined(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fun`, which calls the caller's code, as one piece of a hosted function."""

    def marked_if_hosted(*args: PyTree) -> PyTree:
        return always_outlined(fun)(*args) if is_outlining() else fun(*args)

    return marked_if_hosted


def always_outlined(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`outlined`, for a call in a function that is staged now, and may be hosted later."""

    def piece(*args: PyTree) -> PyTree:
        with _set(_outlining, False):
            return fun(*args)

    piece.__name__ = _MARK
    return jax.jit(piece)


def outlined_map(fun: Callable[[PyTree], PyTree], xs: PyTree) -> PyTree:
    """`lax.map` of a function with outlined calls, as one piece, which saves trips to the host.

    If the caller's code can raise, the calls stay apart, so that an error costs only its own row.
    """
    if _calls_may_raise.get():
        return jax.lax.map(fun, xs)
    return outlined(lambda xs: jax.lax.map(fun, xs))(xs)


def launch_hosted(
    fun: Callable[..., PyTree],
    *args: PyTree,
    cpu_options: _Options = (),
    observer: Callable[[], None] = lambda: None,
    on_error: Callable[[Exception], None] | None = None,
    **static: Any,
) -> PyTree:
    """Like `launch`, but small outputs are NumPy's, and an output may be one of the inputs.

    `observer` is called whenever the device has finished a piece, and may raise. With `on_error`,
    an outlined call in which a callback raises gives NaN, and the error goes to `on_error`.
    """
    plan = plan_hosted(fun, *args, cpu_options=cpu_options, **static)
    if plan is None:
        return launch.launch(fun, *args, cpu_options=cpu_options, **static)
    with _set(_after_each_call, observer), _set(_on_error, on_error), np.errstate(all="ignore"):
        return plan(*jax.tree.leaves(args))


def plan_hosted(
    fun: Callable[..., PyTree], *args: PyTree, cpu_options: _Options = (), **static: Hashable
) -> Callable[..., PyTree] | None:
    """Split `fun`, and have another core compile its pieces. `None` if it must stay whole.

    The pieces are compiled for the default device, so other placements are left to XLA.
    """

    def build() -> Callable[..., PyTree] | None:
        if not launch.on_default_device(args):
            return None
        structure: Any
        leaves, structure = jax.tree.flatten(args)
        with tracing.isolated(call.current()), np.errstate(all="ignore"):
            with _set(_outlining, True), _set(_calls_may_raise, may_raise(args)):
                closed, shape = jax.make_jaxpr(
                    lambda *leaves: fun(*structure.unflatten(leaves), **static), return_shape=True
                )(*leaves)
            if _names_devices(closed.jaxpr):
                return None
            compute, outputs = _translate(closed, cpu_options), jax.tree.structure(shape)
        return lambda *leaves: jax.tree.unflatten(outputs, compute(*leaves))

    if jax.config.jax_disable_jit:
        return None
    return launch.cached(build, fun, args, static, ("hosted", cpu_options))


def _translate(closed: Any, options: _Options) -> _Function:
    """A jaxpr as a Python function. It keeps no equation, which could hold the caller's arrays."""
    count = len(closed.in_avals)
    script = _Script(count, options)
    results = script.add_jaxpr(closed, range(count))
    steps, rest = script.steps, script.values[count:]

    def execute(*inputs: Any) -> list[Any]:
        values = [*inputs, *rest]
        read = values.__getitem__
        for compute, operands, written in steps:
            values[written] = compute(*map(read, operands))
        return list(map(read, results))

    return execute


class _Script:
    """Steps that read and write the slots of a list. The first slots are the inputs."""

    def __init__(self, inputs: int, options: _Options) -> None:
        self.values: list[Any] = [None] * inputs  # `None` unless it is a constant
        self.steps: list[tuple[Callable[..., Any], list[int], int | slice]] = []
        self._in_numpy: dict[int, int] = {}  # for a slot, one with its value as NumPy's
        self._options = options

    def add_jaxpr(self, closed: Any, inputs: Iterable[int]) -> list[int]:
        jaxpr = closed.jaxpr
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        slots.update(zip(jaxpr.constvars, map(self._constant, closed.consts), strict=True))

        def read(atom: Any) -> int:
            dtype = atom.aval.dtype
            is_literal = isinstance(atom, Literal)
            return self._constant(np.array(atom.val, dtype)) if is_literal else slots[atom]

        for group, needed_later in _groups(jaxpr):
            if _holds_outlined(group[0]) or all(map(_suits_numpy, group)):
                for equation in group:
                    written = self._add_equation(equation, list(map(read, equation.invars)))
                    slots.update(zip(equation.outvars, written, strict=True))
            else:
                outputs = [x for equation in group for x in equation.outvars if x in needed_later]
                piece = jaxpr_of(group, outputs)
                compute = _compiled(ClosedJaxpr(piece, []), self._options)
                written = self._add_step(compute, list(map(read, piece.invars)), len(outputs))
                slots.update(zip(outputs, written, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add_equation(self, equation: Any, operands: list[int]) -> Sequence[int]:
        name, count = equation.primitive.name, len(equation.outvars)
        if name in _CALLS and not _is_outlined(equation):
            return self.add_jaxpr(equation.params[_CALLS[name]], operands)
        if (rule := in_numpy(equation)) is None:
            return self._add_step(_higher_order(equation, self._options), operands, count)
        operands, many = list(map(self._fetched, operands)), equation.primitive.multiple_results
        known = [self.values[slot] for slot in operands]
        if not many and equation.outvars[0].aval.size <= 16 and all(x is not None for x in known):
            return [self._constant(rule(*known))]
        written = self._add_step(rule, operands, count if many else None)
        self._in_numpy.update(zip(written, written, strict=True))
        return written

    def _add_step(self, compute: Any, operands: list[int], count: int | None) -> range:
        """`compute` gives `count` values, or with `None` one that is not in a list."""
        first = len(self.values)
        self.values += [None] * (1 if count is None else count)
        self.steps.append(
            (compute, operands, first if count is None else slice(first, first + count))
        )
        return range(first, len(self.values))

    def _constant(self, value: Any) -> int:
        self.values.append(np.array(value)[()])
        slot = len(self.values) - 1
        return self._in_numpy.setdefault(slot, slot)

    def _fetched(self, slot: int) -> int:
        if slot not in self._in_numpy:
            self._in_numpy[slot] = self._add_step(_fetch, [slot], None)[0]
        return self._in_numpy[slot]


def _fetch(x: Any) -> Any:
    return x if isinstance(x, np.ndarray | np.generic) else np.array(x)[()]


def _groups(jaxpr: Any) -> list[tuple[list[Any], set[Any]]]:
    """The live equations, cut around each that holds a marked call; and what is read after each."""
    groups: list[tuple[list[Any], set[Any]]] = []
    needed = {x for x in jaxpr.outvars if not isinstance(x, Literal)}
    joins = False
    for equation in reversed(jaxpr.eqns):
        if not (equation.effects or needed.intersection(equation.outvars)):
            continue
        alone = _holds_outlined(equation)
        if alone or not joins:
            groups.append(([], set(needed)))
        groups[-1][0].insert(0, equation)
        needed.update(x for x in equation.invars if not isinstance(x, Literal))
        joins = not alone
    return groups[::-1]


def _inner_equations(equation: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(x.eqns for x in jaxprs_in_params(equation.params))


def _is_outlined(equation: Any) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == _MARK


def _holds_outlined(equation: Any) -> bool:
    if _is_outlined(equation):
        return True
    return _is_higher_order(equation) and any(map(_holds_outlined, _inner_equations(equation)))


def _is_higher_order(equation: Any) -> bool:
    return equation.primitive.name in {"cond", "while", "scan", "in_float64", *_CALLS}


def _suits_numpy(equation: Any) -> bool:
    for x in (*equation.invars, *equation.outvars):
        if x.aval.size > LARGEST_IN_NUMPY or not isinstance(x.aval.dtype, np.dtype):
            return False
    if _is_higher_order(equation):
        return all(map(_suits_numpy, _inner_equations(equation)))
    return in_numpy(equation) is not None


def _names_devices(jaxpr: Any) -> bool:
    """Whether the caller's code places arrays by itself, as `shard_map` does."""

    def is_placement(x: Any) -> bool:
        mesh = getattr(x, "mesh", x)
        if isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
            return not mesh.empty
        if type(x) is tuple:
            return any(map(is_placement, x))
        return isinstance(x, jax.sharding.Sharding | jax.Device)

    return any(
        any(map(is_placement, equation.params.values()))
        or any(map(_names_devices, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _compiled(closed: Any, options: _Options) -> _Function:
    jaxpr, constants = closed.jaxpr, tuple(x if is_key(x) else np.array(x) for x in closed.consts)
    types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in jaxpr.invars]
    # An executable would copy an input that it hands on, such as the data among a pullback's parts.
    sources: dict[Any, int] = {x: i for i, x in enumerate(jaxpr.invars)}
    made: list[Any] = []
    picks = []
    for atom in jaxpr.outvars:
        index = None if isinstance(atom, Literal) else sources.get(atom)
        picks.append(len(types) + len(made) if index is None else index)
        made += [atom] * (index is None)
    bare = ClosedJaxpr(jaxpr_of(jaxpr.eqns, made, like=jaxpr), [None] * len(constants)).jaxpr
    program = Program(bare, [0] * len(made), Reading(bare).fingerprint)
    executable = launch.compile_ahead(
        _evaluate, Staged(constants, program), types, cpu_options=options
    )

    def compute(*inputs: Any) -> list[Any]:
        outputs = jax.block_until_ready(executable(*constants, *inputs))
        _after_each_call.get()()
        return list(map([*inputs, *outputs].__getitem__, picks))

    return compute


def _nan_on_error(compute: _Function, equation: Any) -> _Function:
    """`compute`, with NaN for its floating outputs and 0 for the others if its error is taken."""
    types = [(x.aval.shape, x.aval.dtype) for x in equation.outvars]

    def guarded(*inputs: Any) -> Sequence[Any]:
        try:
            return compute(*inputs)
        except Exception as error:
            if (on_error := _on_error.get()) is None or not is_callback_error(error):
                raise
            on_error(error)
        _after_each_call.get()()
        return [_blank(shape, dtype) for shape, dtype in types]

    return guarded


def _blank(shape: tuple[int, ...], dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.full(shape, np.nan, dtype)[()]
    return np.zeros(shape, dtype)[()] if isinstance(dtype, np.dtype) else jnp.zeros(shape, dtype)


def _evaluate(piece: Staged, inputs: list[Any]) -> PyTree:
    return piece(inputs)


def _higher_order(equation: Any, options: _Options) -> _Function:
    name, params = equation.primitive.name, equation.params
    if _is_outlined(equation):
        return _nan_on_error(_compiled(params["jaxpr"], options), equation)
    if name == "cond":
        branches = [_translate(branch, options) for branch in params["branches"]]
        return lambda index, *operands: branches[int(index)](*operands)
    if name == "while":
        test, body = (_translate(params[x], options) for x in ("cond_jaxpr", "body_jaxpr"))
        return _while(test, body, params["cond_nconsts"], params["body_nconsts"])
    if name == "scan":
        return _scan(equation, _translate(params["jaxpr"], options))
    with jax.enable_x64(True):
        wide = _translate(widening.widened_jaxpr(params["jaxpr"]), options)

    def in_float64(*inputs: Any) -> Sequence[Any]:
        with jax.enable_x64(True):
            return wide(*inputs)

    return in_float64


def _while(test: _Function, body: _Function, for_test: int, for_body: int) -> _Function:
    def loop(*inputs: Any) -> Sequence[Any]:
        first, second = inputs[:for_test], inputs[for_test : for_test + for_body]
        carry: Sequence[Any] = inputs[for_test + for_body :]
        while test(*first, *carry)[0]:
            carry = body(*second, *carry)
        return carry

    return loop


def _scan(equation: Any, body: _Function) -> _Function:
    # JAX's releases describe the three kinds of operand differently, but their ranks tell.
    def count_whole(outside: Any, inside: Any) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outside, inside, strict=True))

    jaxpr = equation.params["jaxpr"]
    carried = count_whole(equation.outvars, jaxpr.out_avals)
    fixed = count_whole(equation.invars, jaxpr.in_avals) - carried
    turns = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]
    tables = [(x.aval.shape, x.aval.dtype) for x in equation.outvars[carried:]]

    def loop(*inputs: Any) -> list[Any]:
        carry: Sequence[Any] = inputs[fixed : fixed + carried]
        given = list(map(_fetch, inputs[fixed + carried :]))
        stacked = [np.empty(*table) for table in tables]
        for turn in turns:
            outputs = body(*inputs[:fixed], *carry, *(x[turn] for x in given))
            carry = outputs[:carried]
            for table, row in zip(stacked, outputs[carried:], strict=True):
                table[turn] = row
        return [*carry, *stacked]

    return loop


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
