"""JAX's table of the NumPy arrays that it has converted.

JAX converts a captured NumPy array once, and while any trace holds the result it hands that to
every other trace: at any precision, and after the array has been edited. The only public way to
empty the table is `jax.clear_caches`, which costs the caller every compiled program. But the table
holds each array and its conversion by weak references, whose callback drops the pair.
"""

import functools
import gc
import weakref
from typing import Any

import jax
import numpy as np


def forget() -> dict[int, np.ndarray]:
    """Empty the table. Returns each array that was in it, by the `id` of its conversion."""
    references = [x for x in gc.get_referents(*_table()) if isinstance(x, weakref.ref)]
    originals = {}
    for array, conversion in zip(references[::2], references[1::2], strict=True):
        original, converted, drop = array(), conversion(), conversion.__callback__
        if original is not None and converted is not None:
            originals[id(converted)] = original
            drop(conversion)
    return originals


@functools.cache
def _table() -> list[Any]:
    """The table in a list, found from an array that nobody else has seen."""
    probe = np.zeros(2, np.float32)
    traced = jax.make_jaxpr(lambda: probe)()

    def search() -> list[Any]:
        holders = gc.get_referrers(*weakref.getweakrefs(traced.consts[0]))
        return [x for x in holders if type(x).__name__ == "WeakKeyWeakValueCache"]

    if not (found := search()) and gc.get_freeze_count():  # the caller's `gc.freeze` hides it
        gc.unfreeze()
        found = search()
        gc.freeze()
    return found
