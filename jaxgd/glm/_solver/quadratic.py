"""The minimum of a quadratic model with the penalty, by an active set.

Once the sign of each slope is fixed the model is smooth, and a linear system gives its minimum.
Slopes whose sign that would change are set to 0, and those whose gradient outweighs the lasso are
let in. Many change at once where that lowers the model, and otherwise one.
"""

from typing import NamedTuple

import numpy as np

from jaxgd._core.inverse_hessian import column_scales
from jaxgd.glm._solver.hessians.base import Hessian
from jaxgd.glm._solver.problem import Penalty

TIE = 1e-11  # a gradient this close to the lasso's weight is not above it
ITERATIVE_CHANGES = 6  # of the active set, where each costs many passes over X


class Proposal(NamedTuple):
    """The step to the minimum of a quadratic model.

    Attributes:
        decrement: The step's length in the Hessian's norm.
        decrease: What the model loses by it.
        is_solved: Whether it reaches that minimum. Otherwise the minimum lies further on.
        is_exact: Whether the model is the objective itself, so that the step needs no check.
    """

    step: np.ndarray
    decrement: float
    decrease: float
    is_solved: bool = True
    is_exact: bool = False


class _Trial(NamedTuple):
    """A step, its product with the Hessian and the ridge, and the model's value after it."""

    step: np.ndarray
    product: np.ndarray
    value: float


def minimize_model(
    hessian: Hessian,
    *,
    start: np.ndarray,
    gradient: np.ndarray,
    penalty: Penalty,
    movable: np.ndarray,
    guess: np.ndarray | None = None,
) -> Proposal:
    """Minimise the model around `start`, where the risk has this `gradient`.

    `guess` is a step to begin from.
    """
    gradient = gradient + penalty.l2 * start
    if penalty.l1.any():
        return _ActiveSet(hessian, start, gradient, penalty, movable).minimize(guess)
    step = hessian.solve(movable, penalty.l2, -gradient)
    square = abs(float(gradient @ step))
    return Proposal(step, decrement=square**0.5, decrease=square / 2)


class _ActiveSet:
    """The model of a lasso. `gradient` includes the ridge's."""

    def __init__(
        self,
        hessian: Hessian,
        start: np.ndarray,
        gradient: np.ndarray,
        penalty: Penalty,
        movable: np.ndarray,
    ) -> None:
        self._hessian, self._start, self._gradient = hessian, start, gradient
        self._l1, self._l2, self._movable = penalty.l1, penalty.l2, movable
        self._has_lasso = penalty.l1 > 0
        self._scale = column_scales(hessian.diagonal + penalty.l2)
        self._rank = len(start) if penalty.l2.any() else hessian.rank

    def minimize(self, guess: np.ndarray | None) -> Proposal:
        start, hessian, l1 = self._start, self._hessian, self._l1
        now = _Trial(0 * start, 0 * start, 0.0) if guess is None else self._trial(guess)
        signs = self._has_lasso * np.sign(start + now.step)
        signs_hold, is_solved, last_value = False, False, np.inf
        for count in range(100 + 10 * len(start) if hessian.is_direct else ITERATIVE_CHANGES):
            slope = self._gradient + now.product
            if signs_hold or not count:
                inactive = self._movable & self._has_lasso & (signs == 0)
                excess = inactive * np.maximum(abs(slope) - (1 + TIE) * l1, 0) / self._scale
                if signs_hold and self._is_minimum(now, excess, last_value):
                    is_solved = True
                    break
                last_value = now.value if signs_hold else np.inf
                entering = self._entering(excess, inactive)
                signs[entering] = -np.sign(slope[entering])
            target = -(slope + l1 * signs)
            active = self._movable & (~self._has_lasso | (signs != 0))
            move = hessian.solve(active, self._l2, target)
            crossing = np.flatnonzero(signs * (start + now.step + move) < 0)
            signs_hold = not len(crossing)
            if signs_hold:
                now = self._trial(now.step + move)
            else:
                now, zeroed = self._stop_at_kinks(now, move, crossing, gain=target @ move)
                signs[zeroed] = 0
        decrement = abs(float(now.step @ now.product)) ** 0.5
        return Proposal(now.step, decrement=decrement, decrease=-now.value, is_solved=is_solved)

    def _trial(self, step: np.ndarray) -> _Trial:
        start, end = self._start, self._start + step
        product = self._hessian.times(step) + self._l2 * step
        growth = np.where(start * end > 0, np.sign(start) * step, abs(end) - abs(start))
        return _Trial(step, product, step @ (self._gradient + product / 2) + self._l1 @ growth)

    def _is_minimum(self, now: _Trial, excess: np.ndarray, last_value: float) -> bool:
        """Whether no slope at 0 has a gradient in `excess` of the lasso, or none gains by it."""
        slack = 0 if self._hessian.is_direct else 0.01 * abs(now.step @ now.product)
        # Among columns that tie, exchanges could go on for ever and gain nothing.
        gained_nothing = now.value >= last_value - 1e-13 * (self._l1 @ abs(now.step))
        return bool(excess @ excess <= slack or gained_nothing)

    def _entering(self, excess: np.ndarray, inactive: np.ndarray) -> np.ndarray:
        """The slopes to let in: those with the most excess, as far as the rank has room."""
        entering = np.flatnonzero(excess)
        room = max(1, self._rank - int(np.count_nonzero(self._movable & ~inactive)))
        if len(entering) > room:
            return entering[np.argsort(-excess[entering])[:room]]
        return entering

    def _stop_at_kinks(
        self, now: _Trial, move: np.ndarray, crossing: np.ndarray, gain: float
    ) -> tuple[_Trial, np.ndarray]:
        """Go along `move`, holding at 0 the slopes that cross it. Returns those too.

        The whole move is tried first, and then ever earlier kinks. Up to the first kink the model
        surely falls, at the initial rate `gain`, and a longer move must do better.
        """
        lengths = -(self._start + now.step)[crossing] / move[crossing]
        kinks = np.sort(lengths)
        value_at_first = now.value - (kinks[0] - kinks[0] ** 2 / 2) * gain
        halved_places = (len(kinks) - 1) >> np.arange(1, len(kinks).bit_length() + 1)
        for length in (1.0, *kinks[halved_places]):
            step, zeroed = now.step + length * move, crossing[lengths <= length]
            step[zeroed] = -self._start[zeroed]
            after = self._trial(step) if length else now
            if length == kinks[0] or after.value < value_at_first:
                break
        return after, zeroed
