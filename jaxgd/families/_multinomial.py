"""Any number of classes, in no order."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxgd._models.design.inputs import Target
from jaxgd.families._base import Classes, Label, Nuisance, Reader, settings_only
from jaxgd.families._classes import class_indicators
from jaxgd.families._curvature import Derivatives
from jaxgd.families._joint import Joint
from jaxgd.families._sample import Sample, mean
from jaxgd.families._softmax import Softmax

ABSENT = 1e-12  # the probability of a class that has no row with weight


@settings_only
class Multinomial(Joint):
    """Log loss with a predictor for every class, whose softmax gives the probabilities.

    In boosting and in a penalised GLM no class is a reference, so their order does not matter; that
    GLM's intercepts sum to 0. A GLM with no penalty measures every class against the first.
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
        found = Softmax(sample.y, sample.share, f)
        return Derivatives(found.risk, found.slope, found, nuisance)

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        return special.softmax(f.T, axis=1)

    def parameter(self, f: np.ndarray, place: int) -> np.ndarray:
        return self.inverse_link(f)[:, place]

    def best_constant(self, sample: Sample, offset: np.ndarray) -> np.ndarray:
        shares = np.array([mean(sample, own) for own in sample.y])
        if np.count_nonzero(shares) < 2:
            raise ValueError("y holds only one class in the rows that are fitted; it needs two")
        return np.log(np.where(shares > 0, shares, ABSENT))
