"""A Hessian whose systems are solved by conjugate gradients, for many sparse columns."""

import numpy as np

from jaxgd._core.inverse_hessian import SINGULAR, column_scales
from jaxgd.glm._solver.hessians.base import MatrixFree

DEFAULT_ITERATIONS = 250


class ConjugateGradients(MatrixFree):
    """The preconditioner is the diagonal. Systems are solved more exactly near the minimum.

    Attributes:
        unit: A Newton decrement that counts as far from the minimum.
        goal: The decrement at which the fit will end, so that no system needs to be more exact.
        ran_out: Whether `max_iterations` were ever too few.
    """

    is_direct = False
    unit = 1.0
    goal = 0.0
    max_iterations = DEFAULT_ITERATIONS
    ran_out = False

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        preconditioner = active / column_scales(self.diagonal + ridge) ** 2
        step, residual = np.zeros(len(active)), target.copy()
        direction = preconditioner * residual
        square = residual @ direction
        forcing = min(0.01, square**0.5 / self.unit)
        wanted = max(square * forcing, min(square, self.goal**2) / 100)
        for _ in range(self.max_iterations):
            if not square > wanted:
                return step
            product = self.times(direction) + ridge * direction
            curvature = direction @ product
            if not curvature > SINGULAR * square:  # only a kink can end a step this way
                return step if step.any() else direction / SINGULAR**0.5
            step += square / curvature * direction
            residual -= square / curvature * product
            scaled, before = preconditioner * residual, square
            square = residual @ scaled
            direction = scaled + square / before * direction
        self.ran_out = True
        return step
