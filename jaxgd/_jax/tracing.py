"""Trace a caller's function as it is now, whatever JAX has cached of it or of its arrays."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxgd._core.call import Call
from jaxgd._core.trees import PyTree
from jaxgd._jax import bodies, conversions
from jaxgd._jax.fingerprint import Reading

# JAX has one table of conversions for all threads. Tracing holds the GIL anyway.
_one_at_a_time = threading.RLock()


class Trace(NamedTuple):
    jaxpr: Any
    constants: tuple[Any, ...]
    out_shape: PyTree
    reading: Reading
    originals: dict[int, np.ndarray]  # by a constant's id, the caller's array, where it is known
    afresh: bool

    @property
    def host_constants(self) -> list[np.ndarray]:
        every = (*self.constants, *self.reading.nested_constants)
        return [x for x in every if isinstance(x, np.ndarray)]


def trace(
    fun: Callable[..., PyTree], examples: tuple[PyTree, ...], call: Call, afresh: bool = False
) -> Trace:
    """Trace `fun`, and again `afresh` if JAX served a body of the caller's from its cache."""
    afresh = afresh or call.traces_afresh
    with isolated(call, afresh):
        try:
            # The new lambda defeats JAX's cache, which is keyed on the function's identity.
            closed, shape = jax.make_jaxpr(lambda *args: fun(*args), return_shape=True)(*examples)
        except BaseException:
            bodies.lose_track()
            raise
        originals = conversions.forget()
        reading = Reading(closed.jaxpr)
        is_old = bodies.were_traced_before(reading.nested, originals, call)
    if afresh:
        bodies.note_stranded(reading.equations, [*closed.consts, *reading.nested_constants])
    elif is_old:
        return trace(fun, examples, call, afresh=True)
    # Newer JAX keeps the constants inside the jaxpr, where its caches would hold on to them.
    jaxpr = ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)).jaxpr
    return Trace(jaxpr, tuple(closed.consts), shape, reading, originals, afresh)


@contextlib.contextmanager
def isolated(call: Call | None, afresh: bool = False) -> Iterator[None]:
    """What is traced in here shares nothing with the caller's own traces, earlier or later."""
    afresh = afresh or (call is not None and call.traces_afresh)
    with _one_at_a_time, bodies.context(call, afresh):
        conversions.forget()
        try:
            yield
        finally:
            conversions.forget()
