"""Cox's proportional hazards."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._models.design import columns
from jaxgd._models.design.inputs import PerRow, Target
from jaxgd.families._base import Classes, Nuisance, Reader, numbers, settings_only
from jaxgd.families._curvature import Derivatives
from jaxgd.families._log_link import LogLink
from jaxgd.families._risk_sets import EVENT, STOP, STRATUM, arrange, linked_sets
from jaxgd.families._risk_sums import RiskSets, at_risk, exposure
from jaxgd.families._sample import Sample

# Times tie within this share of their size, as in R's coxph, and near 0 of a typical time's.
TIE_TOLERANCE, TIE_TOLERANCE_AT_ZERO = float(np.finfo(float).eps) ** 0.5, 1e-12
# In float32 that share is wide enough to hold real gaps, so those must also be this much larger.
FLOAT32_TIE_TOLERANCE, REAL_GAP_RATIO = float(np.finfo(np.float32).eps) ** 0.5, 50


@settings_only
class Cox(LogLink):
    """The partial likelihood. The fit is the log of the relative hazard.

    `y` is `(time, event)`, where `event` is true if it happened and false if the row is censored.
    For late entry or covariates that change, it is `(start, stop, event)`: the row is at risk after
    `start`, up to and including `stop`.

    `ties` is "breslow" or "efron". Efron's rule is the closer one where many times are equal; as
    in R's survival package, it gives tied events their mean weight, so an event of weight 3 is not
    three tied events. Times that differ only by rounding are equal. In float32 that holds if the
    real gaps are all over 50 times the rounding, as they are for days in a lifetime.

    A GLM predicts the hazard relative to the mean row, or with `intercept=False` to a row of zeros
    and first levels.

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
        if getattr(y, "shape", ())[1:] in ((2,), (3,)):
            y = tuple(columns.as_array("y", y).T)
        if not isinstance(y, tuple | list) or len(y) not in (2, 3):
            raise TypeError(
                "y must be (time, event) or (start, stop, event) for the cox family, got "
                f"{type(y).__name__}"
            )
        names = ("time",) if len(y) == 2 else ("start", "stop")
        times = [_read_times(f"{name} in y", x, read) for name, x in zip(names, y, strict=False)]
        event = numbers("event in y", y[-1], read)
        if (odd := (event != 0) & (event != 1)).any():
            raise ValueError(
                f"y must be ({', '.join(names)}, event), with event 1 if it happened and 0 if the "
                f"row is censored; got an event of {event[odd][0]:g}"
            )
        if len(times) == 1:
            start, stop = np.full(len(event), -np.inf), _tie_near_times(times[0])
        else:
            start, stop = _read_intervals(*times)
        return np.column_stack([stop, event, start]), None

    def balanced(self, y: np.ndarray, classes: Classes) -> np.ndarray:
        return y[:, EVENT]

    def baseline_hazard(self, y: np.ndarray, sample: Sample, f: np.ndarray) -> np.ndarray:
        """Rows of the event times, the log of the cumulative hazard at each, and any strata."""
        events = sample.y.events
        log_jumps = np.log(events.mass) - RiskSets(sample.y, f).log_total
        times, strata = y[events.case, STOP], y[events.case, STRATUM:]
        ends_stratum = np.diff(strata, axis=0).any(axis=1)
        by_stratum = np.split(log_jumps, np.flatnonzero(ends_stratum) + 1)
        log_hazard = np.concatenate([np.logaddexp.accumulate(x) for x in by_stratum])
        is_last_of_ties = np.append(ends_stratum | (np.diff(times) != 0), True)
        return np.compress(is_last_of_ties, np.vstack([times, log_hazard, strata.T]), axis=1)

    def sample(self, y: np.ndarray, weights: np.ndarray) -> Sample:
        share = weights / weights.sum()
        return Sample(arrange(y, share, self.ties == "efron"), share, weights.sum())

    def risk(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        y = sample.y
        log_hazard, total = at_risk(y, sample.share, f)
        return jnp.sum(y.mass * jnp.log(total * sample.total) - sample.share * y.event * log_hazard)

    def mean_deviance(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return 2 * self.risk(sample, f, nuisance)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        y = sample.y
        log_hazard, total = at_risk(y, sample.share, f)
        return y.event - jnp.exp(log_hazard) * exposure(y, y.mass / total)

    def derivatives(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> Derivatives:
        sets, events = RiskSets(sample.y, f), sample.share * sample.y.event
        return Derivatives(_risk(sample, sets, events @ f), sets.diagonal - events, sets, nuisance)

    def half_deviance(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> float:
        return _risk(sample, RiskSets(sample.y, f), (sample.share * sample.y.event) @ f)

    def linked_sets(self, y: np.ndarray, share: np.ndarray) -> np.ndarray:
        return linked_sets(y, share)

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        if not np.any(sample.y.mass):
            raise ValueError("y holds no event in the rows that are fitted: all are censored")
        return 0.0


def _risk(sample: Sample, sets: RiskSets, fit_of_events: float) -> float:
    return float(sample.y.events.mass @ (sets.log_total + np.log(sample.total)) - fit_of_events)


def _read_times(label: str, values: PerRow, read: Reader) -> np.ndarray:
    try:
        return columns.as_numbers(label, read(label, values))
    except TypeError as error:
        raise TypeError(
            f"{label} must hold numbers. Turn dates or durations into time since an origin, as in "
            "(date - enrolled) / np.timedelta64(1, 'D')."
        ) from error


def _read_intervals(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and the stops, tied with one another where they differ only by rounding."""
    tied_start, tied_stop = np.split(_tie_near_times(np.append(start, stop)), 2)
    if (is_empty := tied_stop <= tied_start).any():
        row = np.argmax(is_empty)
        but = ", which differ only by rounding" if stop[row] > start[row] else ""
        raise ValueError(
            f"stop must be after start in y, but in {np.count_nonzero(is_empty):,} of "
            f"{len(stop):,} rows it is not. The first, at position {row:,}, has start "
            f"{start[row]:g} and stop {stop[row]:g}{but}."
        )
    return tied_start, tied_stop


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
