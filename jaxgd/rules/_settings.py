"""Checks of a rule's settings, which a study may be tracing."""

import math

from jaxgd._core import checks
from jaxgd._core.tracers import is_tracer


def check_decays(**decays: object) -> None:
    """Refuse a moving average's decay that is not at least 0 and below 1."""
    _check_from_zero(decays, 1)


def check_not_negative(**settings: object) -> None:
    """Refuse a setting that is negative or not a finite number."""
    _check_from_zero(settings, math.inf)


def _check_from_zero(settings: dict[str, object], limit: float) -> None:
    for name, value in settings.items():
        if is_tracer(value):
            continue
        if not 0 <= checks.number_between(name, value, -math.inf, math.inf) < limit:
            below = f" and below {limit}" if limit < math.inf else ""
            raise ValueError(f"{name} must be at least 0{below}, got {value!r}")
