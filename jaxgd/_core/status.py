"""How a run ended, and how that is told to the caller."""

import enum
import warnings
from typing import Any, NamedTuple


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


# Remedies that `explain` leaves out for a run that cannot take them.
_WIDEN = " Or use float64."
_RETUNE = " With a rule, try another rate or another rule."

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
        "No minimum was reached in {steps} steps. Raise max_steps, or choose another x0." + _RETUNE
    ),
    Cause.NO_PROGRESS: (
        "The parameters stopped changing after {steps} steps, short of a minimum. "
        "Try a larger rate, a wider dtype or another rule."
    ),
    Cause.NO_DESCENT: (
        "No lower point could be found after {steps} steps, yet the optimality test does not "
        "pass. The objective may have a kink here, a wrong gradient, or too much error from "
        "rounding or from a solver inside it. Tighten that solver's tolerance, accept a small "
        "gradient with tol=, smooth the kink, or move an absolute value into penalty=." + _WIDEN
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
        "gradient is NaN or infinite, as at the edge of a root's or a logarithm's domain. Add "
        "bounds that keep the parameters inside it."
    ),
    Cause.INFEASIBLE: (
        "The constraints seem infeasible: after {steps} steps no nearby point comes closer to "
        "meeting them. The worst is {worst}. Check that they agree with each other and with the "
        "bounds, or choose another x0."
    ),
    Cause.TOL_TOO_SMALL: (
        "A minimum was reached in {steps} steps, but rounding keeps the gradient above tol. "
        "Raise tol, or leave it as None." + _WIDEN
    ),
    Cause.SHALLOW: (
        "After {steps} steps the objective still falls along a valley that is too shallow to "
        "follow in this precision. Make the parameters less correlated, as by centring the data, "
        "or add a penalty. If it holds a solver, tighten that solver's tolerance, or give tol=."
        + _WIDEN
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
        "At step {steps} the objective goes on falling up to the dtype's limit, so it seems to "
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


class Violation(NamedTuple):
    """How far a point is from meeting its worst constraint, and which one that is."""

    size: float
    constraint: int  # its place in the list
    entry: int  # the flat index in its array

    def __str__(self) -> str:
        return f"constraints[{self.constraint}], entry {self.entry}, by {self.size:.3g}"


def explain(cause: Cause, steps: int, *, is_float64: bool, violation: Violation | None) -> str:
    """Why a run ended, with those remedies that are open to it.

    `violation` is `None` for a run that has no constraints.
    """
    message = MESSAGES[cause].format(steps=f"{steps:,}", worst=violation)
    if is_float64:
        message = message.removesuffix(_WIDEN)
    if violation is not None:
        message = message.removesuffix(_RETUNE)
    is_settled = cause in (Cause.OPTIMAL, Cause.TOL_TOO_SMALL, Cause.INFEASIBLE, Cause.UNBOUNDED)
    if violation is not None and violation.size > 0 and not is_settled:
        message += f" The point is infeasible: it misses {violation}."
    return message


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
