"""Notice when JAX serves an old trace of the caller's code, and get round it.

JAX caches the body of a `jit`, `scan`, `cond`, `while_loop` or `checkpoint` by the function's
identity, so the body keeps whatever it captured at first. jaxgd traces under a context of its own,
so all that JAX has cached there has passed through `were_traced_before`. An equation keeps its
traceback object through every transformation, and one seen in an earlier call comes from the cache.
The function is then traced under a context that no earlier call has used. That makes JAX trace its
own functions again too, which takes about seven times as long.
"""

import contextlib
import functools
import os
import sysconfig
import weakref
from collections.abc import Container
from typing import Any

import jax
import optax
from jax.extend.core import Literal

from jaxgd._core import memory
from jaxgd._core.call import Call

_MAX_REMEMBERED = 50_000
_BYTES_PER_TRACE, _BYTES_PER_EQUATION = 2**17, 2**13  # what JAX's caches keep, measured roughly
_SHARE_OF_MEMORY = 1 / 20

_TRACING_FOLDERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(memory.__file__) + os.sep)
_PACKAGES = (*(os.path.dirname(x.__file__) + os.sep for x in (jax, optax)), *_TRACING_FOLDERS)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

_context = jax.make_user_context()


class _Era:
    """A value of the context, and what JAX has cached under it."""

    def __init__(self) -> None:
        self.key = object()
        self.seen: dict[int, tuple[Any, object]] = {}  # by id: a traceback, and its call's key
        self.is_complete = True


_era = _Era()
_marks: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_stranded: dict[int, int] = {}  # bytes, by id, that JAX keeps under contexts now out of use


def context(call: Call | None, afresh: bool) -> contextlib.AbstractContextManager[None]:
    return _context(call.key if call is not None and afresh else _era.key)


def were_traced_before(nested: list[Any], originals: Container[int], call: Call) -> bool:
    """Whether any of these bodies may hold code of the caller's from before `call`."""
    global _era
    marks = []
    for body in nested:
        if (found := _marks.get(body)) is None:
            found = _marks[body] = _callers_marks(body, originals)
        marks += found
    if not marks:
        return False
    if not _era.is_complete or len(_era.seen) > _MAX_REMEMBERED:
        _era = _Era()
        return True
    firsts = [_era.seen.setdefault(id(x), (x, call.key)) for x in marks]
    return any(mark is None or key is not call.key for mark, key in firsts)


def lose_track() -> None:
    """A trace has failed, and may have left bodies in the cache that nobody has seen."""
    _era.is_complete = False


def note_stranded(equations: int, constants: list[Any]) -> None:
    """Count a trace under a context that will not come again.

    JAX keeps it for as long as its functions live, and can only drop everything. So that is done
    when a good share of memory is at stake: after some thousands of calls, or fewer with much data.
    """
    _stranded[0] = _stranded.get(0, 0) + _BYTES_PER_TRACE + equations * _BYTES_PER_EQUATION
    for x in constants:
        _stranded[id(getattr(x, "base", x))] = x.size * x.dtype.itemsize
    total = sum(list(_stranded.values()))
    if total > 2**26 and total > _SHARE_OF_MEMORY * memory.host_bytes():
        _stranded.clear()
        jax.clear_caches()


def _callers_marks(body: Any, originals: Container[int]) -> list[Any]:
    """Objects that JAX made while it ran the caller's code. `None` is for a body that has none."""
    jaxpr = getattr(body, "jaxpr", body)
    tracebacks = [equation.source_info.traceback for equation in jaxpr.eqns]
    file = jaxpr.debug_info.func_filename
    # A partial of one of JAX's functions has JAX's name, but holds the caller's arrays.
    if (file and _is_callers(file)) or any(id(x) in originals for x in getattr(body, "consts", ())):
        return tracebacks or [None if isinstance(x, Literal) else x for x in jaxpr.outvars]
    return [x for x in tracebacks if x is not None and _calls_caller(file, x)]


def _calls_caller(file: str | None, traceback: Any) -> bool:
    """Whether a body from `file` ran the caller's code, as `odeint` runs its right-hand side."""
    inwards = [code.co_filename for code in reversed(traceback.raw_frames()[0])]
    inside = inwards[inwards.index(file) :] if file in inwards else inwards
    # Most tracebacks stop at their body. One that reaches jaxgd was borrowed from outside it.
    return any(map(_is_callers, inside)) and not any(x.startswith(_TRACING_FOLDERS) for x in inside)


@functools.lru_cache(4096)
def _is_callers(file: str) -> bool:
    standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return not (standard or file.startswith(_PACKAGES))
