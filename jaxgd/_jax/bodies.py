"""Notice when JAX serves an old trace of the caller's code, and get round it.

JAX caches the body of a `jit`, `scan`, `cond`, `while_loop` or `checkpoint` by the function's
identity, so the body keeps whatever it captured at first. jaxgd traces under a context of its own,
so all that JAX has cached there has passed through `were_traced_before`. An equation keeps its
traceback object through every transformation, and one seen in an earlier call comes from the cache.
The function is then traced under a context that no earlier call has used. That makes JAX trace its
own functions again too, which takes about seven times as long.

JAX keeps each such trace. Once they are estimated to fill a twentieth of the memory, which takes
thousands of calls of a small objective, its caches are cleared.
"""

import contextlib
import functools
import os
import sysconfig
import types
import weakref
from collections.abc import Container, Sequence
from typing import NamedTuple, Protocol

import jax
import optax

from jaxgd._core import memory
from jaxgd._core.call import Call
from jaxgd._core.trees import Array
from jaxgd._jax.guard import require_of_jax
from jaxgd._jax.jaxprs import AnyJaxpr, Literal, bodies_of, constants_of, opened

_MAX_REMEMBERED = 50_000
_BYTES_PER_TRACE, _BYTES_PER_EQUATION = 2**17, 2**13  # what JAX's caches keep, measured roughly
_SHARE_OF_MEMORY = 1 / 20

_TRACING_FOLDERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(memory.__file__) + os.sep)
# Like optax's, jaxgd's own rules read nothing that could change from one call to the next.
_RULES_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "rules", "")
_PACKAGES = (*(x.__path__[0] + os.sep for x in (jax, optax)), _RULES_FOLDER, *_TRACING_FOLDERS)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

_context = jax.make_user_context()


class _Traceback(Protocol):
    def raw_frames(self) -> tuple[list[types.CodeType], list[int]]: ...


class _Sighting(NamedTuple):
    """The call in which a marker was first seen."""

    marker: object  # held so that no other object takes its `id`
    call_key: object


class _SharedContext:
    """The value of JAX's context that calls share, and what JAX has cached under it."""

    def __init__(self) -> None:
        self.key = object()
        self.sightings: dict[int, _Sighting] = {}  # by the marker's id
        self.has_seen_all = True


class _UnreachableTraces:
    """The memory that JAX keeps for traces under contexts that will not come again."""

    def __init__(self) -> None:
        self.code_bytes = 0
        self.array_bytes: dict[int, int] = {}  # by id, since traces may share an array


_shared = _SharedContext()
_unreachable = _UnreachableTraces()
_markers: weakref.WeakKeyDictionary[AnyJaxpr, Sequence[object]] = weakref.WeakKeyDictionary()


def context(call: Call | None, afresh: bool) -> contextlib.AbstractContextManager[None]:
    """The context to trace under: the one that calls share, or if `afresh`, this call's own."""
    _check_cache_of_bodies()
    return _context(call.key if call is not None and afresh else _shared.key)


def were_traced_before(bodies: Sequence[AnyJaxpr], originals: Container[int], call: Call) -> bool:
    """Whether any of these bodies may hold code of the caller's from before `call`.

    `originals` has the ids of the constants that were made from the caller's NumPy arrays.
    """
    global _shared
    markers: list[object] = []
    for body in bodies:
        if (found := _markers.get(body)) is None:
            found = _markers[body] = _markers_of_callers_code(body, originals)
        markers += found
    if not markers:
        return False
    if not _shared.has_seen_all or len(_shared.sightings) > _MAX_REMEMBERED:
        _shared = _SharedContext()
        return True
    firsts = [_shared.sightings.setdefault(id(x), _Sighting(x, call.key)) for x in markers]
    if any(x is None for x in markers):  # it could be from any call that has traced a body
        firsts.append(next(iter(_shared.sightings.values())))
    return any(first.call_key is not call.key for first in firsts)


def note_failed_trace() -> None:
    """Stop trusting the shared context, where a failed trace may have left bodies unseen."""
    _shared.has_seen_all = False


def note_unreachable_trace(equation_count: int, constants: Sequence[Array]) -> None:
    """Count a trace under a context that will not come again, and free such traces if need be.

    JAX keeps one for as long as its functions live, and can only drop everything. So that is done
    when a good share of memory is at stake: after some thousands of calls, or fewer with much data.
    """
    global _unreachable
    traces = _unreachable
    traces.code_bytes += _BYTES_PER_TRACE + equation_count * _BYTES_PER_EQUATION
    for x in constants:
        traces.array_bytes[id(getattr(x, "base", x))] = x.size * x.dtype.itemsize
    total = traces.code_bytes + sum(list(traces.array_bytes.values()))  # other threads may add
    if total > 2**26 and total > _SHARE_OF_MEMORY * memory.host_bytes():
        _unreachable = _UnreachableTraces()
        jax.clear_caches()


@functools.cache
def _check_cache_of_bodies() -> None:
    """Raise unless a cached body keeps its tracebacks, and a new context is traced anew."""
    traces: list[None] = []

    @jax.jit
    def probe(x: jax.Array) -> jax.Array:
        traces.append(None)
        return jax.lax.neg(x)

    def traceback_under(key: object) -> object:
        with _context(key), jax.disable_jit(False):
            jaxpr = jax.make_jaxpr(lambda x: probe(x))(1.0).jaxpr
        bodies = [body for equation in jaxpr.eqns for body in bodies_of(equation)]
        return bodies[0].eqns[0].source_info.traceback if bodies else object()

    key, other_key = object(), object()
    first, repeated, _ = traceback_under(key), traceback_under(key), traceback_under(other_key)
    require_of_jax(
        first is repeated and len(traces) == 2,
        fact="tell a cached trace from a new one",
        risk="a jitted function could be run on the old value of a variable that it reads",
    )


def _markers_of_callers_code(body: AnyJaxpr, originals: Container[int]) -> Sequence[object]:
    """The objects that JAX made while it ran the caller's code, by which to know the body again.

    They are its equations' tracebacks, or if it has no equation, its outputs. `None` stands for an
    output that cannot be known again.
    """
    jaxpr = opened(body)
    tracebacks = [equation.source_info.traceback for equation in jaxpr.eqns]
    file = jaxpr.debug_info.func_filename
    # A partial of one of JAX's functions has JAX's name, but holds the caller's arrays.
    if (file and _is_callers(file)) or any(id(x) in originals for x in constants_of(body)):
        return tracebacks or [None if isinstance(x, Literal) else x for x in jaxpr.outvars]
    return [x for x in tracebacks if x is not None and _calls_caller(file, x)]


def _calls_caller(file: str | None, traceback: _Traceback) -> bool:
    """Whether a body from `file` ran the caller's code, as `odeint` runs its right-hand side."""
    codes, _ = traceback.raw_frames()
    inwards = [code.co_filename for code in reversed(codes)]
    inside = inwards[inwards.index(file) :] if file in inwards else inwards
    # Most tracebacks stop at their body. One that reaches jaxgd was borrowed from outside it.
    return any(map(_is_callers, inside)) and not any(x.startswith(_TRACING_FOLDERS) for x in inside)


@functools.lru_cache(4096)
def _is_callers(file: str) -> bool:
    """Whether a source file is none of Python's, JAX's, optax's, or jaxgd's rules or tracing."""
    standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return not (standard or file.startswith(_PACKAGES))
