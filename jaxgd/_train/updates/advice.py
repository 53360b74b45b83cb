"""What a run is told about its tables: that a large leaf is none, or that `lazy` would pay."""

import inspect
import os
import warnings
import weakref

from jaxgd._core import call
from jaxgd._core.trees import PyTree, named_leaves
from jaxgd._jax.tables import TracedLoss

# From this many rows, a leaf was probably meant as a table: if it is gathered, or in any case.
_GATHERED_ROWS, _ROWS = 1_000, 10_000
_PACKAGE = os.path.dirname(os.path.dirname(call.__file__)) + os.sep

_told: weakref.WeakKeyDictionary[call.Call, set[str]] = weakref.WeakKeyDictionary()


def explain_dense_leaves(traced: TracedLoss, params: PyTree) -> None:
    """Warn of each large leaf that is updated whole, or of the largest if none is a table."""
    named = named_leaves(params, "x0")
    largest = max(range(len(named)), key=lambda i: named[i][1].size)
    for index, (path, x) in enumerate(named):
        rows = len(x) if x.ndim else 0
        is_large = rows >= _ROWS or (rows >= _GATHERED_ROWS and traced.gathers_like(index))
        if index in traced.tables:
            if is_large and (name := traced.whole_read(index)):
                tell_once(
                    f"lazy writes only some rows of {path}, but the loss reads all of it at each "
                    f"step (in `{name}`). If that is for a metric, compute it in validation_loss."
                )
        elif is_large or (index == largest and not traced.tables):
            reason = traced.obstacle(index) if x.ndim else "has only scalars to train"
            tell_once(
                f"lazy updates all of {path}, of shape {x.shape}, at each step. It is not a table, "
                f"since the loss {reason}."
            )


def is_first_time(topic: str) -> bool:
    """Whether the public call in progress has not yet asked this. Its step is traced many times."""
    this = call.current()
    told = set() if this is None else _told.setdefault(this, set())
    is_new = topic not in told
    told.add(topic)
    return is_new


def tell_once(message: str) -> None:
    """Warn at the line that called jaxgd, once in that call."""
    if not is_first_time(message):
        return
    frame, level, outermost = inspect.currentframe(), 1, 1
    while frame is not None:
        outermost = level if frame.f_code.co_filename.startswith(_PACKAGE) else outermost
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=outermost + 1)
