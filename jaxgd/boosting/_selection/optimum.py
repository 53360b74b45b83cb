"""The best step on a curve."""

import numpy as np

from jaxgd._core.status import warn_short


def first_minimum(curve: np.ndarray) -> int:
    """The first place that only rounding separates from the minimum."""
    lowest = np.min(curve)
    return int(np.argmax(curve <= lowest + 1e-12 * abs(lowest)))


def warn_if_last(best: int, steps: int, criterion: str, remedy: str) -> None:
    # A falling curve ripples, so its lowest point may lie a few steps short of the end.
    if best > 0.98 * steps:
        where = f", {steps:,}" if best == steps else f"s, at {best:,} of {steps:,}"
        warn_short(
            f"the {criterion} is lowest at the last step{where}, so the optimum may lie "
            f"further on. Take more steps, or fit with steps={remedy!r}.",
            stacklevel=4,
        )
