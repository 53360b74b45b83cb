"""`jax.debug_nans` and `jax.debug_infs` in a run.

A healthy run is full of NaN and infinity: they mark missing bounds and unused records, and a line
search tries points outside the domain. So JAX's checks are off during a call. Instead, the caller's
staged functions report the arguments for which they went wrong. If the run then fails, they are
called with those outside of compiled code, with the checks on, and JAX names the line.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import call
from jaxgd._core.trees import WIDE_DTYPES, PyTree, is_inexact, to_numpy


class _Fault(NamedTuple):
    bad_inputs: int
    args: PyTree


# By program, since an executable outlives its call, and reports from a thread of XLA's.
_faults: dict[Hashable, _Fault] = {}


def active_checks() -> call.DebugChecks:
    """Whether NaN and infinity are looked for, in the call in progress."""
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
        with _checks(False, False):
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
    """Do `work` with no checks, on a thread that may be outside the call."""
    if not (jax.debug_nans.value or jax.debug_infs.value):
        return work()
    with _checks(False, False):
        return work()


def with_gradient(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fun`, which also returns the gradient of its first output in its first argument."""

    def first_and_all(*args: PyTree) -> tuple[Any, PyTree]:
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
    """For a run that has failed: raise JAX's `FloatingPointError`, if it was asked for."""
    if (this := call.current()) is None or not any(this.debug_checks):
        return
    jax.effects_barrier()
    found = [(_faults.pop(key), fun) for key, fun in this.replays.items() if key in _faults]
    with _checks(*this.debug_checks):
        for fault, fun in sorted(found, key=lambda pair: pair[0].bad_inputs):
            fun(*jax.tree.map(jnp.asarray, fault.args))


def _note(program: Hashable, dtypes: PyTree, before: Any, after: Any, words: PyTree) -> None:
    # The latest of the cleanest, since what follows a fault has inherited it.
    known = _faults.get(program)
    if int(after) > int(before) and (known is None or int(before) <= known.bad_inputs):
        _faults[program] = _Fault(int(before), jax.tree.map(_from_words, words, dtypes))


def _as_words(x: jax.Array) -> jax.Array:
    """XLA's thread is outside a call's float64 scope, and would round 64-bit numbers."""
    if x.dtype not in WIDE_DTYPES:
        return x
    parts = jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x[..., None]
    return jax.lax.bitcast_convert_type(parts, np.uint32).reshape(*x.shape, x.dtype.itemsize // 4)


def _from_words(words: jax.Array, dtype: Any) -> Any:
    return np.array(words).view(dtype)[..., 0] if dtype in WIDE_DTYPES else to_numpy(words)


def _count_bad(tree: PyTree) -> jax.Array:
    tests = [test for test, on in zip((jnp.isnan, jnp.isinf), active_checks(), strict=True) if on]
    leaves = filter(is_inexact, jax.tree.leaves(tree))
    return sum((jnp.sum(test(x), dtype=jnp.int32) for x in leaves for test in tests), jnp.int32(0))


@contextlib.contextmanager
def _checks(nans: bool, infs: bool) -> Iterator[None]:
    with jax.debug_nans(nans), jax.debug_infs(infs):
        yield
