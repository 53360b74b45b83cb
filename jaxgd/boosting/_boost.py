"""One fit under one vector of weights. A fold or a subsample is just another vector."""

from typing import Any

import numpy as np

from jaxgd._engine.driver import Driver
from jaxgd.boosting import _gram_loop, _log
from jaxgd.boosting._gradient_loop import GradientLoop
from jaxgd.boosting._gram_loop import GramLoop
from jaxgd.boosting._kinked_steps import ScaledGradientStep, SearchedStep, is_straight
from jaxgd.boosting._parts import widest
from jaxgd.boosting._path import Path
from jaxgd.boosting._problem import Problem
from jaxgd.boosting._step_length import GradientStep, NewtonStep, outlying
from jaxgd.families import Gaussian
from jaxgd.families._base import Family, Sample
from jaxgd.families._residual import Kinked


def boost(
    problem: Problem,
    weights: np.ndarray,
    steps: int,
    driver: Driver,
    steps_before: int = 0,
    distinct: int | None = None,
) -> Path:
    """The path of `steps` steps. Ctrl-C ends it early, and so do `distinct` different winners.

    `steps_before` is how far earlier fits have moved the driver.
    """
    store, observations = problem.store, problem.observations
    padding = store.rows - len(weights)
    y, offset = (_repeat_last(x, padding) for x in (observations.y, observations.offset))
    sample = problem.family.sample(y, np.pad(weights, (0, padding)))
    family, parts = problem.family.traced(sample), store.parts(sample.share)
    start = family.best_constant(sample, offset) if problem.start is None else problem.start
    loop: GramLoop | GradientLoop
    if type(family) is Gaussian and _gram_loop.suits(parts):
        loop = GramLoop(sample.share, parts, y - offset - start, problem.rate, store.cpu_options)
    else:
        f = offset + start
        rule = _step_rule(problem.step_length, family, sample, f)
        loop = GradientLoop(family, sample, parts, f, rule, problem.rate, store.cpu_options)
    if not np.isfinite(loop.first_risk):
        raise ValueError(
            f"the {family.name} loss is not finite at the start, {start:g}; "
            "check y, offset and start"
        )
    logs, step = [np.zeros((0, _log.COEFFICIENTS + widest(parts)))], 0
    seen: set[float] = set()
    while step < steps and not driver.interrupted and len(seen) < (distinct or np.inf):
        count = min(steps - step, driver.start_chunk(), _log.LENGTH)
        log = loop.advance(min(count, 32 + step // 2) if distinct else count)
        if not (finite := np.isfinite(log).all(axis=1)).all():
            raise ValueError(
                f"the {family.name} loss or its gradient stopped being finite at step "
                f"{step + 1 + int(np.argmin(finite)):,}; check the loss, or lower the rate"
            )
        logs.append(log)
        step += len(log)
        if distinct:
            seen.update(log[:, _log.WINNER].tolist())
        if len(log):
            driver.end_chunk(steps_before + step)
    log = np.concatenate(logs)
    risk = np.append(loop.first_risk, log[:, _log.RISK]) + family.constant(sample)
    nuisance = np.append(loop.first_nuisance, log[:, _log.NUISANCE])
    rates, falls = log[:, _log.RATE].copy(), log[:, _log.FALL].copy()
    arrays = *_in_units_of_x(problem, parts, log), rates, falls, risk, nuisance
    return Path(problem.roster, start, problem.step_length, *arrays)


def _step_rule(step_length: str, family: Family, sample: Sample, f: np.ndarray) -> Any:
    kinked = isinstance(family, Kinked)
    if step_length == "gradient" or type(family) is Gaussian:  # its Newton step is the same
        return ScaledGradientStep(outlying(sample, f)) if kinked else GradientStep()
    if kinked or (family.can_be_straight and is_straight(family, sample, f)):
        return SearchedStep.at(sample, f)
    return NewtonStep(outlying(sample, f) if family.can_be_straight else None)


def _repeat_last(values: np.ndarray, times: int) -> np.ndarray:
    return np.concatenate([values, np.repeat(values[-1:], times, axis=0)])


def _in_units_of_x(
    problem: Problem, parts: tuple[Any, ...], log: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The winners, increments, centres and spreads of a log, whose coordinates are orthonormal."""
    store, lines = problem.store, parts[0]
    places, coefficients = log[:, _log.WINNER].astype(int), log[:, _log.COEFFICIENTS :].copy()
    is_line, centres, spreads = places < lines.shape[0], np.zeros(len(log)), np.ones(len(log))
    scales = np.asarray(lines.scale)[places[is_line]]
    coefficients[is_line, 0] *= scales
    spreads[is_line] = 1 / scales
    centres[is_line] = (store.shift + np.asarray(lines.centre))[places[is_line]]
    rotations = (rotation for bands in parts[1:] for rotation in np.asarray(bands.rotation))
    for place, rotation in enumerate(rotations, lines.shape[0]):
        own = places == place, slice(len(rotation))
        coefficients[own] = coefficients[own] @ rotation.T
    winners = store.numbers[places]
    used = np.arange(coefficients.shape[1]) < problem.roster.widths[winners, None]
    return winners.astype(np.int32), coefficients[used], centres, spreads
