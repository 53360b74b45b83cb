"""Trace a caller's function as it is now, whatever JAX has cached of it or of its arrays."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core.call import Call
from jaxgd._core.trees import Array, PyTree
from jaxgd._jax import bodies, conversions
from jaxgd._jax.fingerprint import Reading
from jaxgd._jax.jaxprs import Jaxpr, without_constants

# JAX has one table of conversions for all threads. Tracing holds the GIL anyway.
_one_at_a_time = threading.RLock()


class Trace(NamedTuple):
    """A traced function.

    Attributes:
        jaxpr: Its code, which holds no reference to `constants`.
        constants: The arrays that it captured, in the dtypes that JAX gave them.
        out_shape: The shapes and dtypes of its result.
        reading: The fingerprint and the nested parts of `jaxpr`.
        originals: By a constant's id, the caller's NumPy array behind it, where that is known.
        afresh: Whether it had to bypass JAX's cache of bodies.
    """

    jaxpr: Jaxpr
    constants: tuple[Array, ...]
    out_shape: PyTree
    reading: Reading
    originals: dict[int, np.ndarray]
    afresh: bool

    @property
    def host_constants(self) -> list[np.ndarray]:
        """The NumPy arrays among its constants and those of its bodies."""
        every = (*self.constants, *self.reading.constants_of_bodies)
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
            bodies.note_failed_trace()
            raise
        originals = conversions.forget()
        reading = Reading(closed.jaxpr)
        may_be_stale = bodies.were_traced_before(reading.bodies, originals, call)
    if afresh:
        constants = [*closed.consts, *reading.constants_of_bodies]
        bodies.note_unreachable_trace(reading.equation_count, constants)
    elif may_be_stale:
        return trace(fun, examples, call, afresh=True)
    return Trace(
        jaxpr=without_constants(closed),
        constants=tuple(closed.consts),
        out_shape=shape,
        reading=reading,
        originals=originals,
        afresh=afresh,
    )


@contextlib.contextmanager
def isolated(call: Call | None, afresh: bool = False) -> Iterator[None]:
    """A context whose traces share nothing with the caller's own, earlier or later."""
    afresh = afresh or (call is not None and call.traces_afresh)
    with _one_at_a_time, bodies.context(call, afresh):
        conversions.forget()
        try:
            yield
        finally:
            conversions.forget()
