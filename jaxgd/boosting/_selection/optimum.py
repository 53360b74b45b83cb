"""The best step on a curve."""

import numpy as np

from jaxgd._core.status import warn_short


def first_minimum(curve: np.ndarray) -> int:
    """The first place where the curve has made all but a trace of its fall to the minimum.

    The units of y scale some curves and shift others, and neither moves that place.
    """
    lowest, first = np.min(curve), curve[np.argmax(np.isfinite(curve))]
    if not np.isfinite(lowest):
        return int(np.argmin(curve))
    fall = first - lowest
    trace = min(1e-8 * fall, 1e-4 * abs(lowest))  # the second is for a nearly exact fit
    tolerance = max(trace, 1e-24 * fall, 1e-14 * abs(lowest))
    return int(np.argmax(curve <= lowest + tolerance))


def warn_if_last(best: int, steps: int, criterion: str, remedy: str | None) -> None:
    """Warn if `best` is at the end of the path. `remedy` is a `steps` that searches further."""
    # A falling curve ripples, so its lowest point may lie a few steps short of the end.
    if best > 0.98 * steps:
        where = f"step, {steps:,}" if best == steps else f"steps, at {best:,} of {steps:,}"
        searching = f", or fit with steps={remedy!r}" if remedy else ""
        warn_short(
            f"the {criterion} is lowest at the last {where}, so the optimum may lie "
            f"further on. Take more steps{searching}.",
            stacklevel=4,
        )
