"""Fields of a dataclass that are computed when they are first read."""

import threading
from collections.abc import Callable
from typing import Any

from jaxgd._core.trees import PyTree


class Deferred:
    """Stands for the values of several fields, which `compute` gives by name."""

    def __init__(self, compute: Callable[[], dict[str, PyTree]]) -> None:
        self._compute: Callable[[], dict[str, PyTree]] | None = compute
        self._values: dict[str, PyTree] = {}
        self._lock = threading.Lock()

    def values(self) -> dict[str, PyTree]:
        with self._lock:
            if self._compute is not None:
                self._values, self._compute = self._compute(), None  # which frees its data
        return self._values

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Deferred, (self.values().copy,)


class _Deferrable:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> PyTree:
        value = None if instance is None else vars(instance).get(self._name)
        return value.values()[self._name] if isinstance(value, Deferred) else value

    def __set__(self, instance: object, value: PyTree) -> None:
        vars(instance)[self._name] = value


def deferrable() -> Any:
    """A field that may be given a `Deferred`. Its default is `None`."""
    return _Deferrable()
