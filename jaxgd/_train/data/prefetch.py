"""Read data on a second thread while the first one traces, or waits for the device."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxgd._core import precision, transfers
from jaxgd._train.data.block import Block
from jaxgd._train.devices.placement import Placement

_BLOCKS_AHEAD = 2
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5
_END = object()
_PART_BYTES, _MAX_PARTS = 2**22, 8
_copiers = ThreadPoolExecutor(_MAX_PARTS, "jaxgd-copy")


@contextlib.contextmanager
def prefetch(
    blocks: Iterator[Block | None], in_a_hurry: Callable[[], bool]
) -> Iterator[Iterator[Block | None]]:
    """The same blocks, with a `None` now and then while the reader keeps the caller waiting.

    An error of the reader is raised in the caller. On leaving, the thread is stopped and joined.
    Once `in_a_hurry()`, one stuck in the caller's iterable is left to end when that returns.
    """
    ready: queue.Queue[Any] = queue.Queue(_BLOCKS_AHEAD)
    cancelled = threading.Event()

    def read() -> None:
        try:
            for block in blocks:
                if block is not None:
                    ready.put(block)
                if cancelled.is_set():
                    return
            ready.put(_END)
        except BaseException as error:
            ready.put(error)

    def receive() -> Block | None:
        try:
            item = ready.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        if isinstance(item, BaseException):
            raise item
        return item

    thread = threading.Thread(target=_in_this_scope(read), name="jaxgd-prefetch", daemon=True)
    thread.start()
    try:
        yield iter(receive, _END)
    finally:
        cancelled.set()
        with contextlib.suppress(queue.Empty):
            while True:
                ready.get_nowait()
        thread.join(_GRACE_SECONDS)
        while thread.is_alive() and not in_a_hurry():
            thread.join(_POLL_SECONDS)


@contextlib.contextmanager
def alongside(work: Callable[[], object]) -> Iterator[None]:
    """Do `work` on a second thread during the `with` block, and raise its error at the end."""
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(_in_this_scope(work))
        yield
        done.result()


def in_parts(copy: Callable[[slice], object], rows: int, size: int, placement: Placement) -> None:
    """Copy `size` bytes by stretches of rows. One thread would keep an accelerator waiting."""
    if placement.hardware.is_host or (parts := min(_MAX_PARTS, size // _PART_BYTES)) < 2:
        copy(slice(0, rows))
        return
    stretches = [slice(rows * i // parts, rows * (i + 1) // parts) for i in range(parts)]
    list(_copiers.map(_in_this_scope(copy), stretches))


def _in_this_scope(work: Callable[..., object]) -> Callable[..., None]:
    """`work` with this thread's precision, default device and transfer guard, for another."""
    x64, device, guard = precision.x64_enabled(), jax.default_device.value, transfers.levels()

    def scoped(*args: object) -> None:
        with jax.enable_x64(x64), jax.default_device(device), transfers.at_levels(guard):
            work(*args)

    return scoped
