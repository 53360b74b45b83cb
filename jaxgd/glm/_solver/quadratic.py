"""The minimum of a quadratic model with the penalty, by an active set.

Once the sign of each slope is fixed the model is smooth, and a linear system gives its minimum.
Slopes whose sign that would change are set to 0, and those whose gradient outweighs the lasso are
let in. Many change at once where that lowers the model, and otherwise one.
"""

from typing import NamedTuple

import numpy as np

from jaxgd.glm._solver.hessian import Hessian
from jaxgd.glm._solver.inverse import column_scales
from jaxgd.glm._solver.problem import Penalty

TIE = 1e-11  # a gradient this close to the lasso's weight is not above it
INEXACT_CHANGES = 6  # of the active set, where each costs many passes over X


class Proposal(NamedTuple):
    """The `step` to the model's minimum, and its length where the Hessian is the identity.

    `fall` is what the model loses by it. Unless it is `whole`, the minimum lies further on.
    It `is_final` if the model is the objective itself, so that the step needs no second look.
    """

    step: np.ndarray
    distance: float
    fall: float
    whole: bool = True
    is_final: bool = False


class _Move(NamedTuple):
    """A step, its product with the Hessian, and the model's value after it."""

    step: np.ndarray
    bent: np.ndarray
    value: float


def minimize_model(
    hessian: Hessian,
    start: np.ndarray,
    gradient: np.ndarray,
    penalty: Penalty,
    movable: np.ndarray,
    guess: np.ndarray | None = None,
) -> Proposal:
    """`gradient` is that of the risk at `start`. `guess` is a step to begin from."""
    (l1, l2), kinked = penalty, penalty.l1 > 0
    gradient = gradient + l2 * start
    if not kinked.any():
        step = hessian.solve(movable, l2, -gradient)
        square = abs(float(gradient @ step))
        return Proposal(step, square**0.5, square / 2)

    def moved(step: np.ndarray) -> _Move:
        bent = hessian.times(step) + l2 * step
        end = start + step
        growth = np.where(start * end > 0, np.sign(start) * step, abs(end) - abs(start))
        return _Move(step, bent, step @ (gradient + bent / 2) + l1 @ growth)

    now = _Move(0 * start, 0 * start, 0.0) if guess is None else moved(guess)
    signs, scale = kinked * np.sign(start + now.step), column_scales(hessian.diagonal + l2)
    rank = len(start) if l2.any() else hessian.rank
    settled, last_value, whole = False, np.inf, False
    for count in range(100 + 10 * len(start) if hessian.is_exact else INEXACT_CHANGES):
        x, slope = start + now.step, gradient + now.bent
        if settled or not count:
            waiting = movable & kinked & (signs == 0)
            excess = waiting * np.maximum(abs(slope) - (1 + TIE) * l1, 0) / scale
            slack = 0 if hessian.is_exact else 0.01 * abs(now.step @ now.bent)
            # Among columns that tie, exchanges could go on for ever and gain nothing.
            is_idle = now.value >= last_value - 1e-13 * (l1 @ abs(now.step))
            if settled and (excess @ excess <= slack or is_idle):
                whole = True
                break
            last_value, entering = now.value if settled else np.inf, np.flatnonzero(excess)
            if len(entering) > (room := max(1, rank - int(np.count_nonzero(movable & ~waiting)))):
                entering = entering[np.argsort(-excess[entering])[:room]]
            signs[entering] = -np.sign(slope[entering])
        target = -(slope + l1 * signs)
        move = hessian.solve(movable & (~kinked | (signs != 0)), l2, target)
        crossing = np.flatnonzero(signs * (x + move) < 0)
        if settled := not len(crossing):
            now = moved(now.step + move)
            continue
        lengths = -x[crossing] / move[crossing]
        ordered = np.sort(lengths)
        sure = now.value - (ordered[0] - ordered[0] ** 2 / 2) * (target @ move)
        # The whole move, then up to ever earlier kinks. Up to the first, the model surely falls.
        trials = ordered[(len(ordered) - 1) >> np.arange(1, len(ordered).bit_length() + 1)]
        for length in (1.0, *trials):
            step, stopped = now.step + length * move, crossing[lengths <= length]
            step[stopped] = -start[stopped]
            after = moved(step) if length else now
            if length == ordered[0] or after.value < sure:
                break
        now, signs[stopped] = after, 0
    return Proposal(now.step, abs(float(now.step @ now.bent)) ** 0.5, -now.value, whole)
