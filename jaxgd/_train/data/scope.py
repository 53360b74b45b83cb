"""The surroundings in which the caller's loaders and data sets run, on whichever thread."""

import operator
import threading
from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
from jax.sharding import Mesh

from jaxgd._core import transfers
from jaxgd._core.tracers import under_transformation
from jaxgd._train.data.loader_parts import Generators

T = TypeVar("T")

_TURN_SECONDS = 60.0


class Scope(Protocol):
    """Runs the code of one loader or data set."""

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Call the caller's `function`."""

    def begin_pass(self) -> None:
        """Say that the data is about to be read from its start."""


class CallersScope:
    """Runs code under the mesh and the transfer guard of its making, one call at a time."""

    def __init__(self) -> None:
        mesh = None if under_transformation() else jax.sharding.get_mesh()
        self._mesh: Mesh | None = None if mesh is None or mesh.empty else mesh
        self._call = transfers.guarded_as_now(operator.call)
        self.turn = threading.Lock()

    def call(self, function: Callable[..., T], *args: object) -> T:
        with self.turn:
            return self.call_out_of_turn(function, *args)

    def call_out_of_turn(self, function: Callable[..., T], *args: object) -> T:
        if self._mesh is None:
            return self._call(function, *args)
        with jax.set_mesh(self._mesh):
            return self._call(function, *args)

    def begin_pass(self) -> None:
        """Nothing to do: random generators run on from pass to pass."""


class IsolatedScope:
    """Runs validation data on its own copy of the random generators' states.

    The training data is read meanwhile on another thread. If both drew from a global generator,
    the order of their draws would be a race. Each pass starts from the same states.
    """

    def __init__(self, shared: CallersScope, loader: object = None) -> None:
        self._shared, self._generators = shared, Generators(loader)
        self._is_needed = True
        self.start_here()

    def start_here(self) -> None:
        """Start each pass from the generators' present states."""
        self._start = self._own = self._generators.states()

    def begin_pass(self) -> None:
        self._own = self._start

    def end_if_unused(self) -> None:
        """Spare the cost of isolation if nothing has been drawn so far."""
        self._is_needed = self._own != self._start

    def call(self, function: Callable[..., T], *args: object) -> T:
        # The training data may itself be waiting for the run, as for a callback's answer.
        self._is_needed = self._is_needed and self._shared.turn.acquire(timeout=_TURN_SECONDS)
        if not self._is_needed:
            return self._shared.call_out_of_turn(function, *args)
        outside = self._generators.states()
        try:
            self._generators.restore(self._own)
            return self._shared.call_out_of_turn(function, *args)
        finally:
            self._own = self._generators.states()
            self._generators.restore(outside)
            self._shared.turn.release()
