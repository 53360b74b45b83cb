"""Trace a caller's function afresh on each call, so that no captured value is ever stale.

`jax.jit` keys on a function's identity, so it compiles again for each new lambda, and keeps the
values that the function captured at first. A `Staged` function is known by its jaxpr instead, and
the arrays that it captured are inputs.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxgd._core import call, debugging, precision, rounding
from jaxgd._core.trees import Array, PyTree, Shaped, static
from jaxgd._jax.callbacks import Callback, Switchboard, callbacks_of, identity_of
from jaxgd._jax.fingerprint import UNKNOWN_BYTES, Fingerprint, bytes_of, content
from jaxgd._jax.jaxprs import Jaxpr
from jaxgd._jax.tracing import Trace, trace

_CAPTURED = "an array that the function captures"


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The code of a traced function, without the arrays that it captured.

    Attributes:
        jaxpr: Its constants are those of the `Staged` that holds the program.
        out_shape: The shapes and dtypes of its result.
        fingerprint: Equal for programs that may share an executable.
        callbacks: Those of `jaxpr`, in which programs with one fingerprint may differ.
        in_structure: The structure of its arguments, as a tuple.
        is_objective: Whether its gradient is taken, and so can go wrong as well as its value.
        uses_rules: Whether that will run custom derivative rules, which are Python code.
        python: The function itself, kept only under `jax.disable_jit`.
    """

    jaxpr: Jaxpr
    out_shape: PyTree
    fingerprint: Fingerprint
    callbacks: tuple[Callback, ...] = ()
    in_structure: PyTreeDef | None = None
    is_objective: bool = False
    uses_rules: bool = False
    python: Callable[..., PyTree] | None = None

    def arguments(self, leaves: list[Array]) -> tuple[PyTree, ...]:
        """The arguments as the Python function takes them."""
        assert self.in_structure is not None
        return jax.tree.unflatten(self.in_structure, leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """A function as a pytree whose leaves are the arrays that it captured.

    Call it with arguments of the shapes and dtypes that it was staged for. It can be
    differentiated and mapped like the original, with respect to the captured arrays too.
    """

    constants: tuple[Any, ...]  # JAX arrays, or under a transformation NumPy's too
    program: Program = static()

    @property
    def out_shape(self) -> PyTree:
        return self.program.out_shape

    def with_stand_ins(self, board: Switchboard) -> "Staged":
        """The same function, whose callbacks are whichever `board` is connected to."""
        if not self.program.callbacks:
            return self
        jaxpr = board.with_stand_ins(self.program.jaxpr)
        program = dataclasses.replace(self.program, jaxpr=jaxpr, callbacks=callbacks_of(jaxpr))
        return Staged(self.constants, program)

    def __call__(self, *args: PyTree) -> PyTree:
        outputs = self._evaluate(*args)
        this = call.current()
        if this is not None and this.replays and self.program.fingerprint in this.replays:
            self._report_if_not_finite(self.program.arguments(jax.tree.leaves(args)), outputs)
        return outputs

    def _evaluate(self, *args: PyTree) -> PyTree:
        program, leaves = self.program, jax.tree.leaves(args)
        if program.python is not None and jax.config.jax_disable_jit:
            given = program.arguments([jnp.asarray(x) for x in leaves])
            outputs = jax.tree.leaves(program.python(*given))
        else:
            outputs = jax.core.eval_jaxpr(program.jaxpr, self.constants, *leaves)
        # An output that does not depend on the inputs comes back as a plain number.
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), map(jnp.asarray, outputs))

    def _report_if_not_finite(self, args: tuple[PyTree, ...], outputs: PyTree) -> None:
        if self.program.is_objective:
            outputs = debugging.with_gradient(self._evaluate)(*jax.lax.stop_gradient(args))
        debugging.report(self.program.fingerprint, args, outputs)


def stage(
    fun: Callable[..., PyTree],
    *examples: PyTree,
    derivatives: int | Callable[[Jaxpr], int] = 0,
) -> Staged:
    """Trace `fun` for arguments like `examples` (arrays or `jax.ShapeDtypeStruct`s).

    `derivatives` is how many times compiled code will differentiate the result with respect to
    its first argument, so that custom derivative rules count in its fingerprint. It may be a
    function of the jaxpr.
    """
    with call.begin(join=True) as this:
        if jax.config.jax_disable_jit and not precision.under_transformation():
            staged = _stage_uncompiled(fun, examples, derivatives, this)
        else:
            staged = _stage(fun, examples, derivatives, this)
        if any(this.debug_checks) and not precision.under_transformation():
            replay = debugging.with_gradient(fun) if staged.program.is_objective else fun
            this.replays[staged.program.fingerprint] = replay
        return staged


