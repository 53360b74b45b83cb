"""What a run returns."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from jaxgd._core import result_file
from jaxgd._core.status import CAUSES_PER_STATUS, Cause, Status, Violation, explain
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import Array, PyTree

_NOT_SAVED = ("rule_state", "aux", "last_params")
_WORSENED = (
    "The loss ended well above its value at the start. Unless it is meant to rise, as in a min-max "
    "problem, lower the rate, clip the gradient or scale the data."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class History:
    """Evenly strided records of a run. Record 0 is the start and the last record is the end.

    Every leaf has one row per record, except `validation` and each of `validation_metrics`, whose
    rows match `validation_step`.
    """

    step: Any
    value: Any
    grad_norm: Any
    params: PyTree = None
    evaluations: Any = None
    metrics: PyTree = None
    validation: Any = None
    validation_step: Any = None
    validation_metrics: Any = None
    seconds: Any = None  # in an eager `train`, the time since the run began

    def __repr__(self) -> str:
        kept = [f.name for f in dataclasses.fields(self) if getattr(self, f.name) is not None]
        return f"History({np.shape(self.step)[-1]} records of {', '.join(kept)})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The answer of a run and an account of how it ended. An immutable pytree.

    A number is a NumPy or JAX scalar, or an array with one for each lane of a `vmap`. The fields
    from `aux` on are `None` for the calls that do not fill them.
    """

    params: PyTree
    value: Any
    steps: Any
    evaluations: Any
    grad_norm: Any
    cause: Any  # a `Cause`, which `status` and `message` put into words
    history: History
    rule_state: PyTree
    aux: PyTree = None
    state: PyTree = None
    train_loss: Any = None
    recent_loss: Any = None
    last_params: PyTree = None
    worsened: Any = None
    covariance: Any = None
    standard_errors: PyTree = None
    violation: Any = None
    multipliers: Any = None
    worst_constraint: Any = None  # its place in the list, and the flat index of its worst entry

    @property
    def status(self) -> Any:
        """A `Status`; an integer array while traced or batched; `None` while still running."""
        code = self.cause // CAUSES_PER_STATUS
        if not _is_plain_scalar(code):
            return code
        return Status(int(code)) if code else None

    @property
    def converged(self) -> Any:
        """Whether the optimality test passed."""
        passed = self.cause // CAUSES_PER_STATUS == Status.CONVERGED
        return bool(passed) if _is_plain_scalar(passed) else passed

    @property
    def message(self) -> Any:
        """The cause of the end and a remedy; a list of them for a batch of runs."""
        is_float64 = getattr(self.value, "dtype", None) == np.float64
        each = np.vectorize(_explain, otypes=[object])
        worst = (0, 0) if self.violation is None else np.moveaxis(self.worst_constraint, -1, 0)
        return each(
            self.cause, self.steps, is_float64, self.worsened, self.violation, *worst
        ).tolist()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `jaxgd.load` opens, and so does safetensors alone.

        Each array is named by its path, as in `params.layers.0.weight`, `state.mean` and
        `history.value`. `rule_state`, `aux` and `last_params` are left out. If the model is split
        among processes, all of them must call this, and the first one writes the file.
        """
        fields = {name: getattr(self, name) for name in saved_fields(Result)}
        fields |= {f"history.{name}": getattr(self.history, name) for name in saved_fields(History)}
        summary = {}
        if _is_plain_scalar(self.cause):
            summary = {
                "status": self.status.name if self.status else "RUNNING",
                "message": self.message,
            }
        result_file.write(path, fields, summary)

    def __repr__(self) -> str:
        if not _is_plain_scalar(self.cause):
            return f"Result(status={self.status}, value={self.value}, steps={self.steps})"
        names = ("value", "train_loss", "recent_loss", "grad_norm", "violation")
        numbers = {name: getattr(self, name) for name in names}
        parts = [self.status.name if self.status else "RUNNING", f"steps={int(self.steps)}"]
        parts += [f"{name}={float(x):.6g}" for name, x in numbers.items() if _is_plain_scalar(x)]
        return f"Result({', '.join(parts)})\n  {self.message}"


def saved_fields(owner: type[Result] | type[History]) -> list[str]:
    """The fields that a file holds as trees of their own."""
    return [x.name for x in dataclasses.fields(owner) if x.name not in (*_NOT_SAVED, "history")]


def _is_plain_scalar(x: Array | None) -> bool:
    """Whether `x` is one number that can be read, and so neither traced nor batched."""
    return x is not None and not is_tracer(x) and np.ndim(x) == 0


def _explain(
    cause: int,
    steps: int,
    is_float64: bool,
    worsened: bool | None,
    violation: float | None,
    constraint: int,
    entry: int,
) -> str:
    """The message of one run."""
    worst = None if violation is None else Violation(float(violation), constraint, entry)
    message = explain(Cause(int(cause)), int(steps), is_float64=is_float64, violation=worst)
    return f"{message} {_WORSENED}" if worsened else message
