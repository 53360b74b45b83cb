"""Empty JAX's table of the NumPy arrays that it has converted.

JAX converts a captured NumPy array once, and while any trace holds the result it hands that to
every other trace: at any precision, and after the array has been edited. The only public way to
empty the table is `jax.clear_caches`, which costs the caller every compiled program. But the table
holds each array and its conversion by weak references, whose callback drops the pair.

All of that is private to JAX, so it is tried on an array of jaxgd's own before it is trusted.
"""

import functools
import gc
import weakref

import jax
import numpy as np

from jaxgd._jax.guard import require_of_jax

_TABLE_TYPE = "WeakKeyWeakValueCache"


def forget() -> dict[int, np.ndarray]:
    """Empty the table, and return each array that was in it by the `id` of its conversion."""
    return _empty(_table())


def _empty(table: object) -> dict[int, np.ndarray]:
    references = [x for x in gc.get_referents(table) if isinstance(x, weakref.ref)]
    originals = {}
    for to_original, to_conversion in zip(references[::2], references[1::2], strict=True):
        original, conversion = to_original(), to_conversion()
        if original is not None and conversion is not None:
            originals[id(conversion)] = original
            to_conversion.__callback__(to_conversion)
    return originals


@functools.cache
def _table() -> object:
    """Find the table from an array that nobody else has seen, and check that it can be emptied."""
    probe = np.zeros(2, np.float32)
    conversion = _converted(probe)
    table = None if conversion is None else _table_that_holds(conversion)
    try:
        works = _empty(table).get(id(conversion)) is probe and _converted(probe) is not conversion
    except (TypeError, ValueError):  # its references are not in pairs, or have no callback
        works = False
    require_of_jax(
        works,
        fact="empty the cache of converted NumPy arrays",
        risk="a function could be run on an array's old values, or in the wrong precision",
    )
    return table


def _converted(array: np.ndarray) -> object | None:
    """What a trace holds in place of an array that it captured."""
    return next(iter(jax.make_jaxpr(lambda: array)().consts), None)


def _table_that_holds(conversion: object) -> object | None:
    def search() -> object | None:
        holders = gc.get_referrers(*weakref.getweakrefs(conversion))
        return next((x for x in holders if type(x).__name__ == _TABLE_TYPE), None)

    table = search()
    if table is None and gc.get_freeze_count():  # the caller's `gc.freeze` hides it
        gc.unfreeze()
        table = search()
        gc.freeze()
    return table
