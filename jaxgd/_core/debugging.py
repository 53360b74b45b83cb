"""`jax.debug_nans` and `jax.debug_infs` in a run.

A healthy run is full of NaN and infinity: they mark missing bounds and unused records, and a line
search tries points outside the domain. So JAX's checks are off during a call. Instead, the caller's
staged functions report the arguments for which they went wrong. If the run then fails, they are
called with those outside of compiled code, with the checks on, and JAX names the line.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import call
from jaxgd._core.trees import WIDE_DTYPES, Array, PyTree, is_inexact, to_numpy


class _Fault(NamedTuple):
    """Arguments for which a function made a NaN or an infinity."""

    bad_inputs: int  # how many such numbers were among them already
    args: PyTree


# By program, since an executable outlives its call, and reports from a thread of XLA's.
_faults: dict[Hashable, _Fault] = {}


def active_checks() -> call.DebugChecks:
    """Whether the call in progress looks for NaN, and for infinity."""
    this = call.current()
    return call.DebugChecks() if this is None else this.debug_checks


@contextlib.contextmanager
def deferred(this: call.Call) -> Iterator[None]:
    """Take over JAX's checks for the span of a call."""
    asked = call.DebugChecks(nans=bool(jax.debug_nans.value), infs=bool(jax.debug_infs.value))
    if not any(asked):
        yield
        return
    before, this.debug_checks = this.debug_checks, asked
    try:
        with _checks(call.DebugChecks(nans=False, infs=False)):
            try:
                yield
            except ValueError:
                raise_at_source()  # such as a start that is not finite
                raise
    finally:
        this.debug_checks = before
        for program in this.replays:
            _faults.pop(program, None)


def unchecked(work: Callable[[], PyTree]) -> PyTree:
    """Return `work()` with JAX's checks off, even on a thread that is outside the call."""
    if not (jax.debug_nans.value or jax.debug_infs.value):
        return work()
    with _checks(call.DebugChecks(nans=False, infs=False)):
        return work()


def with_gradient(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Make `fun` return `(gradient, outputs)`: that of its first output in its first argument."""

    def first_and_all(*args: PyTree) -> tuple[jax.Array, PyTree]:
        outputs = fun(*args)
        return jnp.sum(jnp.real(jax.tree.leaves(outputs)[0])), outputs

    return jax.grad(first_and_all, has_aux=True)


def report(program: Hashable, args: PyTree, outputs: PyTree) -> None:
    """In compiled code, note `args` if `outputs` hold more bad numbers than they do."""
    args, outputs = jax.lax.stop_gradient((args, outputs))
    before, after = _count_bad(args), _count_bad(outputs)
    note = functools.partial(_note, program, jax.tree.map(lambda x: x.dtype, args))

    def send() -> None:
        jax.debug.callback(note, before, after, jax.tree.map(_as_words, args))

    jax.lax.cond(after > before, send, lambda: None)


def raise_at_source() -> None:
    """Raise JAX's `FloatingPointError` for a run that has failed, if the caller's checks are on."""
    if (this := call.current()) is None or not any(this.debug_checks):
        return
    jax.effects_barrier()
    faults = {program: _faults.pop(program) for program in this.replays if program in _faults}
    with _checks(this.debug_checks):
        for program in sorted(faults, key=lambda program: faults[program].bad_inputs):
            this.replays[program](*jax.tree.map(jnp.asarray, faults[program].args))


def _note(program: Hashable, dtypes: PyTree, before: Array, after: Array, words: PyTree) -> None:
    """Keep the latest fault with the fewest bad inputs, as what follows a fault inherits it."""
    known = _faults.get(program)
    if int(after) > int(before) and (known is None or int(before) <= known.bad_inputs):
        _faults[program] = _Fault(int(before), jax.tree.map(_from_words, words, dtypes))


def _as_words(x: jax.Array) -> jax.Array:
    """Split 64-bit numbers into 32-bit words, since XLA's thread would round them."""
    if x.dtype not in WIDE_DTYPES:
        return x
    parts = jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x[..., None]
    return jax.lax.bitcast_convert_type(parts, np.uint32).reshape(*x.shape, x.dtype.itemsize // 4)


def _from_words(words: jax.Array, dtype: np.dtype) -> Array:
    """The inverse of `_as_words`, on the host."""
    return np.array(words).view(dtype)[..., 0] if dtype in WIDE_DTYPES else to_numpy(words)


def _count_bad(tree: PyTree) -> jax.Array:
    """Count the entries that the call's checks look for."""
    checks, count = active_checks(), jnp.int32(0)
    for x in filter(is_inexact, jax.tree.leaves(tree)):
        if checks.nans:
            count += jnp.sum(jnp.isnan(x), dtype=jnp.int32)
        if checks.infs:
            count += jnp.sum(jnp.isinf(x), dtype=jnp.int32)
    return count


@contextlib.contextmanager
def _checks(checks: call.DebugChecks) -> Iterator[None]:
    with jax.debug_nans(checks.nans), jax.debug_infs(checks.infs):
        yield
