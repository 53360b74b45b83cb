"""The host's part between chunks of compiled steps: pacing, the progress bar and Ctrl-C."""

import signal
import sys
import threading
import time
from typing import Any, Self

CHUNK_SECONDS = 0.25  # a compiled loop cannot be cancelled, so this bounds the wait for Ctrl-C
MAX_GROWTH = 32
BAR_DELAY_SECONDS = 2.0


class Pacer:
    """Chooses chunk lengths that take about `CHUNK_SECONDS`, starting from one step."""

    def __init__(self) -> None:
        self._steps = 1
        self._start = time.perf_counter()

    def start_chunk(self) -> int:
        self._start = time.perf_counter()
        return self._steps

    def end_chunk(self, taken: int) -> None:
        if taken <= 0:
            return
        in_time = int(taken * CHUNK_SECONDS / max(time.perf_counter() - self._start, 1e-9))
        if in_time < taken:
            self._steps = max(1, in_time)
        else:  # a quick chunk that was cut short is no reason to shorten the next
            self._steps = max(self._steps, min(in_time, taken * MAX_GROWTH))


class Driver:
    """Paces a loop of chunks.

    Inside the `with` block Ctrl-C only sets `interrupted`, so that the loop can finish its chunk
    and hand back a whole result. A second Ctrl-C raises at once.

        with Driver(total, progress) as driver:
            while step < total and not driver.interrupted:
                carry = run_until(carry, min(total, step + driver.start_chunk()))
                step = int(carry.step)
                driver.end_chunk(step, loss=float(carry.loss))
    """

    def __init__(
        self, total: int | None, progress: bool | None, first_step: int = 0, unit: str = "step"
    ) -> None:
        self.interrupted = False
        # Without `miniters`, tqdm would draw nothing new until another step is taken.
        self._bar_options = {"total": total, "unit": unit, "miniters": 0}
        self._bar_due = time.perf_counter() + _bar_delay(progress)
        self._bar: Any = None
        self._step = first_step
        self._pacer = Pacer()
        self._handles_signal = False

    def __enter__(self) -> Self:
        self._handles_signal = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._handles_signal:
            signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handles_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._bar is not None:
            self._bar.close()

    def _on_signal(self, *_: object) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        self.interrupted = True

    def start_chunk(self) -> int:
        """How many steps the next chunk may take."""
        return self._pacer.start_chunk()

    def end_chunk(self, step: int, **figures: float) -> None:
        """Note that the device has finished `step` steps; `figures` go beside the bar."""
        self._pacer.end_chunk(step - self._step)
        self._step = step
        if time.perf_counter() < self._bar_due:
            return
        if self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(initial=step, **self._bar_options)
        self._bar.set_postfix(figures, refresh=False)
        self._bar.update(step - self._bar.n)


def asks_to_stop(returned: Any) -> bool:
    """Only a boolean counts: a callback that ends in `file.write(...)` returns a number."""
    is_boolean = isinstance(returned, bool) or getattr(returned, "dtype", None) == "bool"
    return is_boolean and bool(returned)


def _bar_delay(progress: bool | None) -> float:
    if progress is None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        return BAR_DELAY_SECONDS if watched else float("inf")
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or None, got {progress!r}")
    return 0.0 if progress else float("inf")
