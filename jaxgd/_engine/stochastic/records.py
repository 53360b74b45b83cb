"""A stochastic run's history, gathered on the host from the figures of every step."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgd._core.result import History
from jaxgd._core.trees import PyTree
from jaxgd._engine.stochastic.safeguard import SCORED_STEPS, recent_steps
from jaxgd._engine.stochastic.step import Outcome, is_metric


@dataclasses.dataclass
class Records:
    """Record 0 is the first batch at the start; each later one sums the steps since the last.

    Columns are `step`, `sums` (rows, then each figure times the rows), `grad_norm` and a
    `params/<i>` for each leaf. Until the run ends, its last record may be off the stride.
    `last_batches` has the rows and the loss of each of the last few steps.
    """

    stride: int
    pieces: list[dict[str, np.ndarray]] = dataclasses.field(default_factory=list)
    epoch_sums: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    epoch_is_over: bool = False
    last_batches: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 2)))

    def add_start(
        self, step: int, figures: np.ndarray, grad_norm: Any, params: list[np.ndarray]
    ) -> None:
        sums = np.concatenate([[1.0], figures])[None]
        self._append(np.array([step]), sums, np.array([grad_norm]), [x[None] for x in params])

    def ends(self, start: int, stop: int) -> np.ndarray:
        """The steps after `start` at which a record falls, and `stop`."""
        first = (start // self.stride + 1) * self.stride
        return np.append(np.arange(first, stop, self.stride), stop)

    def add(
        self,
        start: int,
        sizes: np.ndarray,
        figures: list[np.ndarray],
        grad_norms: np.ndarray,
        params: list[np.ndarray],
        epoch_steps: int | None,
    ) -> None:
        """Take in the steps from `start` on, given an entry per step, and params per `ends`."""
        ends = self.ends(start, start + len(grad_norms))
        epoch_start = (ends[-1] - 1) // epoch_steps * epoch_steps if epoch_steps else -1
        if self.epoch_is_over or epoch_start >= start:
            self.epoch_sums, self.epoch_is_over = np.zeros(2), False
        with np.errstate(over="ignore", invalid="ignore"):
            sums = _weighted_sums(sizes, figures, np.append(0, ends[:-1] - start))
            in_epoch = _weighted_sums(sizes, figures[:1], np.array([max(0, epoch_start - start)]))
            self.epoch_sums = self.epoch_sums + in_epoch[0]
        last = np.broadcast_arrays(sizes[-SCORED_STEPS:], figures[0][-SCORED_STEPS:])
        self.last_batches = np.concatenate([self.last_batches, np.transpose(last)])[-SCORED_STEPS:]
        kept = [x[: len(ends)].copy() for x in params]
        self._append(ends, sums, grad_norms[ends - start - 1], kept)

    def _append(self, step: Any, sums: Any, grad_norm: Any, params: list[np.ndarray]) -> None:
        piece = {"step": step, "sums": sums, "grad_norm": grad_norm}
        piece |= {f"params/{i}": x for i, x in enumerate(params)}
        if self._ends_off_stride():
            last = self.pieces[-1]
            with np.errstate(over="ignore", invalid="ignore"):
                sums[0] += last["sums"][-1]
            self.pieces[-1] = {name: column[:-1].copy() for name, column in last.items()}
            if len(last["step"]) == 1:
                self.pieces.pop()
        self.pieces.append(piece)

    def _ends_off_stride(self) -> bool:
        past_start = len(self.pieces) > 1 or any(len(x["step"]) > 1 for x in self.pieces)
        return past_start and self.pieces[-1]["step"][-1] % self.stride != 0

    def columns(self) -> dict[str, np.ndarray]:
        if len(self.pieces) > 1:
            names = self.pieces[0]
            self.pieces = [{name: np.concatenate([x[name] for x in self.pieces]) for name in names}]
        return self.pieces[0]

    def coarsen(self, stride: int) -> None:
        """Merge the records down to those that a larger stride would have made."""
        self.stride = stride
        if not self.pieces:
            return
        columns = self.columns()
        on_stride = columns["step"] % self.stride == 0
        on_stride[[0, -1]] = True
        kept = np.flatnonzero(on_stride)
        merged = {name: column[kept] for name, column in columns.items()}
        with np.errstate(over="ignore", invalid="ignore"):
            merged["sums"] = np.add.reduceat(columns["sums"], np.append(0, kept[:-1] + 1))
        self.pieces = [merged]

    @property
    def train_loss(self) -> float:
        return self.epoch_sums[1] / self.epoch_sums[0] if self.epoch_sums[0] else np.nan

    @property
    def recent_loss(self) -> float:
        if not (self.pieces and len(self.last_batches)):
            return np.nan
        rows, losses = self.last_batches[-recent_steps(self.pieces[-1]["step"][-1]) :].T
        with np.errstate(over="ignore", invalid="ignore"):
            return rows @ losses / rows.sum()


def history_of(
    xp: Any, outcome: Outcome, step: Any, sums: Any, grad_norm: Any, params: PyTree
) -> History:
    """The history for these columns, given the shapes of a step's outcome."""
    means = iter((sums[:, 1:] / sums[:, :1]).T)
    value = next(means)
    metrics = jax.tree.map(lambda x: next(means) if is_metric(x) else None, outcome.aux)
    evaluations = step
    if outcome.trials is not None:
        trials = xp.rint(sums[:, -1]).astype(step.dtype)
        evaluations = step + xp.cumsum(trials) - trials[0]
    has_metrics = bool(jax.tree.leaves(metrics))
    return History(step, value, grad_norm, params, evaluations, metrics if has_metrics else None)


def _weighted_sums(sizes: np.ndarray, figures: list[np.ndarray], begins: np.ndarray) -> np.ndarray:
    """A row for each stretch of steps: its rows of data, then each figure times those rows."""
    if len(sizes) > 1:
        return np.stack([np.add.reduceat(x * sizes, begins) for x in (1, *figures)], axis=1)
    sums = [np.add.reduceat(x, begins, dtype=float) for x in figures]
    return np.stack([np.diff(begins, append=len(figures[0])), *sums], axis=1) * sizes
