"""The host's part between chunks of compiled steps: pacing, the progress bar and signals.

A chunk's length is an input of the compiled loop, so compile time does not grow with the steps.
"""

import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, Self

from jaxgd._core.termination import DeferredTermination

if TYPE_CHECKING:
    from tqdm.auto import tqdm

CHUNK_SECONDS = 0.25  # a compiled loop cannot be cancelled, so this bounds the wait for Ctrl-C
MAX_GROWTH = 32
BAR_DELAY_SECONDS = 2.0


class Pacer:
    """Chooses chunk lengths that take about `CHUNK_SECONDS`, starting from one step."""

    def __init__(self) -> None:
        self._steps = 1
        self._start = time.perf_counter()

    def start_chunk(self) -> int:
        """Start the clock, and return how many steps the chunk may take."""
        self._start = time.perf_counter()
        return self._steps

    def end_chunk(self, taken: int) -> None:
        """Set the next chunk's length from the time that `taken` steps have needed."""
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

    If the loop `saves` its work, SIGTERM is put off in the same way. It sets `terminated` too, and
    takes effect when the block ends, so save inside the block.

        with Driver(total, progress) as driver:
            while step < total and not driver.interrupted:
                carry = run_until(carry, min(total, step + driver.start_chunk()))
                step = int(carry.step)
                driver.end_chunk(step, loss=float(carry.loss))
    """

    def __init__(
        self,
        total: int | None,
        progress: bool | None,
        first_step: int = 0,
        unit: str = "step",
        saves: bool = False,
    ) -> None:
        self.interrupted = self.terminated = False
        self._saves = saves
        self._termination: DeferredTermination | None = None
        # Without `miniters`, tqdm would draw nothing new until another step is taken.
        self._bar_options = {"total": total, "unit": unit, "miniters": 0}
        self._bar_due = time.perf_counter() + _bar_delay(progress)
        self._bar: tqdm | None = None
        self._step = first_step
        self._pacer = Pacer()
        self._handles_ctrl_c = False

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self  # only the main thread may handle signals
        if self._saves and signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:
            self._termination = DeferredTermination(self.terminate)
        self._handles_ctrl_c = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._handles_ctrl_c:
            signal.signal(signal.SIGINT, self._on_ctrl_c)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handles_ctrl_c:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._bar is not None:
            self._bar.close()
        termination, self._termination = self._termination, None
        if termination is not None:
            termination.close(self.terminated)

    def terminate(self) -> None:
        """Act as on SIGTERM, as when another process of the run has received it."""
        self.interrupted = self.terminated = True

    def finish(self, succeeded: bool) -> None:
        """Close the bar. A notebook shows it green if the run `succeeded`, and else red."""
        if self._bar is None:
            return
        self._bar.close()
        # tqdm's own choice says only whether the count has reached the total.
        if (widgets := getattr(self._bar, "container", None)) is not None:
            widgets.children[1].bar_style = "success" if succeeded else "danger"

    def _on_ctrl_c(self, *_: object) -> None:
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


def asks_to_stop(returned: object) -> bool:
    """Whether a callback returned `True`. A number, as from `file.write(...)`, does not count."""
    is_boolean = isinstance(returned, bool) or getattr(returned, "dtype", None) == "bool"
    return is_boolean and bool(returned)


def _bar_delay(progress: bool | None) -> float:
    if progress is None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        return BAR_DELAY_SECONDS if watched else float("inf")
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or None, got {progress!r}")
    return 0.0 if progress else float("inf")
