"""Errors that compiled code raises through a callback, as `equinox.error_if` and diffrax do."""

import contextlib
import logging
from collections.abc import Iterator

import jax

from jaxgd._core.trees import PyTree
from jaxgd._jax.callbacks import CALLBACK_PRIMITIVES
from jaxgd._jax.jaxprs import all_equations
from jaxgd._jax.staging import Staged

# The backward rule of a `custom_vjp` is in no jaxpr until it is used, and often holds a callback.
_MAY_CALL_PYTHON = {*CALLBACK_PRIMITIVES, "custom_vjp_call"}
_LOGGERS = ("jax._src.callback", "jax._src.debugging")


def may_raise(tree: PyTree) -> bool:
    """Whether a `Staged` function in `tree` can run Python, and so raise, once it is compiled."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Staged))
    jaxprs = [x.program.jaxpr for x in nodes if isinstance(x, Staged)]
    return any(x.primitive.name in _MAY_CALL_PYTHON for j in jaxprs for x in all_equations(j))


def is_callback_error(error: Exception) -> bool:
    """Whether `error` is XLA's report of an ordinary exception in a callback."""
    if not isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        return False
    asks_to_exit = original_message(error).startswith(("KeyboardInterrupt", "SystemExit"))
    return "CpuCallback error" in str(error) and not asks_to_exit


def original_message(error: Exception) -> str:
    """The first line of the callback's own exception, which XLA reports after its traceback."""
    from_last_frame = str(error).rpartition('\n  File "')[2].splitlines()
    return next((line for line in from_last_frame[1:] if not line.startswith(" ")), str(error))


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """Keep JAX from logging each exception of a callback. The error that it raises has it all."""

    def keeps(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    loggers = [logging.getLogger(name) for name in _LOGGERS]
    for logger in loggers:
        logger.addFilter(keeps)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(keeps)
