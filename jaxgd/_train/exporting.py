"""Hand a run's arrays to the caller, on a CPU without a copy of the large ones."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.shards import Shards
from jaxgd._core.trees import PyTree, is_key
from jaxgd._train.keeping import is_large
from jaxgd._train.stepper import Stepper


class Exporter:
    """Makes the arrays of a result, which no later step may change.

    While NumPy has a view of a buffer, JAX copies it where it would have overwritten it. So a
    callback gets such views, and the run pays only for those that it keeps.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._layout = stepper, stepper.step.loss.layout
        self._views: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def exported(self, arrays: PyTree, shardings: PyTree, is_running: bool, is_own: bool) -> PyTree:
        """`arrays` as the caller expects them. `is_own` says that they are the run's state."""
        stepper, layout = self._stepper, self._layout
        if is_running and not stepper.replays:
            arrays = jax.tree.map(self._outlasting_steps, arrays)
        arrays = jax.tree.map(stepper.placement.export, arrays, shardings)
        if layout.returns_numpy and is_own and stepper.tables and stepper.is_on_one_cpu:
            in_place = self._viewed if is_running else self._given_away
            arrays = jax.tree.map(lambda x: in_place(x) if is_large(x) else x, arrays)
        return layout.export(arrays)

    def _outlasting_steps(self, x: jax.Array) -> jax.Array:
        """An array of the state, safe from the next steps, which reuse its buffer."""
        if self._layout.returns_numpy and not is_key(x):
            return x  # NumPy gets a copy or a view
        if self._stepper.is_on_one_cpu and is_large(x):
            return jax.device_put(self._viewed(x), x.sharding if x.committed else None)
        return jnp.copy(x)

    def _viewed(self, x: jax.Array) -> np.ndarray:
        """A read-only view of `x`."""
        return self._views.setdefault(x.unsafe_buffer_pointer(), Shards.of(x).parts[0].read())

    def _given_away(self, x: jax.Array) -> np.ndarray:
        """A writable array with the memory of `x`, unless a callback has kept a view of that."""
        if x.unsafe_buffer_pointer() in self._views:
            return np.array(x)
        return np.asarray(_Writable(self._viewed(x))).view(x.dtype).reshape(x.shape)


class _Writable:
    """The bytes of a read-only array, for NumPy to take as its own."""

    def __init__(self, view: np.ndarray) -> None:
        self._bytes = view.reshape(-1).view(np.uint8)
        interface = self._bytes.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}
