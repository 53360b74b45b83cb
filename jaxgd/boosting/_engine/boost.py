"""One fit under one vector of weights. A fold or a subsample is just another vector."""

from typing import Protocol

import numpy as np

from jaxgd._core.driver import Driver
from jaxgd.boosting._engine import gram_loop
from jaxgd.boosting._engine.gradient_loop import GradientLoop, Problem
from jaxgd.boosting._engine.kinked_steps import ScaledGradientLength, SearchedLength, is_straight
from jaxgd.boosting._engine.log import Log, buffer_length
from jaxgd.boosting._engine.mandatory import read_mandatory_columns
from jaxgd.boosting._engine.parts import Parts
from jaxgd.boosting._engine.recording import Recorder, Start
from jaxgd.boosting._engine.residuals import outlier_threshold
from jaxgd.boosting._engine.scoring import ScoringWeights, next_renewal
from jaxgd.boosting._engine.step_length import GradientLength, NewtonLength, StepLength
from jaxgd.boosting._engine.strides import PartStrides, Remainder, Strides
from jaxgd.boosting._path import BoostingPath
from jaxgd.boosting._specification import Specification
from jaxgd.families._base import Family
from jaxgd.families._joint import Joint
from jaxgd.families._sample import Sample


class Loop(Protocol):
    """A way to take steps. The `first_` attributes are those of step 0."""

    first_risk: float
    first_nuisance: np.ndarray
    first_mandatory: np.ndarray
    strides: PartStrides | None

    def advance(self, count: int) -> Log:
        """Take up to `count` more steps, and perhaps none."""

    def remainder(self, place: int) -> Remainder:
        """What the predictor at `place` has left to fit."""


def boost(
    spec: Specification,
    weights: np.ndarray,
    steps: int,
    driver: Driver,
    *,
    steps_before: int = 0,
    distinct: int | None = None,
) -> BoostingPath:
    """The path of `steps` steps. Ctrl-C ends it early, and so do `distinct` different winners.

    `steps_before` is how far earlier fits have moved the driver.
    """
    return _Fit(spec, weights, driver, steps_before, distinct).run(steps)


