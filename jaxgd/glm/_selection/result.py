"""The risk of each penalty, and the models that it chooses."""

import dataclasses

import numpy as np

from jaxgd._core.printing import table
from jaxgd.glm._model import GLM
from jaxgd.glm._path import Path


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """What `jaxgd.glm.cross_validate` returns.

    Attributes:
        path: The path that was fitted to all the rows.
        risk: The mean deviance of the held-out rows, as folds by penalties.
        fold_weights: The sum of those rows' weights in each fold.
    """

    path: Path
    risk: np.ndarray
    fold_weights: np.ndarray

    @property
    def mean_risk(self) -> np.ndarray:
        """The risk of each penalty, over all the held-out rows."""
        return np.average(self.risk, axis=0, weights=self.fold_weights)

    @property
    def risk_error(self) -> np.ndarray:
        """The standard error of `mean_risk`, from the spread of the folds. One fold gives 0."""
        with np.errstate(invalid="ignore"):
            squares = np.average(
                (self.risk - self.mean_risk) ** 2, axis=0, weights=self.fold_weights
            )
        return np.sqrt(squares / max(len(self.risk) - 1, 1))

    @property
    def _best_place(self) -> int:
        return int(np.argmin(self.mean_risk))

    @property
    def _one_standard_error_place(self) -> int:
        mean, best = self.mean_risk, self._best_place
        return int(np.argmax(mean <= mean[best] + self.risk_error[best]))

    @property
    def best_penalty(self) -> float:
        """The largest penalty with the least `mean_risk`: glmnet's `lambda.min`."""
        return float(self.path.penalties[self._best_place])

    @property
    def one_standard_error_penalty(self) -> float:
        """The largest penalty within a standard error of the least risk: `lambda.1se`."""
        return float(self.path.penalties[self._one_standard_error_place])

    @property
    def best(self) -> GLM:
        """The fit of all the rows at `best_penalty`."""
        return self.path.models[self._best_place]

    @property
    def one_standard_error(self) -> GLM:
        """The fit of all the rows at `one_standard_error_penalty`."""
        return self.path.models[self._one_standard_error_place]

    def __repr__(self) -> str:
        penalties, sizes = self.path.penalties, self.path.sizes
        places = {"best": self._best_place, "one standard error": self._one_standard_error_place}
        rows = [
            (
                name,
                f"{penalties[k]:.4g}",
                f"{self.mean_risk[k]:.6g}",
                f"{self.risk_error[k]:.3g}",
                f"{sizes[k]:,}",
            )
            for name, k in places.items()
        ]
        lines = [
            f"Cross-validation of a {self.best.family.name} path: {len(self.risk):,} folds, "
            f"{len(penalties):,} penalties",
            *table([("", "penalty", "risk", "std err", "slopes"), *rows]),
        ]
        if 0 < self._best_place == len(penalties) - 1 and penalties[-1]:
            lines.append("  The best penalty is the smallest that was tried.")
        return "\n".join(lines)
