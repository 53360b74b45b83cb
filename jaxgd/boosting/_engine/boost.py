"""One fit under one vector of weights. A fold or a subsample is just another vector."""

from typing import Any

import numpy as np

from jaxgd._core.driver import Driver
from jaxgd._models.design.matrix import as_sparse
from jaxgd.boosting import _log
from jaxgd.boosting._engine import gram_loop as _gram_loop
from jaxgd.boosting._engine import mandatory as _mandatory
from jaxgd.boosting._engine.gradient_loop import GradientLoop
from jaxgd.boosting._engine.gram_loop import GramLoop
from jaxgd.boosting._engine.kinked_steps import ScaledGradientLength, SearchedLength, is_straight
from jaxgd.boosting._engine.parts import Standardised
from jaxgd.boosting._engine.residuals import outlying
from jaxgd.boosting._engine.step_length import GradientLength, NewtonLength, StepLength
from jaxgd.boosting._engine.winner import widest
from jaxgd.boosting._path import BoostingPath
from jaxgd.boosting._specification import Specification
from jaxgd.families._base import Family
from jaxgd.families._sample import Sample


def boost(
    spec: Specification,
    weights: np.ndarray,
    steps: int,
    driver: Driver,
    steps_before: int = 0,
    distinct: int | None = None,
) -> BoostingPath:
    """The path of `steps` steps. Ctrl-C ends it early, and so do `distinct` different winners.

    `steps_before` is how far earlier fits have moved the driver.
    """
    store, observations = spec.store, spec.observations
    padding = store.rows - len(weights)
    y, offset = (_repeat_last(x, padding) for x in (observations.y, observations.offset))
    sample = spec.family.sample(y, np.pad(weights, (0, padding)))
    family, parts = spec.family.traced(sample), store.parts(sample.share)
    start = family.best_constant(sample, offset) if spec.start is None else spec.start
    mandatory, to_slopes = None, None
    if spec.candidates.mandatory:
        mandatory, to_slopes = _mandatory.read(spec.table, spec.candidates.mandatory, sample.share)
    loop: GramLoop | GradientLoop
    if family.is_least_squares and mandatory is None and _gram_loop.suits(parts):
        loop = GramLoop(sample.share, parts, y - offset - start, spec.rate, store.cpu_options)
    else:
        f = family.fit_at(start, offset)
        rule = _step_rule(spec, family, sample, f)
        barred = (
            None if spec.candidates.barred is None else spec.candidates.barred[:, store.numbers]
        )
        loop = GradientLoop(
            family, sample, parts, f, rule, spec.rate, mandatory, barred, store.cpu_options
        )
    if not np.isfinite(loop.first_risk):
        raise ValueError(
            f"the {family.name} loss is not finite at the start, "
            f"{', '.join(f'{x:g}' for x in np.ravel(start))}; check y, offset and start"
        )
    carried_from = _log.COEFFICIENTS + widest(parts)
    logs, step = [np.zeros((0, carried_from + len(loop.first_carried)))], 0
    seen: set[tuple[float, ...]] = set()
    while step < steps and not driver.interrupted and len(seen) < (distinct or np.inf):
        count = min(steps - step, driver.start_chunk(), _log.length(parts, len(loop.first_carried)))
        log = loop.advance(min(count, 32 + step // 2) if distinct else count)
        if not (finite := np.isfinite(log).all(axis=1)).all():
            raise ValueError(
                f"the {family.name} loss or its gradient stopped being finite at step "
                f"{step + 1 + int(np.argmin(finite)):,}; check the loss, or lower the rate"
            )
        logs.append(log)
        step += len(log)
        if distinct:
            seen.update(map(tuple, log[:, [_log.WINNER, _log.PREDICTOR]].tolist()))
        if len(log):
            driver.end_chunk(steps_before + step)
    log = np.concatenate(logs)
    carried = np.vstack([loop.first_carried, log[:, carried_from:]])
    nuisance, fitted = np.split(carried, [int(np.prod(loop.nuisance_shape))], axis=1)
    return BoostingPath(
        spec.candidates,
        np.array(start, float),
        spec.step_length,
        **_in_units_of_x(spec, parts, log[:, :carried_from]),
        predictors=log[:, _log.PREDICTOR].astype(np.int32),
        rates=log[:, _log.RATE].copy(),
        falls=log[:, _log.FALL].copy(),
        risk=np.append(loop.first_risk, log[:, _log.RISK]) + family.constant(sample),
        nuisance=nuisance.reshape(len(carried), *loop.nuisance_shape).copy(),
        **_mandatory_slopes(spec, sample, fitted, to_slopes),
    )


def _mandatory_slopes(
    spec: Specification, sample: Sample, fitted: np.ndarray, to_slopes: Any
) -> dict[str, Any]:
    shape = len(fitted), len(spec.parameters) or 1
    if to_slopes is None:
        return {"mandatory": np.zeros((*shape, 0)), "mandatory_spreads": np.zeros(0)}
    slopes = (fitted.reshape(-1, to_slopes.shape[0]) @ to_slopes).reshape(*shape, -1)
    terms = as_sparse(spec.candidates.mandatory_columns(spec.table)[1:].T)
    means, variances = terms.moments(sample.share[: len(spec.table)])
    if spec.family.is_coupled:  # the loss ignores a constant, so the fit is centred
        slopes[..., 0] = -slopes[..., 1:] @ means
    return {"mandatory": np.ascontiguousarray(slopes), "mandatory_spreads": np.sqrt(variances)}


def _step_rule(spec: Specification, family: Family, sample: Sample, f: np.ndarray) -> StepLength:
    # The Gaussian Newton step is the gradient step.
    plain = spec.step_length == "gradient" or family.is_least_squares
    straight = family.is_kinked
    if family.can_be_straight and (spec.candidates.mandatory or not plain):
        straight = is_straight(family, sample, f)
    if straight and spec.candidates.mandatory:
        raise ValueError(
            f"mandatory columns are refitted by Newton's method, but the {family.name} loss has no "
            "curvature; use a smooth one, such as Huber or Expectile"
        )
    if plain:
        return ScaledGradientLength(outlying(sample, f)) if family.is_kinked else GradientLength()
    if straight:
        return SearchedLength.at(sample, f)
    return NewtonLength(outlying(sample, f) if family.can_be_straight else None)


def _repeat_last(values: np.ndarray, times: int) -> np.ndarray:
    return np.concatenate([values, np.repeat(values[-1:], times, axis=0)])


def _in_units_of_x(spec: Specification, parts: tuple[Any, ...], log: np.ndarray) -> dict[str, Any]:
    """The winners, increments, centres and spreads of a log, which is in the parts' coordinates."""
    store, places = spec.store, log[:, _log.WINNER].astype(int)
    coefficients = log[:, _log.COEFFICIENTS :]
    centres, spreads, first = np.zeros(len(log)), np.ones(len(log)), 0
    for part in parts:
        count, width = part.shape
        steps = np.flatnonzero((places >= first) & (places < first + count))
        own, first = places[steps] - first, first + count
        if isinstance(part, Standardised):
            scales = np.asarray(part.scale)[own]
            coefficients[steps, 0] *= scales
            spreads[steps] = 1 / scales
            centres[steps] = np.asarray(part.centre)[own] + store.shift[places[steps]]
            continue
        for j in np.unique(own).tolist():
            won = steps[own == j], slice(width)
            coefficients[won] = part.in_units_of_x(j, coefficients[won])
    winners = store.numbers[places].astype(np.int32)
    used = np.arange(coefficients.shape[1]) < spec.candidates.widths[winners, None]
    return {
        "winners": winners,
        "increments": coefficients[used],
        "centres": centres,
        "spreads": spreads,
    }
