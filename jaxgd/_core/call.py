"""What the parts of one public call, such as a `minimize`, share."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any


@dataclasses.dataclass(eq=False)
class Call:
    key: object = dataclasses.field(default_factory=object)  # for caches that outlive the call
    # Set once a derivative rule is known to use a cached body, as any trace may run that rule.
    traces_afresh: bool = False
    # The caller's `debug_nans` and `debug_infs`, and if either is on, each program's function.
    debugs: tuple[bool, bool] = (False, False)
    replays: dict[Hashable, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    # By the `id` of a NumPy array that the caller's functions capture, that array and its copy.
    captured: dict[Hashable, tuple[Any, Any]] = dataclasses.field(default_factory=dict)


_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)


def current() -> Call | None:
    return _current.get()


@contextlib.contextmanager
def begin(join: bool) -> Iterator[Call]:
    """A new call, or with `join` the one in progress if there is any."""
    call = (join and current()) or Call()
    token = _current.set(call)
    try:
        yield call
    finally:
        _current.reset(token)
