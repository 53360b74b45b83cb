"""What decides a loader's order: its `set_epoch` and its random generators.

PyTorch is never imported here. A program that uses it has done so already.
"""

import contextlib
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from jaxgd._train.data.loader_state import decoded, encoded

RandomStates: TypeAlias = dict[str, object]  # by the generator's name


class HasEpochs(Protocol):
    def set_epoch(self, epoch: int) -> object: ...


class _LastRun(NamedTuple):
    first_epoch: int
    last_epoch: int


_last_runs: weakref.WeakKeyDictionary[HasEpochs, _LastRun] = weakref.WeakKeyDictionary()


class Epochs:
    """Calls `set_epoch` on a loader, or else on its samplers and its data set.

    Epochs count from the one that the caller has set. One that an earlier run left behind is not
    the caller's, so a repeated call sees the same orders.
    """

    def __init__(self, loader: object) -> None:
        parts = [x for x in _parts(loader).values() if callable(getattr(x, "set_epoch", None))]
        if parts and parts[0] is loader:
            parts = [loader]
        self._first_epochs = [(part, _callers_epoch(part)) for part in parts]

    def begin(self, number: int) -> None:
        """Announce the run's pass of this number."""
        for part, first in self._first_epochs:
            part.set_epoch(first + number)
            with contextlib.suppress(TypeError):  # it has no hash, or no weak references
                _last_runs[part] = _LastRun(first, first + number)


def _callers_epoch(part: HasEpochs) -> int:
    epoch = getattr(part, "epoch", None)
    if not isinstance(epoch, int | np.integer) or epoch < 0:
        return 0
    with contextlib.suppress(TypeError, KeyError):
        if _last_runs[part].last_epoch == epoch:
            return _last_runs[part].first_epoch
    return int(epoch)


class _Generator(NamedTuple):
    get: Callable[[], object]  # a state that `==` can compare
    set: Callable[[Any], object]


class Generators:
    """The global random generators of Python, NumPy and PyTorch, and a PyTorch loader's own."""

    def __init__(self, loader: object = None) -> None:
        self._by_name = {
            "python": _Generator(random.getstate, random.setstate),
            "numpy": _Generator(
                lambda: encoded(np.random.get_state(legacy=False)),
                lambda state: np.random.set_state(decoded(state)),
            ),
        }
        if (torch := sys.modules.get("torch")) is not None:
            own = {name: getattr(x, "generator", None) for name, x in _parts(loader).items()}
            for name, generator in ({"torch": torch.default_generator} | own).items():
                if isinstance(generator, torch.Generator):
                    self._by_name[name] = _torch_generator(generator)

    def states(self) -> RandomStates:
        """A copy of each generator's state."""
        return {name: generator.get() for name, generator in self._by_name.items()}

    def changed_since(self, earlier: RandomStates) -> RandomStates:
        """The states that differ from `earlier` ones."""
        return {name: state for name, state in self.states().items() if state != earlier[name]}

    def restore(self, states: RandomStates) -> None:
        """Set the generators that `states` names."""
        for name, generator in self._by_name.items():
            if name in states:
                generator.set(states[name])


def _torch_generator(generator: Any) -> _Generator:
    def restore(state: bytes) -> None:
        tensor = sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy())
        generator.set_state(tensor)

    return _Generator(lambda: generator.get_state().numpy().tobytes(), restore)


def _parts(loader: object) -> dict[str, Any]:
    """The loader, and the distinct objects that it has under PyTorch's names."""
    found = {"loader": loader}
    for path in ("sampler", "batch_sampler", "batch_sampler.sampler", "sampler.sampler", "dataset"):
        part = loader
        for name in path.split("."):
            part = getattr(part, name, None)
        if part is not None and not any(part is x for x in found.values()):
            found[path] = part
    return found
