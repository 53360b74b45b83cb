"""`jax.transfer_guard` in a call: jaxgd's transfers are meant, and the caller's stay guarded."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeAlias, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Levels: TypeAlias = tuple[str | None, ...]  # one for each of the guards

_GUARDS = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_device,
    jax.transfer_guard_device_to_host,
)
_LET_EXPLICIT_PASS = ("log", "disallow")


def levels() -> Levels:
    """What this thread does about each direction of transfer."""
    return tuple(guard.value for guard in _GUARDS)


@contextlib.contextmanager
def at_levels(wanted: Levels) -> Iterator[None]:
    """A context with these levels, which may come from another thread."""
    with contextlib.ExitStack() as stack:
        for guard, level in zip(_GUARDS, wanted, strict=True):
            if guard.value != level:
                stack.enter_context(guard(level))
        yield


@contextlib.contextmanager
def explicit() -> Iterator[None]:
    """A context whose transfers count as explicit, as those of `jax.device_put` do."""
    with at_levels(tuple("allow" if x in _LET_EXPLICIT_PASS else x for x in levels())):
        yield


def guarded_as_now(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """A function of the caller's, to be called under the guard that is set now."""
    wanted = levels()

    def guarded(*args: Arguments.args, **options: Arguments.kwargs) -> Returned:
        with at_levels(wanted):
            return function(*args, **options)

    return guarded if any(x in _LET_EXPLICIT_PASS for x in wanted) else function
