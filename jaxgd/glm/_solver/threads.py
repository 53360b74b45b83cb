"""Keep BLAS to one thread for small products.

Its threads meet many times in each call. That gains little on a small matrix, and if another
process wants a core, every meeting waits for the scheduler: a path then takes ten times as long.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

SMALL_WORK = 2**30  # multiplications in the largest product

_lock = threading.Lock()
_limits: list[Any] = []  # one for each block that is open; the first knows the caller's setting


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def threads_for(work: float) -> Iterator[None]:
    """The setting belongs to the process, so it is put back when the last such block ends."""
    if work > SMALL_WORK:
        yield
        return
    with _lock:
        _limits.append(None if _limits else _libraries().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if limit := _limits.pop():
                limit.restore_original_limits()
