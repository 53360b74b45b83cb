"""Bootstrap bands for the effects of a boosted model."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd._core import checks, precision
from jaxgd._core.driver import Driver
from jaxgd._core.status import Interrupted
from jaxgd._models.additive.folds import FoldsLike, naming
from jaxgd._models.additive.model import with_baseline_hazard
from jaxgd._models.additive.predictor import Predictor
from jaxgd._models.additive.units import Units
from jaxgd._models.design.inputs import Features, PerRow, Target
from jaxgd.boosting._engine.boost import boost
from jaxgd.boosting._model import BoostedModel
from jaxgd.boosting._selection.steps import fit_steps
from jaxgd.boosting._specification import read_specification
from jaxgd.families._base import Label

#: A column of X, or the columns of a surface or of a term with `by`.
ColumnNames = str | int | tuple[str | int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bands:
    """The `model` of all rows, and the predictors of a fit on each bootstrap sample."""

    model: BoostedModel
    level: float
    fits: tuple[tuple[Predictor, ...], ...]

    def draws(
        self, name: ColumnNames, x: Features, *, parameter: Label | None = None
    ) -> np.ndarray:
        """`model.effect` for each resample, along the first axis."""
        (values, shape), place = self.model._read_effect(name, x), self.model._place(parameter)
        effects = [fit[place].effect(self.model.design, values) for fit in self.fits]
        return np.reshape(effects, (len(effects), *shape))

    def effect(
        self, name: ColumnNames, x: Features, *, parameter: Label | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends at each `x`, with the arguments of `model.effect`."""
        return self.ends(self.draws(name, x, parameter=parameter))

    def ends(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The percentile interval of any quantity that has a value for each resample."""
        lower, upper = np.quantile(draws, [(1 - self.level) / 2, (1 + self.level) / 2], axis=0)
        return lower, upper

    def __repr__(self) -> str:
        return (
            f"{100 * self.level:g}% bootstrap bands from {len(self.fits):,} resamples of "
            f"{self.model.steps:,} steps"
        )


def bands(
    X: Features,
    y: Target,
    resamples: int = 200,
    level: float = 0.95,
    seed: int = 0,
    *,
    groups: PerRow | None = None,
    steps: int | str | None = None,
    folds: FoldsLike | None = None,
    progress: bool | None = None,
    **fit_options: Any,
) -> Bands:
    """Refit on bootstrap samples of the rows, for pointwise percentile bands of the effects.

    The bands show how the fit varies. They do not undo the shrinkage of stopping early.
    A row is drawn whole, whatever its weight.

    Args:
        X, y: As for `fit`.
        resamples: How many samples to fit. Each keeps the balance of classes or events.
        level: The share of the resamples that lies inside a band at each point.
        seed: Decides the samples.
        groups: A label for each row, such as its patient. Each group is drawn whole.
        steps, folds: As for `fit`. Unless `steps` is a number, it is chosen once, on all rows.
        progress, **fit_options: As for `fit`.

    Returns:
        The bands, with `effect` and the `model` of all rows. After Ctrl-C, those of the finished
        resamples are the `result` of `jaxgd.Interrupted`.
    """
    resamples, seed = checks.count("resamples", resamples, 2), checks.count("seed", seed, 0)
    level = checks.number_between("level", level, 0, 1)
    fits: list[tuple[Predictor, ...]] = []
    with precision.scope(True):
        spec = read_specification(X, y, groups=groups, **fit_options)
        units = Units.of(spec)
        units.require(2, "a bootstrap")
        model = fit_steps(spec, steps, folds, progress)
        model = with_baseline_hazard(model, spec.table, spec.observations)
        with Driver(resamples * model.steps, progress) as driver:
            for k in range(resamples):
                uses = units.resample(np.random.default_rng([seed, k]))
                weights = spec.observations.weights * uses
                with naming(f"resample {k + 1} of {resamples}"):
                    path = boost(spec, weights, model.steps, driver, steps_before=k * model.steps)
                if driver.interrupted:
                    raise Interrupted(Bands(model, level, tuple(fits)) if fits else None)
                fits.append(path.last_predictors())
    return Bands(model, level, tuple(fits))
