"""A response with its weights, and its means and quantiles."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.trees import PyTree
from jaxgd._jax.launch import launch
from jaxgd._jax.xla_options import QUICK_TO_COMPILE

FEW_ROWS = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A response with weights: `share` sums to 1, and `total` is what the weights summed to."""

    y: PyTree
    share: Any
    total: Any

    def mean(self, values: jax.Array) -> jax.Array:
        """The weighted mean over the rows, in compiled code."""
        return jnp.dot(self.share, values, precision="highest")

    def launch(self, fun: Callable[..., PyTree], *args: PyTree, **static: Any) -> PyTree:
        """Run a program that makes a few passes over these rows. If few, it is not optimised."""
        options = QUICK_TO_COMPILE if len(self.share) <= FEW_ROWS else ()
        return launch(fun, *args, cpu_options=options, **static)


def mean(sample: Sample, values: np.ndarray) -> float:
    """A weighted mean on the host. It avoids BLAS, whose idle threads would compete with XLA's."""
    return float(np.sum(sample.share * values))


def weighted_quantile(values: np.ndarray, share: np.ndarray, q: float) -> float:
    """The minimiser of the pinball loss; the middle of them if there are many."""
    values, share = values[share > 0], share[share > 0]
    order = np.argsort(values)
    below = np.cumsum(share[order])
    rounding = len(values) * np.finfo(float).eps
    ends = np.searchsorted(below[:-1], [q - rounding, q + rounding])
    return float(np.mean(values[order[ends]]))
