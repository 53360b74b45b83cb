"""Cox's proportional hazards."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._design import columns
from jaxgd.families._base import Classes, Reader, Sample, numbers, settings_only
from jaxgd.families._log_link import LogLink


class Survival(NamedTuple):
    """Events, the rows in order of time, and the first and last place there of each row's time."""

    event: Any
    order: Any
    first: Any
    last: Any


@settings_only
class Cox(LogLink):
    """The partial likelihood, with Breslow's ties. The fit is the log of the relative hazard.

    `y` is `(time, event)`, where `event` is true if it happened and false if the row is censored.
    Rows have no loss of their own, so only `risk` and `mean_deviance` are defined.
    """

    name = "cox"
    is_coupled = True
    separation = "The events are separated from the rows still at risk"

    def read(self, y: Any, read: Reader, classes: Classes) -> tuple[np.ndarray, Classes]:
        if getattr(y, "shape", ())[1:] == (2,):
            y = tuple(columns.as_array("y", y).T)
        if not isinstance(y, tuple | list) or len(y) != 2:
            raise TypeError(f"y must be (time, event) for the cox family, got {type(y).__name__}")
        time, event = numbers("time in y", y[0], read), numbers("event in y", y[1], read)
        if (odd := (event != 0) & (event != 1)).any():
            raise ValueError(
                "y must be (time, event), with event 1 if it happened and 0 if the row is "
                f"censored; got an event of {event[odd][0]:g}"
            )
        return np.column_stack([time, event]), None

    def strata(self, y: np.ndarray, classes: Classes) -> np.ndarray:
        return y[:, 1]

    def baseline_hazard(self, y: np.ndarray, weights: np.ndarray, f: np.ndarray) -> np.ndarray:
        """Breslow's estimate: the event times, and the log of the cumulative hazard at each."""
        (time, event), f, weights = y[weights > 0].T, f[weights > 0], weights[weights > 0]
        order = np.argsort(time)
        at_risk = np.logaddexp.accumulate((f + np.log(weights))[order][::-1])[::-1]
        times, which = np.unique(time[event > 0], return_inverse=True)
        events = np.bincount(which, weights[event > 0])
        jumps = np.log(events) - at_risk[np.searchsorted(time[order], times)]
        return np.stack([times, np.logaddexp.accumulate(jumps)])

    def sample(self, y: np.ndarray, weights: np.ndarray) -> Sample:
        time, event = y.T
        order = np.argsort(time)
        first = np.searchsorted(time[order], time, "left")
        last = np.searchsorted(time[order], time, "right") - 1
        return Sample(Survival(event, order, first, last), weights / weights.sum(), weights.sum())

    def risk(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        log_hazard, at_risk = _risk_sets(sample, f)
        return sample.mean(sample.y.event * (jnp.log(at_risk * sample.total) - log_hazard))

    def mean_deviance(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return 2 * self.risk(sample, f, nuisance)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        y = sample.y
        log_hazard, at_risk = _risk_sets(sample, f)
        baseline = jnp.cumsum((sample.share * y.event / at_risk)[y.order])
        return y.event - jnp.exp(log_hazard) * baseline[y.last]

    def at_risk(self, sample: Sample) -> np.ndarray:
        """The rows in some risk set. One that is censored before every event is in none."""
        y = sample.y
        return y.first >= y.first[sample.share * y.event > 0].min()

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        if not np.any(sample.share * sample.y.event):
            raise ValueError("y holds no event in the rows that are fitted: all are censored")
        return 0.0


def _risk_sets(sample: Sample, f: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`f` shifted so that it cannot overflow, and the hazard still at risk at each event."""
    y, counted = sample.y, sample.share > 0
    log_hazard = jnp.where(counted, f - jnp.max(jnp.where(counted, f, -jnp.inf)), 0)
    at_risk = lax.cumsum((sample.share * jnp.exp(log_hazard))[y.order], reverse=True)[y.first]
    return log_hazard, jnp.where(counted & (y.event > 0), at_risk, 1)
