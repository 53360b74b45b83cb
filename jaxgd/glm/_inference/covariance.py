"""What a model keeps of its uncertainty, and of how well it fits."""

import dataclasses
import enum

import numpy as np

from jaxgd._core.checks import fits_in_memory
from jaxgd._models.additive.model import Description
from jaxgd._models.design.matrix import Matrix


class Mark(enum.IntEnum):
    """Why a parameter has no standard error. Files hold these numbers."""

    NONE = 0
    ABSENT = 1  # an intercept that the model does not estimate
    REFERENCE = 2
    COLLINEAR = 3
    CONSTANT = 4
    UNSEEN = 5
    SEPARATED = 6


@dataclasses.dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance of a fit's parameters, as `root @ root.T + diag(variance)`.

    That form keeps a large factor small and predictions accurate. The parameters are each
    predictor's intercept and slopes in turn, and then any thresholds. Each has a `Mark` in `marks`.
    """

    root: np.ndarray
    variance: np.ndarray
    marks: np.ndarray

    def standard_errors(self) -> np.ndarray:
        errors = np.hypot(np.hypot.reduce(self.root, axis=1, initial=0), np.sqrt(self.variance))
        errors[self.marks >= Mark.COLLINEAR] = np.nan
        errors[self.marks == Mark.SEPARATED] = np.inf
        return errors

    def matrix(self) -> np.ndarray:
        """The whole matrix, for the parameters that are not absent."""
        shown = self.marks != Mark.ABSENT
        count, root = int(shown.sum()), self.root[shown]
        fits_in_memory(f"the covariance of {count:,} terms", 8 * count**2, "use standard_errors")
        matrix, marked = root @ root.T, self.marks[shown] >= Mark.COLLINEAR
        matrix[marked] = matrix[:, marked] = np.nan
        np.fill_diagonal(matrix, self.standard_errors()[shown] ** 2)
        return matrix

    def loadings(self, rows: Matrix, terms: np.ndarray, predictors: int) -> np.ndarray:
        """How each predictor's fit, and then each threshold, follows each column of `root`.

        `terms` are those of the columns of `rows`. The last axis is that of the rows.
        """
        count = predictors * (1 + len(terms))
        root = self.root[:count].reshape(predictors, 1 + len(terms), -1).transpose(0, 2, 1)
        fits = root[..., :1] + rows.times(root[..., 1 + terms])
        return np.concatenate([fits, self.root[count:, :, None].repeat(rows.shape[0], axis=2)])

    def level_variance(self, rows: Matrix, terms: np.ndarray, predictors: int) -> np.ndarray:
        """The part of each row's variance that comes from `variance`, which `loadings` leave out.

        It is infinite for a level that had no row in the fit.
        """

        def weighted_squares(weights: np.ndarray) -> np.ndarray:
            total = np.zeros(rows.shape[0])
            for part, own in rows.parts_with(weights[1 + terms]):
                if own.any():
                    total += part.transposed().squares(own)
            return total

        marks = self.marks[: predictors * (1 + len(terms))].reshape(predictors, -1)
        unseen = (marks == Mark.UNSEEN).all(axis=0)  # a class with no rows has that mark throughout
        return np.where(weighted_squares(1.0 * unseen) > 0, np.inf, weighted_squares(self.variance))


@dataclasses.dataclass(frozen=True, eq=False)
class Inference:
    """The figures of a fit. One that it does not have is `None`.

    Attributes:
        total: How many observations there were: rows, or the sum of weights that count rows.
        df: How many parameters were estimated, not counting a dispersion.
        is_sandwich: Whether `covariance` is Huber's and White's, which needs no likelihood.
        groups: How many independent groups of rows there were, if it is cluster-robust.
        lack: Why there is no `covariance`.
    """

    total: float
    deviance: float
    null_deviance: float | None
    df: int | None = None
    dispersion: float | None = None
    log_likelihood: float | None = None
    is_sandwich: bool = False
    groups: int | None = None
    lack: str | None = None
    covariance: Covariance | None = None

    @property
    def aic(self) -> float | None:
        if self.log_likelihood is None or self.df is None:
            return None
        return -2 * self.log_likelihood + 2 * self.df

    def contents(self) -> tuple[Description, dict[str, np.ndarray]]:
        """The JSON and the arrays that a file holds."""
        figures = {name: x for name, x in vars(self).items() if name != "covariance"}
        arrays = vars(self.covariance) if self.covariance else {}
        return figures, {f"covariance.{name}": x for name, x in arrays.items()}

    @classmethod
    def restore(cls, figures: Description, arrays: dict[str, np.ndarray]) -> "Inference":
        """The inverse of `contents`."""
        if figures["lack"]:
            return cls(**figures)
        fields = {x.name: arrays[f"covariance.{x.name}"] for x in dataclasses.fields(Covariance)}
        return cls(**figures, covariance=Covariance(**fields))
