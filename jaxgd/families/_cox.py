"""Cox's proportional hazards."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._models.design import columns
from jaxgd._models.design.inputs import Target
from jaxgd.families import _risk_sets
from jaxgd.families._base import Classes, Nuisance, Reader, numbers, settings_only
from jaxgd.families._curvature import Derivatives
from jaxgd.families._log_link import LogLink
from jaxgd.families._sample import Sample

# Times tie within this share of their size, as in R's coxph, and near 0 of a typical time's.
TIE_TOLERANCE, TIE_TOLERANCE_AT_ZERO = float(np.finfo(float).eps) ** 0.5, 1e-12
# In float32 that share is wide enough to hold real gaps, so those must also be this much larger.
FLOAT32_TIE_TOLERANCE, REAL_GAP_RATIO = float(np.finfo(np.float32).eps) ** 0.5, 50


@settings_only
class Cox(LogLink):
    """The partial likelihood. The fit is the log of the relative hazard.

    `y` is `(time, event)`, where `event` is true if it happened and false if the row is censored.
    `ties` is "breslow" or "efron". Efron's rule is the closer one where many times are equal; as
    in R's survival package, it gives tied events their mean weight. Times that differ only by
    rounding are equal.
    Rows have no loss of their own, so only `risk` and `mean_deviance` are defined.
    """

    ties: str = "breslow"
    name = "cox"
    is_coupled = True
    ignores_constant = True
    separation = "The events are separated from the rows still at risk"

    def __post_init__(self) -> None:
        checks.choice("ties", self.ties, ("breslow", "efron"))

    def read(self, y: Target, read: Reader, classes: Classes) -> tuple[np.ndarray, Classes]:
        if getattr(y, "shape", ())[1:] == (2,):
            y = tuple(columns.as_array("y", y).T)
        if not isinstance(y, tuple | list) or len(y) != 2:
            raise TypeError(f"y must be (time, event) for the cox family, got {type(y).__name__}")
        time = columns.as_numbers("time in y", read("time in y", y[0]))
        event = numbers("event in y", y[1], read)
        if (odd := (event != 0) & (event != 1)).any():
            raise ValueError(
                "y must be (time, event), with event 1 if it happened and 0 if the row is "
                f"censored; got an event of {event[odd][0]:g}"
            )
        return np.column_stack([_tie_near_times(time), event]), None

    def balanced(self, y: np.ndarray, classes: Classes) -> np.ndarray:
        return y[:, 1]

    def baseline_hazard(self, y: np.ndarray, weights: np.ndarray, f: np.ndarray) -> np.ndarray:
        """Rows of the event times, the log of the cumulative hazard at each, and any strata."""
        sample = self.sample(y, weights / weights.max())
        ordered, is_event = sample.y, sample.y.mass > 0
        sets = _risk_sets.RiskSets(ordered, sample.share, f)
        log_jumps = np.log(ordered.mass[is_event]) - sets.log_total[is_event]
        events = y[ordered.order[is_event]]
        times, strata = events[:, 0], events[:, 2:]
        by_stratum = np.split(log_jumps, np.flatnonzero(np.diff(strata, axis=0)) + 1)
        log_hazard = np.concatenate([np.logaddexp.accumulate(x) for x in by_stratum])
        is_last_of_ties = np.diff(ordered.first[is_event], append=-1) != 0
        return np.column_stack([times, log_hazard, strata])[is_last_of_ties].T

    def sample(self, y: np.ndarray, weights: np.ndarray) -> Sample:
        share = weights / weights.sum()
        return Sample(_risk_sets.arrange(y, share, self.ties == "efron"), share, weights.sum())

    def risk(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        y = sample.y
        log_hazard, total = _risk_sets.at_risk(y, sample.share, f)
        of_events = (sample.share * y.event)[y.order] * log_hazard
        return jnp.sum(y.mass * jnp.log(total * sample.total) - of_events)

    def mean_deviance(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return 2 * self.risk(sample, f, nuisance)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        y = sample.y
        log_hazard, total = _risk_sets.at_risk(y, sample.share, f)
        return y.event - (jnp.exp(log_hazard) * _risk_sets.exposure(y, y.mass / total))[y.place]

    def derivatives(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> Derivatives:
        y, events = sample.y, sample.share * sample.y.event
        sets = _risk_sets.RiskSets(y, sample.share, f)
        risk = y.mass @ (sets.log_total + np.log(sample.total)) - events @ f
        return Derivatives(float(risk), sets.diagonal - events, sets, nuisance)

    def at_risk(self, sample: Sample) -> np.ndarray:
        """The rows in some risk set. One that is censored before every event is in none."""
        y, places = sample.y, np.arange(len(sample.share))
        last_event = np.maximum.accumulate(np.where(y.mass > 0, places, -1))
        within = True if y.stratum is None else y.stratum[last_event] == y.stratum
        return ((last_event >= 0) & within)[y.place]

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        if not np.any(sample.y.mass):
            raise ValueError("y holds no event in the rows that are fitted: all are censored")
        return 0.0


def _tie_near_times(time: np.ndarray) -> np.ndarray:
    """Give times that differ only by rounding, as 50.2 - 50.1 and 61.3 - 61.2 do, the least one."""
    distinct, places = np.unique(time.astype(np.float64), return_inverse=True)
    sizes = np.minimum(abs(distinct[1:]), np.ptp(distinct))  # timestamps are far from their origin
    tolerance = TIE_TOLERANCE * sizes + TIE_TOLERANCE_AT_ZERO * np.median(abs(distinct))
    if time.dtype == np.float32:
        tolerance = np.maximum(tolerance, _float32_rounding(distinct))
    is_first = np.append(True, np.diff(distinct) > tolerance)
    return distinct[is_first][np.cumsum(is_first) - 1][places]


def _float32_rounding(distinct: np.ndarray) -> float:
    """The largest gap between these sorted times that is due to rounding, or 0 if none is.

    Rounding shows as narrow clusters of times, with far larger gaps between all the clusters.
    """
    if (distinct == np.round(distinct)).all():
        return 0.0
    gaps = np.diff(distinct)
    ordered = np.sort(gaps)
    sizes = np.minimum(np.maximum(abs(distinct), np.median(abs(distinct))), np.ptp(distinct))
    for gap in ordered[:-1][ordered[1:] > REAL_GAP_RATIO * ordered[:-1]][::-1]:
        is_first = np.append(True, gaps > gap)
        widths = distinct - distinct[is_first][np.cumsum(is_first) - 1]
        if (widths <= FLOAT32_TIE_TOLERANCE * sizes).all():
            return float(gap)
    return 0.0
