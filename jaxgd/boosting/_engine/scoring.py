"""Fisher scoring for a distribution's predictors: each fits its learners under its own weights.

A row with a small spread holds the mean much more firmly than one with a large spread. A learner
that is fitted as if they were alike moves both, so the firm rows cut its step to almost nothing.
Weighting each row by its information removes that. The weights change how fast a path moves, and
not where it ends, so they need only be roughly right and are renewed now and then.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.boosting._engine.parts import Parts
from jaxgd.families._joint import Joint
from jaxgd.families._sample import Sample

EARLY_INTERVAL, EARLY_STEPS = 20, 100
GREATEST_DRIFT = 2.0  # between two rows' weights, before a predictor's learners are made again
LEAST_INFORMATION = 1e-12  # as a share of the greatest

#: For each part, the fields that depend on the weights, with predictors along the first axis.
WeightedFields = tuple[dict[str, jax.Array], ...]


def next_renewal(step: int) -> int:
    """The step at which the weights are looked at next, if they were last at `step`."""
    return step + (EARLY_INTERVAL if step < EARLY_STEPS else step // 4)


class ScoringWeights:
    """Holds each predictor's `parts`, under weights that follow the fit.

    Args:
        make_parts: Gives the learners under a vector of weights that sums to 1.
        plain: The learners under the sample's own weights, which serve until `renew` is called.
    """

    def __init__(
        self,
        family: Joint,
        sample: Sample,
        make_parts: Callable[[np.ndarray], Parts],
        plain: Parts,
        predictors: int,
    ) -> None:
        self._family, self._sample, self._make_parts = family, sample, make_parts
        self._information = np.ones((predictors, len(sample.share)))
        self.parts = [plain] * predictors
        self.fields = self._stacked_fields()

    def renew(self, f: jax.Array) -> None:
        """Make the learners again for each predictor whose information at `f` has drifted."""
        share = self._sample.share
        for place in self._family.locations:
            found = self._family.working_weights(self._sample, np.asarray(f), place)
            greatest = found[share > 0].max()
            if not 0 < greatest < np.inf:
                continue
            information = np.where(share > 0, np.maximum(found / greatest, LEAST_INFORMATION), 1)
            drift = (information / self._information[place])[share > 0]
            if drift.max() > GREATEST_DRIFT * drift.min():
                self._information[place] = information
                weights = share * information
                self.parts[place] = self._make_parts(weights / weights.sum())
                self.fields = self._stacked_fields()

    def _stacked_fields(self) -> WeightedFields:
        stacked = tuple(
            {
                name: np.stack([getattr(part, name) for part in alike])
                for name in alike[0].weighted_fields
            }
            for alike in zip(*self.parts, strict=True)
        )
        return jax.device_put(stacked)


def parts_of_predictor(parts: Parts, fields: WeightedFields, place: jax.Array) -> Parts:
    """In compiled code, `parts` under the weights of the predictor at `place`."""
    return tuple(
        part.replace(**{name: jnp.asarray(values)[place] for name, values in own.items()})
        for part, own in zip(parts, fields, strict=True)
    )
