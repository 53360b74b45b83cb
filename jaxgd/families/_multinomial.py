"""Any number of classes, in no order."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxgd._models.design.inputs import Target
from jaxgd.families._base import Classes, Label, Nuisance, Reader, settings_only
from jaxgd.families._classes import class_indicators
from jaxgd.families._curvature import Derivatives, Softmax
from jaxgd.families._joint import Joint
from jaxgd.families._sample import Sample, mean

ABSENT = 1e-12  # the probability of a class that has no row with weight


@settings_only
class Multinomial(Joint):
    """Log loss with a predictor for every class, whose softmax gives the probabilities.

    No class is a reference, so their order does not matter.
    """

    name = "multinomial"
    predicts_classes = True
    suits_glm = True
    takes_offset = False
    separation = "The classes are separated"

    def read(self, y: Target, read: Reader, classes: Classes) -> tuple[np.ndarray, Classes]:
        return class_indicators(self, read("y", y), classes)

    def balanced(self, y: np.ndarray, classes: Classes) -> np.ndarray:
        return y.argmax(axis=1)

    def parameters(self, classes: Classes) -> tuple[Label, ...]:
        return classes or ()

    @property
    def locations(self) -> list[int]:
        return []  # no row's information can be above ¼

    def sample(self, y: np.ndarray, weights: np.ndarray) -> Sample:
        return Joint.sample(self, np.ascontiguousarray(y.T), weights)

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return jax.nn.logsumexp(f, axis=0) - jnp.sum(y * f, axis=0)

    def derivatives(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> Derivatives:
        # In terms of the classes other than the likeliest, whose odds keep their digits.
        gap, is_top = f - f.max(axis=0), np.arange(len(f))[:, None] == f.argmax(axis=0)
        odds = np.exp(gap) * ~is_top
        others = odds.sum(axis=0)
        p, rest = (odds + is_top) / (1 + others), (others - odds + ~is_top) / (1 + others)
        risk = sample.share @ (np.log1p(others) - np.einsum("ki,ki->i", sample.y, gap))
        slope = sample.share * ((1 - sample.y) * p - sample.y * rest)
        return Derivatives(float(risk), slope, Softmax(sample.share, p, rest, is_top), nuisance)

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        return special.softmax(f.T, axis=1)

    def parameter(self, f: np.ndarray, place: int) -> np.ndarray:
        return self.inverse_link(f)[:, place]

    def best_constant(self, sample: Sample, offset: np.ndarray) -> np.ndarray:
        shares = np.array([mean(sample, own) for own in sample.y])
        if np.count_nonzero(shares) < 2:
            raise ValueError("y holds only one class in the rows that are fitted; it needs two")
        return np.log(np.where(shares > 0, shares, ABSENT))
