"""Warnings that point at the caller's line, however deep in jaxgd they arise."""

import inspect
import warnings


def warn_caller(warning: Warning) -> None:
    """Give a warning from the nearest frame that is outside jaxgd."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] == "jaxgd":
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
