"""The log of a compiled loop: a row for each step, in a buffer of fixed length.

A row holds the step's `Summary`, the change in the winner's coefficients, and the numbers that are
carried from step to step: the nuisance, and then the mandatory coefficients.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgd.boosting._engine.parts import Parts
from jaxgd.boosting._engine.winner import widest

_MOST_STEPS, _MOST_ENTRIES = 1024, 2**18


class Summary(NamedTuple):
    """The scalars of one step. `risk` is what it reached, and `fall` is what it gained."""

    winner: ArrayLike
    predictor: ArrayLike
    rate: ArrayLike
    risk: ArrayLike
    fall: ArrayLike


SUMMARY_WIDTH = len(Summary._fields)


def buffer_length(parts: Parts, carried: int) -> int:
    """The most steps in one launch. It is fixed, so that no program depends on their number."""
    return max(1, min(_MOST_STEPS, _MOST_ENTRIES // max(widest(parts), carried)))


def empty_buffer(parts: Parts, carried: int) -> jax.Array:
    return jnp.zeros((buffer_length(parts, carried), SUMMARY_WIDTH + widest(parts) + carried))


def write_row(
    buffer: jax.Array, index: jax.Array, summary: Summary, change: jax.Array, carried: jax.Array
) -> jax.Array:
    """The buffer with one step written at `index`."""
    row = jnp.concatenate([jnp.array(summary, float), change, carried])
    return jax.lax.dynamic_update_index_in_dim(buffer, row, index, 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Log:
    """Steps on the host. Each property is a writable view of some columns of `rows`.

    `width` is the number of coefficients of the widest learner.
    """

    rows: np.ndarray
    width: int

    @classmethod
    def read(cls, buffer: jax.Array, steps: int, parts: Parts) -> Self:
        """A copy of the first `steps` rows of a loop's buffer."""
        return cls(np.array(np.asarray(buffer)[:steps]), widest(parts))

    @classmethod
    def joined(cls, logs: Sequence["Log"], parts: Parts, carried: int) -> Self:
        """The steps of all `logs`, of which there may be none."""
        no_rows = np.zeros((0, SUMMARY_WIDTH + widest(parts) + carried))
        return cls(np.concatenate([no_rows, *(log.rows for log in logs)]), widest(parts))

    def __len__(self) -> int:
        return len(self.rows)

    def _column(self, name: str) -> np.ndarray:
        return self.rows[:, Summary._fields.index(name)]

    @property
    def winners(self) -> np.ndarray:
        """Each step's learner, counted through all the parts."""
        return self._column("winner")

    @property
    def predictors(self) -> np.ndarray:
        return self._column("predictor")

    @property
    def rates(self) -> np.ndarray:
        return self._column("rate")

    @property
    def risk(self) -> np.ndarray:
        return self._column("risk")

    @property
    def falls(self) -> np.ndarray:
        return self._column("fall")

    @property
    def changes(self) -> np.ndarray:
        """Steps by coefficients, in the coordinates of the winner's part and padded with zeros."""
        return self.rows[:, SUMMARY_WIDTH : SUMMARY_WIDTH + self.width]

    @property
    def carried(self) -> np.ndarray:
        return self.rows[:, SUMMARY_WIDTH + self.width :]
