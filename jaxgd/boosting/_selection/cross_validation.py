"""The risk on held-out rows at each step."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgd._core import precision
from jaxgd._core.driver import Driver
from jaxgd._core.status import Interrupted
from jaxgd._jax.launch import launch
from jaxgd._models.additive.folds import Folds, FoldsLike, naming, read_folds
from jaxgd._models.additive.padding import round_up
from jaxgd._models.design.inputs import Features, PerRow, Target
from jaxgd.boosting._engine.boost import boost
from jaxgd.boosting._path import BoostingPath
from jaxgd.boosting._selection.optimum import first_minimum, warn_if_last
from jaxgd.boosting._selection.side_by_side import in_order
from jaxgd.boosting._specification import Specification, read_specification
from jaxgd.families._base import Family
from jaxgd.families._sample import Sample

FOLDS = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """Holds as `risk` the weighted mean loss on held-out rows, by fold and step from 0."""

    risk: np.ndarray

    @property
    def best_steps(self) -> int:
        """The number of steps at the first minimum of the mean over the folds."""
        return first_minimum(self.risk.mean(axis=0))

    def __repr__(self) -> str:
        (folds, places), best = self.risk.shape, self.best_steps
        return (
            f"Cross-validation on {folds:,} folds: lowest risk at step {best:,} of "
            f"{places - 1:,}, {self.risk[:, best].mean():.6g}"
        )


def cross_validate(
    X: Features,
    y: Target,
    folds: FoldsLike = FOLDS,
    seed: int = 0,
    *,
    groups: PerRow | None = None,
    sampling: str = "kfold",
    steps: int = 100,
    progress: bool | None = None,
    **fit_options: Any,
) -> CrossValidation:
    """Fit on each fold's training rows and score every step on its held-out rows.

    It warns if the best step is among the last 2%. Random folds keep the balance of classes or
    events. A Cox model's rows are compared within a fold, so leaving out one row at a time is
    refused. An estimated Huber threshold is held at its starting value for scoring, so that the
    steps can be compared.

    Args:
        X, y: As for `fit`.
        folds: How many; or a label for each row, so that rows with one label are held out
            together; or a matrix of rows by folds with the times that each row is trained on;
            or pairs of training and test positions, as a scikit-learn splitter's `split` gives.
        seed: Decides the random folds.
        groups: A label for each row, such as its patient. Random folds keep each group together,
            and folds that you give must do so.
        sampling: "kfold", or "bootstrap" to train on resamples and score the rows left out.
        steps, progress, **fit_options: As for `fit`.

    Returns:
        The `risk` and `best_steps`. After Ctrl-C, the finished folds are the `result` of
        `jaxgd.Interrupted`.
    """
    with precision.scope(True):
        spec = read_specification(X, y, groups=groups, **fit_options)
        result = run(spec, read_folds(spec, folds, sampling, seed), steps, progress)
    # Left to itself, `fit` would choose on other folds than the caller's.
    is_plain = isinstance(folds, int) and sampling == "kfold" and groups is None
    remedy = "cv" if is_plain and (folds, seed) == (FOLDS, 0) else None
    warn_if_last(result.best_steps, result.risk.shape[1] - 1, "cross-validated risk", remedy)
    return result


def run(spec: Specification, folds: Folds, steps: int, progress: bool | None) -> CrossValidation:
    """Fit `steps` steps on each fold, and score them on its held-out rows."""
    steps = spec.check_steps(steps, paths=2 * folds.number)
    held_out = (len(folds.held_out(k)) for k in range(folds.number))
    if spec.family.is_coupled and all(count < 2 for count in held_out):
        raise ValueError(
            "the cox loss compares held-out rows with one another, but each fold holds out only "
            "one; cross-validate with fewer folds"
        )

    def score(k: int, driver: Driver) -> np.ndarray | None:
        weights = spec.observations.weights * folds.uses(k)
        with naming(f"fold {k + 1} of {folds.number}"):
            path = boost(spec, weights, steps, driver, steps_before=k * steps)
        return None if driver.interrupted else _held_out_risk(spec, path, folds.held_out(k))

    with Driver(folds.number * steps, progress) as driver:
        risks = list(in_order(score, folds.number, spec, steps, driver))
    if len(risks) < folds.number:
        raise Interrupted(CrossValidation(np.array(risks)) if risks else None)
    return CrossValidation(np.array(risks))


def _held_out_risk(spec: Specification, path: BoostingPath, held: np.ndarray) -> np.ndarray:
    """The risk on the rows `held` at each step of a path, from step 0."""
    # Folds differ a little in size. Copies without weight bring them to a few shared sizes.
    unit = max(32, 1 << max(0, len(held).bit_length() - 3))
    padded = np.pad(held, (0, -len(held) % unit), "edge")
    observations = spec.observations.rows(padded)
    observations.weights[len(held) :] = 0
    sample = spec.family.sample(observations.y, observations.weights)
    start = spec.family.fit_at(path.start, observations.offset)
    family, length = spec.family.traced(sample), max(1, min(128, 2**20 // start.size))
    steps = np.minimum(np.arange(round_up(len(path) + 1, length)), len(path))
    nuisance = path.nuisance[steps.reshape(-1, length)]
    if not family.has_likelihood:
        # Huber's threshold defines the loss, and steps can only be compared under one loss.
        nuisance[:] = path.nuisance[0]
    fits = path.fits(spec.table.rows(padded), start, length)
    risks = [
        np.asarray(launch(_risks, family, sample, f, own, cpu_options=spec.store.cpu_options))
        for f, own in zip(fits, nuisance, strict=True)
    ]
    risk = np.concatenate(risks)[: len(path) + 1] + family.constant(sample)
    return np.where(np.isnan(risk), np.inf, risk)


def _risks(family: Family, sample: Sample, fits: jax.Array, nuisance: jax.Array) -> jax.Array:
    return lax.map(lambda step: family.risk(sample, *step), (fits, nuisance))
