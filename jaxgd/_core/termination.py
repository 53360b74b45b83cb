"""Put off SIGTERM, which Slurm and Kubernetes send before they kill a job, until work is saved."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType

# `jax.distributed` installs its handler in C, where Python's `signal` can neither see nor restore
# it. These two functions of Python's C API can.
_get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class DeferredTermination:
    """From its creation until `close`, SIGTERM only calls `notify`. Use it in the main thread."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify, self._process = notify, os.getpid()
        self._c_handler = _get_c_handler(signal.SIGTERM)
        self._handler = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process:
            self._notify()
        else:  # a loader's forked worker has inherited this handler, and has nothing to save
            self.close(terminate=True)

    def close(self, terminate: bool) -> None:
        """Put the earlier handler back. To `terminate` calls it, or else ends the process."""
        signal.signal(signal.SIGTERM, self._handler)
        if not terminate:
            _set_c_handler(signal.SIGTERM, self._c_handler)
            return
        # A process that a signal ends does not flush its output.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        signal.raise_signal(signal.SIGTERM)
