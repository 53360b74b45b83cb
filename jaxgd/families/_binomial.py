"""Two classes, or proportions."""

import jax
import numpy as np
from jax.scipy.special import xlogy
from scipy import special

from jaxgd._models.design import columns
from jaxgd._models.design.inputs import Target
from jaxgd.families._base import (
    Classes,
    Family,
    Label,
    Nuisance,
    Reader,
    search_constant,
    settings_only,
)
from jaxgd.families._classes import class_codes
from jaxgd.families._curvature import Derivatives, Diagonal
from jaxgd.families._sample import Sample, mean
from jaxgd.families._special import sigmoid, softplus


@settings_only
class Binomial(Family):
    """Log loss for two classes, or for proportions. The fit is the log-odds of the second class."""

    name = "binomial"
    can_overshoot = False
    separation = "The classes are separated"

    def read(self, y: Target, read: Reader, classes: Classes) -> tuple[np.ndarray, Classes]:
        if (shape := getattr(y, "shape", ()))[1:] == (2,):
            raise ValueError(
                f"y must have one value for each row, got shape {shape}; for successes and "
                "failures, pass the proportion of successes, with the trials as weights"
            )
        column = read("y", y)
        if classes is None and not isinstance(column, columns.Factor):
            within = ((column >= 0) & (column <= 1)).all()
            if within and ((column > 0) & (column < 1)).any():
                return column.astype(np.float64), None
        codes, classes = class_codes(column, classes)
        if len(classes) != 2:
            count = f"{len(classes):,}" if len(classes) > 1 else "only one class"
            raise ValueError(
                "y must hold two classes, or proportions from 0 to 1, for the binomial family, "
                f"got {count}: {columns.first_few(classes)}"
            )
        return codes.astype(np.float64), classes

    def balanced(self, y: np.ndarray, classes: Classes) -> np.ndarray:
        return y if classes else np.zeros(len(y))

    def describe_classes(self, classes: tuple[Label, ...]) -> str:
        return f"log-odds of {classes[1]!r} against {classes[0]!r}"

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return softplus(f) - y * f

    def deviance(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        entropy = -xlogy(y, y) - xlogy(1 - y, 1 - y)
        return 2 * (y * softplus(-f) + (1 - y) * softplus(f) - entropy)

    def derivatives(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> Derivatives:
        # In terms of the less likely class, whose probability keeps its digits.
        # The arithmetic is in place, as fresh memory would cost a path more than the sums do.
        y, share, small = sample.y, sample.share, np.abs(f)
        np.exp(np.negative(small, out=small), out=small)
        slope, common = ~np.signbit(f) - y, np.log1p(small)
        risk = share @ common + np.einsum("i,i,i", share, slope, f) - self._mean_entropy(sample)
        np.reciprocal(np.add(small, 1, out=common), out=common)
        rare = np.multiply(small, common, out=small)
        curvature = np.multiply(np.multiply(common, rare, out=common), share, out=common)
        slope -= np.copysign(rare, f, out=rare)
        slope *= share
        return Derivatives(float(risk), slope, Diagonal(curvature), nuisance)

    def _mean_entropy(self, sample: Sample) -> float:
        return mean(sample, _entropy(sample.y))

    def information(self, f: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        return self.variance(f)[0]

    def log_likelihood(
        self,
        y: np.ndarray,
        weights: np.ndarray,
        deviance: float,
        dispersion: float,
        nuisance: Nuisance,
    ) -> float:
        y, trials = y[(y > 0) & (y < 1)], weights[(y > 0) & (y < 1)]
        orders = -special.betaln(trials * y + 1, trials * (1 - y) + 1) - np.log1p(trials)
        return float(np.sum(orders - trials * _entropy(y))) - deviance / 2

    def traced(self, sample: Sample) -> Family:
        return self if np.any((sample.y > 0) & (sample.y < 1)) else Bernoulli()

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return sample.y - sigmoid(f)

    def curvature(
        self, sample: Sample, f: jax.Array, nuisance: Nuisance, descent: jax.Array, h: jax.Array
    ) -> jax.Array:
        # Read off the descent, which saves an exponential for each row.
        return sample.mean((sample.y - descent) * (1 - sample.y + descent) * h * h)

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        return special.expit(f)

    def variance(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        small = np.exp(-np.abs(f))
        variance = small / (1 + small) ** 2
        return variance, -variance * np.sign(f) * (1 - small) / (1 + small)

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        ones, zeros = mean(sample, sample.y), mean(sample, 1 - sample.y)
        if ones == 0 or zeros == 0:
            raise ValueError("y holds only one class in the rows that are fitted; it needs two")
        log_odds = float(np.log(ones / zeros))
        if not offset.any():
            return log_odds
        return search_constant(self, sample, offset, log_odds - mean(sample, offset), 1.0)


@settings_only
class Bernoulli(Binomial):
    """The binomial family where y is 0 or 1, whose deviance needs no logarithm of y."""

    def deviance(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return 2 * softplus((1 - 2 * y) * f)

    def _mean_entropy(self, sample: Sample) -> float:
        return 0.0


def _entropy(y: np.ndarray) -> np.ndarray:
    return special.entr(y) + special.entr(1 - y)
