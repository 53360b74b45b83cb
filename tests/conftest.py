import contextlib
import gc
import os
import signal

import jax
import pytest

from jaxgd._core import hardware

os.environ.setdefault("MPLBACKEND", "Agg")
# A job that a shell starts in the background ignores Ctrl-C, which some tests send to themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Compiled programs fill the heap, and looking it over would take a tenth of the time.
gc.set_threshold(100_000, 50, 100)

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compilations.append(1)
)

_CPU = hardware.CPU


def pytest_addoption(parser):
    parser.addoption(
        "--as-accelerator", action="store_true", help="take an accelerator's code paths on the CPU"
    )


def pytest_configure(config):
    if config.getoption("as_accelerator"):
        hardware.CPU = hardware.ACCELERATOR


@pytest.fixture(autouse=True)
def global_settings_are_untouched():
    before = dict(jax.config.values)
    yield
    assert dict(jax.config.values) == before


@pytest.fixture
def on_the_cpu(monkeypatch):
    """For a test of a CPU's own sizes or rounding, on a machine that may have a GPU."""
    monkeypatch.setattr(hardware, "CPU", _CPU)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def compilations():
    """`with compilations() as seen:` leaves one item in `seen` for each XLA compilation."""

    @contextlib.contextmanager
    def watch():
        seen, start = [], len(_compilations)
        yield seen
        seen.extend(_compilations[start:])

    return watch
