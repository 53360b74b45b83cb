"""Turn a loop's log, which is in the coordinates of its parts, into a path in the units of X."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxgd._models.design.matrix import as_sparse
from jaxgd.boosting._engine.log import Log
from jaxgd.boosting._engine.parts import Parts, Standardised
from jaxgd.boosting._engine.strides import Strides
from jaxgd.boosting._path import BoostingPath
from jaxgd.boosting._specification import Specification
from jaxgd.families._sample import Sample


class Start(NamedTuple):
    """Step 0: the family's `constant`, and the risk, nuisance and mandatory coefficients there."""

    constant: np.ndarray
    risk: float
    nuisance: np.ndarray
    mandatory: np.ndarray

    @property
    def carried(self) -> np.ndarray:
        """The numbers that a log carries from step to step."""
        return np.append(self.nuisance, self.mandatory)


class Recorder:
    """Collects the steps of one fit, whose learners under the sample's own weights are `parts`."""

    def __init__(self, spec: Specification, sample: Sample, parts: Parts, start: Start) -> None:
        self._spec, self._sample, self._parts, self._start = spec, sample, parts, start
        self._logs: list[Log] = []
        self._centres, self._strides = [np.zeros(0)], [np.zeros(0)]

    def add(
        self, logs: Sequence[Log], parts_by_predictor: Sequence[Parts], strides: Strides | None
    ) -> None:
        """Record steps that were all taken with these parts, and these `strides` if any."""
        log = self._joined(logs)
        centres = np.zeros(len(log))
        for place, parts in enumerate(parts_by_predictor):
            winners = np.where(log.predictors == place, log.winners, -1).astype(int)
            _to_units_of_x(parts, winners, log.changes, centres)
        own = log.predictors.astype(int), log.winners.astype(int)
        self._strides.append(np.ones(len(log)) if strides is None else strides.values[own])
        if strides is not None and (is_pooled := strides.pools[own]).any():
            log.changes[is_pooled], centres[is_pooled] = _with_means(log.changes[is_pooled])
        self._logs.append(log)
        self._centres.append(centres)

    def path(self, constant_risk: float, to_slopes: scipy.sparse.sparray | None) -> BoostingPath:
        """The path of all recorded steps.

        Args:
            constant_risk: The part of the risk that depends on y alone.
            to_slopes: Turns mandatory coefficients into an intercept and slopes, if there are any.
        """
        spec, start, log = self._spec, self._start, self._joined(self._logs)
        places = log.winners.astype(int)
        winners = spec.store.numbers[places].astype(np.int32)
        is_used = np.arange(log.width) < spec.candidates.widths[winners, None]
        carried = np.vstack([start.carried, log.carried])
        nuisance, fitted = np.split(carried, [start.nuisance.size], axis=1)
        mandatory, mandatory_spreads = self._mandatory_slopes(fitted, to_slopes)
        return BoostingPath(
            candidates=spec.candidates,
            start=start.constant,
            step_length=spec.step_length,
            winners=winners,
            predictors=log.predictors.astype(np.int32),
            increments=log.changes[is_used],
            centres=np.concatenate(self._centres) + spec.store.shift[places],
            spreads=1 / _scales(self._parts, places),
            rates=log.rates.copy(),
            strides=np.concatenate(self._strides),
            falls=log.falls.copy(),
            risk=np.append(start.risk, log.risk) + constant_risk,
            nuisance=nuisance.reshape(len(carried), *start.nuisance.shape).copy(),
            mandatory=mandatory,
            mandatory_spreads=mandatory_spreads,
        )

    def _joined(self, logs: Sequence[Log]) -> Log:
        return Log.joined(logs, self._parts, len(self._start.carried))

    def _mandatory_slopes(
        self, fitted: np.ndarray, to_slopes: scipy.sparse.sparray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The intercept and slopes at each step, and the standard deviations of their columns."""
        spec = self._spec
        shape = len(fitted), spec.predictor_count
        if to_slopes is None:
            return np.zeros((*shape, 0)), np.zeros(0)
        slopes = (fitted.reshape(-1, to_slopes.shape[0]) @ to_slopes).reshape(*shape, -1)
        terms = as_sparse(spec.candidates.mandatory_columns(spec.table)[1:].T)
        means, variances = terms.moments(self._sample.share[: len(spec.table)])
        if spec.family.is_coupled:  # the loss ignores a constant, so the fit is centred
            slopes[..., 0] = -slopes[..., 1:] @ means
        return np.ascontiguousarray(slopes), np.sqrt(variances)


def _to_units_of_x(
    parts: Parts, winners: np.ndarray, changes: np.ndarray, centres: np.ndarray
) -> None:
    """Rewrite `changes` and fill in `centres`, in place. Steps with the winner -1 are skipped."""
    first = 0
    for part in parts:
        steps = np.flatnonzero((winners >= first) & (winners < first + part.count))
        own = winners[steps] - first
        first += part.count
        if isinstance(part, Standardised):
            changes[steps, 0] *= np.asarray(part.scale)[own]
            centres[steps] = np.asarray(part.centre)[own]
            continue
        for j in np.unique(own).tolist():
            won = steps[own == j], slice(part.width)
            changes[won] = part.in_units_of_x(j, changes[won])


def _with_means(changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Steps of random effects, with each one's mean for the levels that have no rows; the means."""
    is_seen = changes != 0
    means = changes.sum(axis=1) / np.maximum(is_seen.sum(axis=1), 1)
    return np.where(is_seen, changes, means[:, None]), means


def _scales(parts: Parts, winners: np.ndarray) -> np.ndarray:
    """What standardises each winner's column, or 1 for a block."""
    each = [x.scale if isinstance(x, Standardised) else np.ones(x.count) for x in parts]
    return np.concatenate(each)[winners]