class _Fit:
    """Chooses the loop for one fit, and runs it in chunks."""

    def __init__(
        self,
        spec: Specification,
        weights: np.ndarray,
        driver: Driver,
        steps_before: int,
        distinct: int | None,
    ) -> None:
        self._spec, self._driver, self._steps_before = spec, driver, steps_before
        self._step, self._distinct = 0, distinct
        self._winners: set[tuple[float, float]] = set()
        padding = spec.store.rows - len(weights)
        y = _repeat_last(spec.observations.y, padding)
        offset = _repeat_last(spec.observations.offset, padding)
        self._sample = sample = spec.family.sample(y, np.pad(weights, (0, padding)))
        self._family = family = spec.family.traced(sample)
        self._parts = spec.store.parts(sample.share)
        constant = family.best_constant(sample, offset) if spec.start is None else spec.start
        self._mandatory, self._to_slopes = None, None
        if names := spec.candidates.mandatory:
            self._mandatory, self._to_slopes = read_mandatory_columns(
                spec.table, names, sample.share
            )
        self._scoring = None
        if isinstance(family, Joint) and family.locations and spec.step_length == "newton":
            self._scoring = ScoringWeights(
                family, sample, spec.store.parts, self._parts, spec.predictor_count
            )
        self._next_renewal = np.inf if self._scoring is None else next_renewal(0)
        self._strides = None
        if spec.step_length == "newton" and spec.candidates.blocks:
            self._strides = Strides(spec, sample.share)
        self._loop = loop = self._choose_loop(np.array(constant, float), offset)
        self._start = Start(
            np.array(constant, float), loop.first_risk, loop.first_nuisance, loop.first_mandatory
        )
        if not np.isfinite(loop.first_risk):
            raise ValueError(
                f"the {family.name} loss is not finite at the start, "
                f"{', '.join(f'{x:g}' for x in np.ravel(constant))}; check y, offset and start"
            )

    def _choose_loop(self, constant: np.ndarray, offset: np.ndarray) -> Loop:
        spec, family, sample, parts = self._spec, self._family, self._sample, self._parts
        options = spec.store.cpu_options
        if family.is_least_squares and self._mandatory is None and gram_loop.suits(parts):
            residual = sample.y - offset - constant
            return gram_loop.GramLoop(sample.share, parts, residual, spec.rate, options)
        f, barred = family.fit_at(constant, offset), spec.candidates.barred
        problem = Problem(
            family=family,
            sample=sample,
            rule=_step_rule(spec, family, sample, f),
            rate=np.float64(spec.rate),
            mandatory=self._mandatory,
            barred=None if barred is None else barred[:, spec.store.numbers],
        )
        return GradientLoop(problem, parts, f, self._scoring, options)

    @property
    def _parts_by_predictor(self) -> list[Parts]:
        if self._scoring is None:
            return [self._parts] * self._spec.predictor_count
        return self._scoring.parts

    def run(self, steps: int) -> BoostingPath:
        recorder = Recorder(self._spec, self._sample, self._parts, self._start)
        strides = self._strides
        while self._goes_on(steps):
            # Several predictors soon need strides, so one program is compiled, with them.
            if strides and (len(strides.values) > 1 or strides.values.max() > 1):
                self._loop.strides = strides.on_device(self._parts_by_predictor)
            review = strides.next_review if strides else np.inf
            logs = self._advance_to(int(min(steps, self._next_renewal, review)))
            recorder.add(logs, self._parts_by_predictor, strides)
            if self._goes_on(steps):
                self._adapt(logs)
        return recorder.path(self._family.constant(self._sample), self._to_slopes)

    def _adapt(self, logs: list[Log]) -> None:
        """Review the strides and renew Fisher's weights, if these steps have made that due."""
        if self._strides:
            self._strides.count_wins(logs)
            if self._step == self._strides.next_review:
                self._strides.review(self._parts_by_predictor, self._loop.remainder)
        if self._step == self._next_renewal:
            assert self._scoring and isinstance(self._loop, GradientLoop)
            self._scoring.renew(self._loop.f)
            self._next_renewal = next_renewal(self._step)

    def _goes_on(self, last_step: int) -> bool:
        has_enough = self._distinct is not None and len(self._winners) >= self._distinct
        return self._step < last_step and not has_enough and not self._driver.interrupted

    def _advance_to(self, last_step: int) -> list[Log]:
        logs, longest = [], buffer_length(self._parts, len(self._start.carried))
        while self._goes_on(last_step):
            count = min(last_step - self._step, self._driver.start_chunk(), longest)
            if self._distinct:  # short chunks, so as not to run far past the last winner needed
                count = min(count, 32 + self._step // 2)
            log = self._loop.advance(count)
            self._check_finite(log)
            logs.append(log)
            self._step += len(log)
            if self._distinct:
                self._winners.update(zip(log.winners, log.predictors, strict=True))
            if len(log):
                self._driver.end_chunk(self._steps_before + self._step)
        return logs

    def _check_finite(self, log: Log) -> None:
        if not (finite := np.isfinite(log.rows).all(axis=1)).all():
            raise ValueError(
                f"the {self._family.name} loss or its gradient stopped being finite at step "
                f"{self._step + 1 + int(np.argmin(finite)):,}; check the loss, or lower the rate"
            )


def _step_rule(spec: Specification, family: Family, sample: Sample, f: np.ndarray) -> StepLength:
    """The rule for the length of a step that suits the loss and the caller's `step_length`."""
    # The Gaussian Newton step is the gradient step.
    by_gradient = spec.step_length == "gradient" or family.is_least_squares
    straight = family.is_kinked
    if family.can_be_straight and (spec.candidates.mandatory or not by_gradient):
        straight = is_straight(family, sample, f)
    if straight and spec.candidates.mandatory:
        raise ValueError(
            f"mandatory columns are refitted by Newton's method, but the {family.name} loss has no "
            "curvature; use a smooth one, such as Huber or Expectile"
        )
    if by_gradient and family.is_kinked:
        return ScaledGradientLength(outlier_threshold(sample, f))
    if by_gradient:
        return GradientLength()
    if straight:
        return SearchedLength.at(sample, f)
    return NewtonLength(outlier_threshold(sample, f) if family.can_be_straight else None)


def _repeat_last(values: np.ndarray, times: int) -> np.ndarray:
    return np.concatenate([values, np.repeat(values[-1:], times, axis=0)])
