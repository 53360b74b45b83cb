"""Give BLAS only the threads that can run.

Its threads meet many times in each call. If another process wants one of their cores, every meeting
waits for the scheduler, and a fit takes ten times as long as on one thread. So small work gets one
thread, which costs it little, and large work gets one for each core that other processes leave.

    with threads_for(rows * columns**2):
        for block in blocks:
            yield_busy_cores()
            gram += block.T @ block
"""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

SMALL_WORK = 2**30  # multiplications in the largest product
SAMPLE_SECONDS = 0.1  # the system counts CPU time in hundredths of a second
STALE_SECONDS = 2.0  # an older sample says little about the present load
BUSY_SHARE = 0.35  # other processes have a core once they use this much of it


class _CpuSample(NamedTuple):
    """The CPU seconds that other processes had spent on this process's `cores` by some `time`."""

    time: float
    cores: int
    used_by_others: float


def _sample_cpus() -> _CpuSample:
    import psutil

    times, process = psutil.cpu_times(percpu=True), psutil.Process()
    if hasattr(process, "cpu_affinity"):
        times = [times[core] for core in process.cpu_affinity() if core < len(times)] or times
    used = sum(core.user + core.system + getattr(core, "nice", 0) for core in times)
    return _CpuSample(time.monotonic(), len(times), used - time.process_time())


class _LoadMonitor:
    """Counts the cores that other processes leave free. `free_cores` is `None` if that is all."""

    def __init__(self) -> None:
        self.free_cores: int | None = None
        self._last: _CpuSample | None = None

    @property
    def is_due(self) -> bool:
        return self._last is None or time.monotonic() - self._last.time >= SAMPLE_SECONDS

    def measure(self) -> None:
        before, now = self._last, _sample_cpus()
        self._last = now
        if before is None or now.time - before.time > STALE_SECONDS:
            self.free_cores = None
            return
        load = (now.used_by_others - before.used_by_others) / (now.time - before.time)
        busy = math.ceil(load - BUSY_SHARE)
        self.free_cores = max(1, now.cores - busy) if busy > 0 else None


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _ThreadLimit:
    """The limit on BLAS's threads. It belongs to the process, so all open blocks share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._monitor = _LoadMonitor()
        self._small_blocks = self._large_blocks = 0
        self._limit: int | None = None
        self._restore = contextlib.ExitStack()

    def count_blocks(self, *, small: int = 0, large: int = 0) -> None:
        """Note that blocks have opened or, with negative counts, closed."""
        with self._lock:
            self._small_blocks += small
            self._large_blocks += large
            self._apply()

    def follow_load(self) -> None:
        if self._large_blocks and self._monitor.is_due:
            with self._lock:
                if self._monitor.is_due:
                    self._monitor.measure()
                    self._apply()

    def _apply(self) -> None:
        limit = None
        if self._small_blocks:
            limit = 1
        elif self._large_blocks:
            limit = self._monitor.free_cores
        if limit == self._limit:
            return
        self._restore.close()
        self._limit = limit
        if limit is None:
            return
        for library in _libraries().lib_controllers:
            if (callers := library.num_threads) > limit:
                self._restore.callback(library.set_num_threads, callers)
                library.set_num_threads(limit)


_LIMIT = _ThreadLimit()


@contextlib.contextmanager
def threads_for(work: float) -> Iterator[None]:
    """Limit BLAS's threads in a block whose largest product takes `work` multiplications.

    There are never more than the caller had set, and that setting returns after the last block.
    """
    small, large = (1, 0) if work <= SMALL_WORK else (0, 1)
    _LIMIT.count_blocks(small=small, large=large)
    try:
        yield_busy_cores()
        yield
    finally:
        _LIMIT.count_blocks(small=-small, large=-large)


def yield_busy_cores() -> None:
    """Within `threads_for` large work, fit the threads to the present load. It is nearly free."""
    _LIMIT.follow_load()
