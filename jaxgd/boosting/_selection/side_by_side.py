"""Fit folds side by side. On a small table a step uses one core, and leaves the others idle."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

from jaxgd._core import hardware, precision
from jaxgd._core.driver import Driver
from jaxgd.boosting._specification import Specification

T = TypeVar("T")

LEAST_WORK = 2**21  # steps times rows; a shorter fit is mostly Python, which threads do not speed
MOST_BYTES = 2**24  # of a table; XLA shares the passes over a larger one among the cores itself
MOST_THREADS = 5


def in_order(
    fit: Callable[[int, Driver], T | None],
    count: int,
    spec: Specification,
    steps: int,
    driver: Driver,
) -> Iterator[T]:
    """Yield `fit(k, driver)` for each of `count` fits of so many steps.

    A fit that Ctrl-C cut short gives `None`, which ends them.
    """
    work = steps * spec.store.rows * spec.predictor_count
    is_small = spec.store.size + 64 * spec.store.rows * spec.predictor_count <= MOST_BYTES
    threads = min(os.cpu_count() or 1, MOST_THREADS)
    if threads > 1 and work >= LEAST_WORK and is_small and hardware.on_cpu():
        results = _in_threads(fit, count, steps, driver, threads)
    else:
        results = (fit(k, driver) for k in range(count))
    for result in results:
        if result is None:
            return
        yield result


def _in_threads(
    fit: Callable[[int, Driver], T], count: int, steps: int, driver: Driver, threads: int
) -> Iterator[T]:
    device = jax.config.jax_default_device

    def in_thread(k: int) -> T:
        with jax.default_device(device), precision.scope(True):  # each thread has its own settings
            return fit(k, _Follower(driver, first_step=k * steps))

    with ThreadPoolExecutor(threads, "jaxgd-fold") as pool:
        for done, result in enumerate(pool.map(in_thread, range(count)), 1):
            driver.end_chunk(done * steps)
            yield result


class _Follower(Driver):
    """Paces the chunks of one thread, and stops with the `leader`, which gets Ctrl-C."""

    def __init__(self, leader: Driver, first_step: int) -> None:
        super().__init__(None, progress=False, first_step=first_step)
        self._leader, self.interrupted = leader, leader.interrupted

    def end_chunk(self, step: int, **figures: float) -> None:
        super().end_chunk(step)
        self.interrupted = self._leader.interrupted
