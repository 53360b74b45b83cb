"""The search for the constant with the least risk, where no formula gives it."""

from collections.abc import Callable

import numpy as np

MAX_STRIDES = 200


def downhill_root(slope: Callable[[float], float], guess: float, stride: float) -> float | None:
    """Walk downhill from `guess` until the slope changes sign, and return its root, if it has one.

    `slope` is positive where the risk falls as the constant grows. `stride` is the first step.
    """
    from scipy.optimize import brentq

    direction = np.sign(slope(guess))
    if direction == 0 or stride == 0:
        return guess
    for _ in range(MAX_STRIDES):
        further = guess + direction * stride
        ahead = direction * slope(further)
        if not np.isfinite(ahead):
            stride /= 4
        elif ahead > 0:
            guess, stride = further, 2 * stride
        else:
            return float(brentq(slope, guess, further, xtol=1e-16 * stride, maxiter=500))
    return None
