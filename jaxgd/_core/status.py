"""How a run ended, and how that is told to the caller."""

import enum
import warnings
from typing import Any


class Status(enum.IntEnum):
    """How a run ended. Under `jit` or `vmap` a status is an integer array of these values."""

    CONVERGED = 1
    STOPPED = 2
    MAX_STEPS = 3
    STALLED = 4
    DIVERGED = 5
    INTERRUPTED = 6


CAUSES_PER_STATUS = 100


class Cause(enum.IntEnum):
    """Why a run ended, as a number that a compiled loop can carry. The hundreds give the status."""

    RUNNING = 0
    OPTIMAL = 100
    STOP_RULE = 200
    CALLBACK = 201
    PATIENCE = 202
    DATA_ENDED = 203
    RESTORED = 204
    BUDGET_USED = 300
    OUT_OF_STEPS = 301
    OUT_OF_ROUNDS = 320
    NO_PROGRESS = 400
    NO_DESCENT = 410
    SADDLE = 411
    FLAT = 412
    ASYMPTOTE = 413
    TOL_TOO_SMALL = 414
    SHALLOW = 415
    NAN_NEARBY = 416
    INFEASIBLE = 417
    SEPARATED = 420
    FIT_STALLED = 421
    NOT_FINITE = 500
    BLOW_UP = 501
    BAD_START = 502
    NOT_A_MEAN = 503
    UNBOUNDED = 510
    CTRL_C = 600
    ERROR = 601


MESSAGES = {
    Cause.RUNNING: "The run is at step {steps}.",
    Cause.OPTIMAL: "The optimality test passed after {steps} steps.",
    Cause.STOP_RULE: "The stop rule ended the run after {steps} steps.",
    Cause.CALLBACK: "The callback ended the run after {steps} steps.",
    Cause.PATIENCE: (
        "The validation loss stopped improving, so the run ended after {steps} steps. "
        "The best parameters are returned."
    ),
    Cause.DATA_ENDED: (
        "The iterator ran out after {steps} steps, before the budget was used. "
        "Ask for fewer steps, or pass an iterable that can start again."
    ),
    Cause.RESTORED: "This is from a checkpoint of a run's first {steps} steps.",
    Cause.BUDGET_USED: "The run took all of its {steps} steps.",
    Cause.OUT_OF_STEPS: (
        "No minimum was reached in {steps} steps. Raise max_steps, or try another rate or rule."
    ),
    Cause.NO_PROGRESS: (
        "The parameters stopped changing after {steps} steps, short of a minimum. "
        "Try a larger rate, a wider dtype or another rule."
    ),
    Cause.NO_DESCENT: (
        "No lower point could be found after {steps} steps, yet the optimality test does not "
        "pass. The objective may have a kink here, a wrong gradient or too much rounding error. "
        "Smooth it, move an absolute value into penalty=, or use float64."
    ),
    Cause.SADDLE: (
        "After {steps} steps the gradient vanishes at a saddle, a maximum or a plateau, with "
        "lower points nearby. Choose another x0, or leave rule as None."
    ),
    Cause.FLAT: (
        "The objective does not change around x0, so there is no direction to follow. Check that "
        "it depends smoothly on the parameters, or choose another x0."
    ),
    Cause.ASYMPTOTE: (
        "After {steps} steps the objective has levelled off into a plateau, where its slope "
        "underflows or is too small to follow. Either x0 is too far from a minimum, or there is "
        "no minimum at a finite point. Choose another x0, or add a penalty or bounds."
    ),
    Cause.NAN_NEARBY: (
        "After {steps} steps the way down is blocked: just beyond this point the objective or its "
        "gradient is NaN or infinite. A power, root or logarithm of zero does this, also in the "
        "unused branch of a jnp.where. Keep zeros away from it, or add bounds."
    ),
    Cause.INFEASIBLE: (
        "The constraints seem infeasible: after {steps} steps no nearby point comes closer to "
        "meeting them. The worst is {worst}. Check that they agree with each other and with the "
        "bounds, or choose another x0."
    ),
    Cause.TOL_TOO_SMALL: (
        "A minimum was reached in {steps} steps, but rounding keeps the gradient above tol. "
        "Raise tol, leave it as None, or use float64."
    ),
    Cause.SHALLOW: (
        "After {steps} steps the objective still falls along a valley that is too shallow to "
        "follow in this precision. Use float64, make the parameters less correlated, as by "
        "centring the data, or add a penalty."
    ),
    Cause.OUT_OF_ROUNDS: (
        "The fit did not converge in {steps} steps. Raise max_rounds, add l2, use "
        "method='batch', or fix the family's delta or size."
    ),
    Cause.SEPARATED: (
        "The data are separated: after {steps} steps some slopes were still growing without "
        "bound, so no finite fit exists. Add a penalty with l2 or l1."
    ),
    Cause.FIT_STALLED: (
        "The fit did not converge: after {steps} steps it had stopped improving, short of a "
        "minimum. Add l2, use float64 and method='batch', or check that a custom loss is smooth."
    ),
    Cause.UNBOUNDED: (
        "The objective was still falling near the dtype's limit at step {steps}, so it seems to "
        "have no minimum. Check its sign, or add bounds or a penalty."
    ),
    Cause.NOT_FINITE: (
        "The run met NaN or infinity at step {steps}; the best finite point that it kept is "
        "returned. Lower the rate, clip the gradient or scale the data."
    ),
    Cause.BLOW_UP: (
        "The objective had grown out of control by step {steps}; the best point that the run "
        "kept is returned. Lower the rate, clip the gradient or scale the data."
    ),
    Cause.BAD_START: "The start, its value or its gradient is not finite. Choose another x0.",
    Cause.NOT_A_MEAN: (
        "microbatch changes this run's results, since the loss is not a mean over rows, or an "
        "integer in aux is not a sum over them. For a mean over tokens, pass weight=."
    ),
    Cause.CTRL_C: "The run was interrupted after {steps} steps.",
    Cause.ERROR: "An error ended the run after {steps} steps.",
}


class ConvergenceWarning(UserWarning):
    """A call returned without reaching what was asked of it."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a run. `result` holds the work done up to then."""

    def __init__(self, result: Any) -> None:
        super().__init__("the run was interrupted; this exception's .result holds its work")
        self.result = result


def warn_short(message: str, stacklevel: int = 3) -> None:
    """Warn that a call fell short. The default level suits a call from the public function."""
    warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