def _stage(
    fun: Callable[..., PyTree],
    examples: tuple[PyTree, ...],
    derivatives: int | Callable[[Jaxpr], int],
    this: call.Call,
) -> Staged:
    traced = trace(fun, examples, this)
    if callable(derivatives):
        derivatives = derivatives(traced.jaxpr)
    if not precision.x64_enabled():
        _check_captured(traced, fun, examples)
    in_structure, out_structure = jax.tree.structure(examples), jax.tree.structure(traced.out_shape)
    program = Program(
        jaxpr=traced.jaxpr,
        out_shape=traced.out_shape,
        fingerprint=traced.reading.fingerprint.extended(in_structure, out_structure),
        callbacks=callbacks_of(traced.jaxpr) if traced.reading.has_callbacks else (),
        in_structure=in_structure,
        is_objective=derivatives > 0 and jax.tree.leaves(traced.out_shape)[0].shape == (),
        uses_rules=derivatives > 0 and traced.reading.has_custom_derivative,
    )
    if precision.under_transformation():
        return Staged(traced.constants, program)
    staged = Staged(tuple(_on_device(x, traced, this) for x in traced.constants), program)
    if not program.uses_rules:
        return staged
    was_afresh = this.traces_afresh
    fingerprint = _fingerprint_with_derivatives(staged, examples, derivatives, this)
    if this.traces_afresh != was_afresh:  # the jaxpr has kept an old trace of some rule
        return _stage(fun, examples, derivatives, this)
    return Staged(staged.constants, dataclasses.replace(program, fingerprint=fingerprint))


def _on_device(constant: Array, traced: Trace, this: call.Call) -> Array:
    """Copy a captured NumPy array to the device, once in a call however many programs use it."""
    if not isinstance(constant, np.ndarray):
        return constant
    original = traced.originals.get(id(constant), constant)
    key = id(original), constant.dtype
    if key not in this.captured:
        this.captured[key] = call.CapturedArray(original, jax.device_put(np.array(constant)))
    return this.captured[key].on_device


def _stage_uncompiled(
    fun: Callable[..., PyTree],
    examples: tuple[PyTree, ...],
    derivatives: int | Callable[[Jaxpr], int],
    this: call.Call,
) -> Staged:
    """Stage for `jax.disable_jit`, where the function itself runs and sees concrete values."""
    try:
        with jax.disable_jit(False):
            staged = _stage(fun, examples, derivatives, this)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        # It reads its values, as only `disable_jit` allows, so its program gives just the shapes.
        outputs = fun(*jax.tree.map(_concrete, examples))
        with jax.disable_jit(False):
            staged = _stage(lambda *_: outputs, examples, 0, this)
    return Staged(staged.constants, dataclasses.replace(staged.program, python=fun))


def _concrete(example: Shaped) -> Array:
    if isinstance(example, jax.ShapeDtypeStruct):
        return jnp.ones(example.shape, example.dtype)
    return example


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


def _widened(example: Shaped) -> Shaped:
    is_single = getattr(example, "dtype", None) == np.float32
    return jax.ShapeDtypeStruct(example.shape, np.float64) if is_single else example


def _fingerprint_with_derivatives(
    staged: Staged, examples: tuple[PyTree, ...], order: int, this: call.Call
) -> Fingerprint:
    """The fingerprint of `staged`, extended by those of its derivatives up to `order`.

    A custom rule is Python code, which shows in no jaxpr until a derivative is traced.
    """

    def total(tree: PyTree) -> jax.Array | float:
        leaves = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return sum((jnp.sum(jnp.real(x)) for x in leaves), 0.0)

    def differentiate(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return jax.grad(lambda *args: total(fun(*args)), argnums=1)

    def evaluate(constants: tuple[Array, ...], *args: PyTree) -> PyTree:
        return Staged(constants, program)._evaluate(*args)

    def push_forward(constants: tuple[Array, ...], x: PyTree, *rest: PyTree) -> PyTree:
        """The Jacobian times a vector, as `least_squares` takes it: by reverse mode twice."""
        output, pull = jax.vjp(lambda x: jax.tree.leaves(evaluate(constants, x, *rest))[0], x)
        return jax.vjp(pull, output)[1]((x,))

    def read(derivative: Callable[..., PyTree]) -> Trace | None:
        try:
            return trace(derivative, (staged.constants, *examples), this)
        except (ValueError, TypeError, NotImplementedError):
            return None

    # Stand-ins tell the program's own callbacks from those that a rule makes.
    program = staged.with_stand_ins(Switchboard()).program
    fingerprint = program.fingerprint
    is_scalar = jax.tree.leaves(staged.out_shape)[0].shape == ()
    derivative: Callable[..., PyTree] = evaluate
    parts: list[Hashable] = []
    embedded_bytes = 0
    for _ in range(order):
        derivative = differentiate(derivative)
        traced = read(derivative)
        if traced is None and not parts:
            # Some rule has no reverse mode here. When in doubt, compile.
            return fingerprint.extended(object(), embedded_bytes=UNKNOWN_BYTES)
        if traced is None and not is_scalar:
            traced = read(push_forward)
        if traced is None:
            break  # a gradient with no derivative, such as a callback's, is all that can be used
        this.traces_afresh |= traced.afresh
        parts += [traced.reading.fingerprint, *map(content, traced.constants)]
        # What a rule captures is compiled in.
        in_derivative = traced.reading.fingerprint.embedded_bytes + bytes_of(traced.constants)
        if traced.reading.has_callbacks:
            parts += map(identity_of, callbacks_of(traced.jaxpr))
            in_derivative += UNKNOWN_BYTES
        embedded_bytes = max(embedded_bytes, in_derivative - fingerprint.embedded_bytes)
        if not traced.reading.has_custom_derivative:
            break
    return fingerprint.extended(*parts, embedded_bytes=embedded_bytes)
