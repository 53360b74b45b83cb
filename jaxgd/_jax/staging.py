"""Trace a caller's function afresh on each call, so that no captured value is ever stale."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import call, debugging, precision, rounding
from jaxgd._core.trees import PyTree, static
from jaxgd._jax.fingerprint import Fingerprint, content
from jaxgd._jax.tracing import Trace, trace

_CAPTURED = "an array that the function captures"


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The code of a traced function, without the arrays that it captured."""

    jaxpr: Any
    out_shape: PyTree
    fingerprint: Fingerprint
    in_structure: Any = None
    is_objective: bool = False  # its gradient can go wrong as well as its value
    python: Callable[..., PyTree] | None = None  # kept only under `jax.disable_jit`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """A function as a pytree whose leaves are the arrays that it captured.

    Call it with arguments of the shapes and dtypes that it was staged for. It can be
    differentiated and mapped like the original, with respect to the captured arrays too.
    """

    constants: tuple[Any, ...]
    program: Program = static()

    @property
    def out_shape(self) -> PyTree:
        return self.program.out_shape

    def __call__(self, *args: PyTree) -> PyTree:
        program, this = self.program, call.current()
        outputs = self._evaluate(*args)
        if this is not None and this.replays and program.fingerprint in this.replays:
            args, seen = program.in_structure.unflatten(jax.tree.leaves(args)), outputs
            if program.is_objective:
                seen = debugging.with_gradient(self._evaluate)(*jax.lax.stop_gradient(args))
            debugging.report(program.fingerprint, args, seen)
        return outputs

    def _evaluate(self, *args: PyTree) -> PyTree:
        program, leaves = self.program, jax.tree.leaves(args)
        if program.python is not None and jax.config.jax_disable_jit:
            given = program.in_structure.unflatten(map(jnp.asarray, leaves))
            outputs = jax.tree.leaves(program.python(*given))
        else:
            outputs = jax.core.eval_jaxpr(program.jaxpr, self.constants, *leaves)
        # An output that does not depend on the inputs comes back as a plain number.
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), map(jnp.asarray, outputs))


def stage(fun: Callable[..., PyTree], *examples: PyTree, derivatives: int = 0) -> Staged:
    """Trace `fun` for arguments like `examples` (arrays or `jax.ShapeDtypeStruct`s).

    `derivatives` is how many times compiled code will differentiate the result with respect to
    its first argument, so that custom derivative rules count in its fingerprint.
    """
    with call.begin(join=True) as this:
        if jax.config.jax_disable_jit and not precision.under_transformation():
            staged = _stage_uncompiled(fun, examples, derivatives, this)
        else:
            staged = _stage(fun, examples, derivatives, this)
        if any(this.debugs) and not precision.under_transformation():
            replay = debugging.with_gradient(fun) if staged.program.is_objective else fun
            this.replays[staged.program.fingerprint] = replay
        return staged


def _stage(
    fun: Callable[..., PyTree], examples: tuple[PyTree, ...], derivatives: int, this: call.Call
) -> Staged:
    traced = trace(fun, examples, this)
    if not precision.x64_enabled():
        _check_captured(traced, fun, examples)
    structure = jax.tree.structure(examples)
    parts = (traced.reading.fingerprint, structure, jax.tree.structure(traced.out_shape))
    is_objective = derivatives > 0 and jax.tree.leaves(traced.out_shape)[0].shape == ()
    program = Program(traced.jaxpr, traced.out_shape, Fingerprint(parts), structure, is_objective)
    if precision.under_transformation():
        return Staged(traced.constants, program)
    constants = tuple(_on_device(x, traced, this) for x in traced.constants)
    if derivatives and traced.reading.has_custom_derivative:
        was_afresh = this.traces_afresh
        rules = _derivative_fingerprints(Staged(constants, program), examples, derivatives, this)
        if this.traces_afresh != was_afresh:  # the jaxpr has kept an old trace of some rule
            return _stage(fun, examples, derivatives, this)
        program = dataclasses.replace(program, fingerprint=Fingerprint(parts + rules))
    return Staged(constants, program)


def _on_device(x: Any, traced: Trace, this: call.Call) -> Any:
    """A captured NumPy array is copied once in a call, however many programs use it."""
    if not isinstance(x, np.ndarray):
        return x
    original = traced.originals.get(id(x), x)
    if (key := (id(original), x.dtype)) not in this.captured:
        this.captured[key] = original, jax.device_put(np.array(x))
    return this.captured[key][1]


def _stage_uncompiled(
    fun: Callable[..., PyTree], examples: tuple[PyTree, ...], derivatives: int, this: call.Call
) -> Staged:
    """Under `jax.disable_jit` the function itself runs at each step, and sees concrete values."""
    try:
        with jax.disable_jit(False):
            staged = _stage(fun, examples, derivatives, this)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        # It reads its values, as only `disable_jit` allows, so its program gives just the shapes.
        outputs = fun(*jax.tree.map(_concrete, examples))
        with jax.disable_jit(False):
            staged = _stage(lambda *_: outputs, examples, 0, this)
    return Staged(staged.constants, dataclasses.replace(staged.program, python=fun))


def _concrete(example: Any) -> Any:
    is_shape = isinstance(example, jax.ShapeDtypeStruct)
    return jnp.ones(example.shape, example.dtype) if is_shape else example


def _check_captured(
    traced: Trace, fun: Callable[..., PyTree], examples: tuple[PyTree, ...]
) -> None:
    """Refuse a captured array that JAX has rounded beyond use."""
    in_doubt = False
    for x in traced.host_constants:
        if id(x) in traced.originals:
            rounding.check_spread(_CAPTURED, traced.originals[id(x)], by_rows=False)
        else:
            in_doubt = in_doubt or rounding.may_have_lost_spread(x)
    if not in_doubt:
        return
    # Of a slice made in `fun`, or after `jnp.asarray`, only a 64-bit trace shows what it was.
    try:
        with jax.enable_x64(True):
            wide = trace(fun, jax.tree.map(_widened, examples), call.Call(), afresh=True)
    except Exception:  # it has no 64-bit form, which is no fault of this run
        return
    for x in wide.host_constants:
        rounding.check_spread(_CAPTURED, x, by_rows=False)


def _widened(example: Any) -> Any:
    is_single = getattr(example, "dtype", None) == np.float32
    return jax.ShapeDtypeStruct(example.shape, np.float64) if is_single else example


def _derivative_fingerprints(
    staged: Staged, examples: tuple[PyTree, ...], order: int, this: call.Call
) -> tuple[Any, ...]:
    def total(tree: PyTree) -> Any:
        leaves = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return sum((jnp.sum(jnp.real(x)) for x in leaves), 0.0)

    def differentiate(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return jax.grad(lambda *args: total(fun(*args)), argnums=1)

    def evaluate(constants: tuple[Any, ...], *args: PyTree) -> PyTree:
        return Staged(constants, staged.program)._evaluate(*args)

    derivative: Callable[..., PyTree] = evaluate
    parts: list[Any] = []
    for _ in range(order):
        derivative = differentiate(derivative)
        try:
            traced = trace(derivative, (staged.constants, *examples), this)
        except (ValueError, TypeError, NotImplementedError):
            # A gradient with no derivative, such as a callback's, is all that compiled code uses.
            if parts and [x.shape for x in jax.tree.leaves(staged.out_shape)] == [()]:
                break
            return (object(),)  # some rule has no reverse mode here: when in doubt, compile
        this.traces_afresh |= traced.afresh
        parts += [traced.reading.fingerprint, *map(content, traced.constants)]
        if not traced.reading.has_custom_derivative:
            break
    return tuple(parts)
