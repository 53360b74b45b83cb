"""Longer steps for a penalised learner that keeps winning and still has much to fit.

A penalty that leaves a learner 4 degrees of freedom lets a step fit as little as a ten-thousandth
of a sharp bend, and a hundredth of each of 200 random effects. That is what makes the contest
fair, but such a fit needs 100,000 steps. So the winner is still chosen under its penalty λ, and
then steps under λ / *stride*. In the directions that crawl, that is `stride` steps at once, and in
no direction is it more than the `rate` of a full fit. The path stays close to the plain one.

A stride grows as its learner wins, and only while an unpenalised fit would gain more than it would
from noise. A fit that is already down to the noise therefore keeps its plain steps.

Random effects that took long steps would leave a fixed effect behind, and hold part of it in their
mean. So once that fixed effect is selected, they are shrunk to their mean, which is added to it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._jax.products import dot
from jaxgd.boosting._engine.log import Log
from jaxgd.boosting._engine.parts import Parts
from jaxgd.boosting._smoothing import pooling, shrink_at_stride
from jaxgd.boosting._specification import Specification

#: The plain steps that every fit begins with: mboost's numbers, unless it has several predictors.
PLAIN_STEPS, PLAIN_JOINT_STEPS = 1000, 100
#: Strides are reviewed this often, and ever less often while none grows.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 20, 640
#: A win is worth as many doublings as the rate, up to the first of these; a review, the second.
FASTEST_GROWTH, MOST_DOUBLINGS = 0.1, 2.0
LONGEST_STRIDE = 2.0**24  # an exact fit never gets down to any noise


class Stride(NamedTuple):
    """How a part's learners step: by (diag(`own`) + `common`·`common`ᵀ)·z, each with its row."""

    own: jax.Array
    common: jax.Array


#: A `Stride` for each part that has a penalty. The predictors are its first axis.
PartStrides = tuple[Stride | None, ...]


def step_coefficients(
    parts: Parts, strides: PartStrides | None, k: int, j: jax.Array, z: jax.Array
) -> jax.Array:
    """In compiled code, the coefficients of a whole step of learner j of part k."""
    if strides is None or (stride := strides[k]) is None:
        return parts[k].shrunk(j, z)
    return stride.own[j] * z + stride.common[j] * dot(stride.common[j], z)


class Remainder(NamedTuple):
    """What is left to fit: each part's `z`, and the mean square of the negative gradient."""

    z: Sequence[jax.Array]
    mean_square: jax.Array


class Strides:
    """Holds the stride of each learner in a fit whose rows have the weights `share`.

    Attributes:
        values: The strides, as predictors by learners in the order of the parts.
        pools: In that shape, the random effects that are shrunk to their mean, and not to 0.
        next_review: The step at which `review` is due.
    """

    def __init__(self, spec: Specification, share: np.ndarray) -> None:
        self._numbers, predictors = spec.store.numbers, spec.predictor_count
        self._lines = spec.candidates.lines_of_means[self._numbers]
        self._wins = np.zeros((predictors, len(self._numbers)))
        self.values, self.pools = np.ones_like(self._wins), np.zeros(self._wins.shape, bool)
        self._is_selected = np.zeros((predictors, len(spec.candidates.widths)), bool)
        self._is_selected[:, 0] = True
        self._noise_share, self._rate = float(np.sum(share**2)), min(spec.rate, FASTEST_GROWTH)
        self.next_review = PLAIN_STEPS if predictors == 1 else PLAIN_JOINT_STEPS
        self._interval = SHORTEST_INTERVAL

    def count_wins(self, logs: Sequence[Log]) -> None:
        for log in logs:
            predictors, winners = log.predictors.astype(int), log.winners.astype(int)
            np.add.at(self._wins, (predictors, winners), 1)
            self._is_selected[predictors, self._numbers[winners]] = True

    def review(self, parts: Sequence[Parts], remainder: Callable[[int], Remainder]) -> None:
        """Lengthen the strides of the winners since the last review. `parts` are by predictor."""
        doublings = np.minimum(self._rate * self._wins, MOST_DOUBLINGS)
        for place, own in enumerate(parts):
            if doublings[place, own[0].count :].any():
                doublings[place] *= self._evidence(own, remainder(place))
            else:
                doublings[place] = 0
        before, self._wins = self.values, 0 * self._wins
        self.values = np.minimum(before * 2**doublings, LONGEST_STRIDE)
        self.pools = (self.values > 1) & (self._lines >= 0) & self._is_selected[:, self._lines]
        self._interval = min(2 * self._interval, LONGEST_INTERVAL)
        if (self.values > before).any():
            self._interval = SHORTEST_INTERVAL
        self.next_review += self._interval

    def _evidence(self, parts: Parts, remainder: Remainder) -> np.ndarray:
        """For each learner, from 0 if what it has left to fit is like noise, to 1 if it is not.

        On noise, its squared `z` add up to a χ² variable. Full evidence is two standard deviations.
        """
        noise, each = self._noise_share * float(remainder.mean_square), []
        for part, z in zip(parts, remainder.z, strict=True):
            if (spectrum := part.spectrum()) is None or not noise > 0:
                each.append(np.zeros(part.count))
                continue
            shrink, unit = spectrum
            is_penalised = (shrink > 0) & (shrink < 1)
            count = np.maximum(is_penalised.sum(axis=1), 1)
            squares = np.sum(is_penalised * (np.asarray(z) * unit) ** 2, axis=1) / noise
            each.append(np.clip((squares - count) / np.sqrt(8 * count), 0, 1))
        return np.concatenate(each)

    def on_device(self, parts: Sequence[Parts]) -> PartStrides:
        """The steps of these `parts`, which are by predictor."""
        found: list[Stride | None] = []
        end = 0
        for alike in zip(*parts, strict=True):
            span = slice(end, end := end + alike[0].count)
            spectra = [x for part in alike if (x := part.spectrum()) is not None]
            if not spectra:
                found.append(None)
                continue
            shrink, unit = map(np.stack, zip(*spectra, strict=True))
            kept = shrink_at_stride(shrink, self.values[:, span, None])
            common = pooling(kept) * self.pools[:, span, None]
            found.append(Stride(*jax.device_put((kept * unit**2, common * unit))))
        return tuple(found)


def strides_of_predictor(strides: PartStrides | None, place: jax.Array | int) -> PartStrides | None:
    """In compiled code, those of the predictor at `place`."""
    return jax.tree.map(lambda x: x[place], strides)
