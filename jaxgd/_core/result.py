"""What a run returns."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from jaxgd._core import result_file, transfers
from jaxgd._core.deferred import deferrable
from jaxgd._core.entries import entries_of, entry_names
from jaxgd._core.estimates import Estimate, estimates_table, quantile
from jaxgd._core.printing import Text
from jaxgd._core.status import CAUSES_PER_STATUS, Cause, Status, Violation, explain
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import Array, PyTree, is_inexact

FEW_PARAMETERS = 12  # a printed result shows so many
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
    covariance: Any = deferrable()
    standard_errors: PyTree = deferrable()
    violation: Any = None
    multipliers: Any = None
    worst_constraint: Any = None  # its place in the list, and the flat index of its worst entry
    degrees_of_freedom: Any = deferrable()  # of the standard errors; infinite for `absolute_sigma`

    @property
    @transfers.explicit()
    def status(self) -> Any:
        """A `Status`; an integer array while traced or batched; `None` while still running."""
        code = self.cause // CAUSES_PER_STATUS
        if not _is_plain_scalar(code):
            return code
        return Status(int(code)) if code else None

    @property
    @transfers.explicit()
    def converged(self) -> Any:
        """Whether the optimality test passed."""
        passed = self.cause // CAUSES_PER_STATUS == Status.CONVERGED
        return bool(passed) if _is_plain_scalar(passed) else passed

    @property
    @transfers.explicit()
    def message(self) -> Any:
        """The cause of the end and a remedy; a list of them for a batch of runs."""
        is_float64 = getattr(self.value, "dtype", None) == np.float64
        each = np.vectorize(_explain, otypes=[object])
        worst = (0, 0) if self.violation is None else np.moveaxis(self.worst_constraint, -1, 0)
        return each(
            self.cause, self.steps, is_float64, self.worsened, self.violation, *worst
        ).tolist()

    @transfers.explicit()
    def summary(self, level: float = 0.95) -> str:
        """For `least_squares`, a table of each estimate, its standard error and its interval."""
        if not _is_plain_scalar(self.cause):
            raise ValueError("summary() takes one finished result, not a batch or a traced one")
        if self.standard_errors is None:
            raise ValueError(
                "this result has no standard errors, which only least_squares gives, for up to "
                "2,048 parameters. For a likelihood, use jaxgd.uncertainty(nll, result).summary()."
            )
        values = dict(zip(entry_names(self.params), entries_of(self.params), strict=True))
        names, errors = entry_names(self.standard_errors), entries_of(self.standard_errors)
        freedom, rows = float(self.degrees_of_freedom), []
        reach = quantile(level, freedom)
        for name, error in zip(names, errors, strict=True):
            value, margin = values[name], reach * error if error else 0
            mark = "undetermined" if np.isinf(error) else ""
            rows.append(Estimate(name, value, error, value - margin, value + margin, mark))
        headline = f"Least squares: value {float(self.value):.6g}; "
        headline += "absolute sigma" if np.isinf(freedom) else f"{freedom:,.0f} degrees of freedom"
        note = "" if self.converged else f"The fit has not converged. {self.message}"
        return Text.of(headline, *estimates_table(rows, level), note=note)

    @transfers.explicit()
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

    @transfers.explicit()
    def __repr__(self) -> str:
        if not _is_plain_scalar(self.cause):
            return f"Result(status={self.status}, value={self.value}, steps={self.steps})"
        names = ("value", "train_loss", "recent_loss", "grad_norm", "violation")
        numbers = {name: getattr(self, name) for name in names}
        parts = [self.status.name if self.status else "RUNNING", f"steps={int(self.steps)}"]
        parts += [f"{name}={float(x):.6g}" for name, x in numbers.items() if _is_plain_scalar(x)]
        return "\n  ".join([f"Result({', '.join(parts)})", self.message, *_few(self.params)])


def saved_fields(owner: type[Result] | type[History]) -> list[str]:
    """The fields that a file holds as trees of their own."""
    return [x.name for x in dataclasses.fields(owner) if x.name not in (*_NOT_SAVED, "history")]


def _few(params: PyTree) -> list[str]:
    """A line for each parameter, if there are few and this process can read them."""
    leaves = list(filter(is_inexact, jax.tree.leaves(params)))
    if sum(x.size for x in leaves) > FEW_PARAMETERS or not all(map(_is_readable, leaves)):
        return []
    pairs = zip(entry_names(params), entries_of(params), strict=True)
    return [f"{name} = {value:.7g}" for name, value in pairs]


def _is_readable(x: Array) -> bool:
    if is_tracer(x) or not isinstance(x, jax.Array):
        return not is_tracer(x)
    return not x.is_deleted() and (x.is_fully_addressable or x.is_fully_replicated)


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
