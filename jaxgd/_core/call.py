"""What the parts of one public call, such as a `minimize`, share."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core.trees import PyTree


class DebugChecks(NamedTuple):
    """Whether the caller has switched on `jax.debug_nans` and `jax.debug_infs`."""

    nans: bool = False
    infs: bool = False


class CapturedArray(NamedTuple):
    """A NumPy array that the caller's functions capture, and its copy on the device."""

    original: np.ndarray  # held so that no other array takes its `id`
    on_device: jax.Array


@dataclasses.dataclass(eq=False)
class Call:
    """The state of one public call, which lasts no longer than the call does.

    Attributes:
        key: Stands for the call in caches that outlive it.
        has_ended: Whether it has returned or raised.
        traces_afresh: Whether each trace must bypass JAX's cache of bodies. It is set once a
            derivative rule is known to use a cached body, as any trace may run that rule.
        debug_checks: The checks that the call has taken over from JAX.
        replays: If there are any such checks, each program's Python function, by its fingerprint.
        captured: By the original's `id` and the copy's dtype.
    """

    key: object = dataclasses.field(default_factory=object)
    has_ended: bool = False
    traces_afresh: bool = False
    debug_checks: DebugChecks = DebugChecks()
    replays: dict[Hashable, Callable[..., PyTree]] = dataclasses.field(default_factory=dict)
    captured: dict[tuple[int, np.dtype], CapturedArray] = dataclasses.field(default_factory=dict)


_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)


def current() -> Call | None:
    """The innermost call in progress on this thread, if there is one."""
    return _current.get()


@contextlib.contextmanager
def begin(join: bool) -> Iterator[Call]:
    """Start a call, or with `join` go on with the one in progress if there is any."""
    if join and (outer := current()) is not None:
        yield outer
        return
    call = Call()
    token = _current.set(call)
    try:
        yield call
    finally:
        call.has_ended = True
        _current.reset(token)
