"""`jaxgd.glm.fit` and `cross_validate` for scikit-learn."""

import copy
import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.model_selection import BaseCrossValidator, check_cv

from jaxgd import glm
from jaxgd._core import checks
from jaxgd._models.additive.folds import FoldsLike
from jaxgd._models.additive.options import FamilyLike
from jaxgd._models.design.inputs import Features
from jaxgd.estimators._base import Classifier, Estimator, Regressor, parameters
from jaxgd.glm._options import PenaltyFactor


@parameters
class _GLM(Estimator):
    """The parameters of the estimators that make one fit."""

    _fit_model = staticmethod(glm.fit)

    family: FamilyLike = "gaussian"
    l1: float = 0.0
    l2: float = 0.0
    standardize: bool = False
    penalty_factor: PenaltyFactor | None = None
    intercept: bool = True
    frequencies: bool = False
    method: str = "batch"
    seed: int = 0
    max_rounds: int = 200


class GLMRegressor(_GLM, Regressor):
    """A generalised linear model. The parameters are the options of `jaxgd.glm.fit`.

    Attributes:
        coef_: A slope for each of `terms_`.
        intercept_: On the link scale.
        terms_: The names of the numeric columns and of the factors' indicators.
        model_: The `jaxgd.glm.GLM`, with its `result` and `summary`.
    """


@parameters
class GLMClassifier(_GLM, Classifier):
    """Logistic regression for any number of classes, with the options of `jaxgd.glm.fit`.

    Unlike `LogisticRegression`, it has no penalty unless it is given one. `family` is "auto", which
    is binomial for two classes and multinomial for more, or one of those, or "ordinal".

    Attributes:
        classes_: The labels, sorted.
        coef_: For two classes, shape (1, terms): slopes of the log-odds of `classes_[1]`. For the
            multinomial family, classes by terms. For the ordinal one, shape (1, terms).
        intercept_: One for each row of `coef_`.
        terms_: The names of the numeric columns and of the factors' indicators.
        model_: The `jaxgd.glm.GLM`, with its `result` and `summary`.
    """

    family: FamilyLike = "auto"


@parameters
class _CrossValidated(Estimator):
    """The parameters of the estimators that choose a penalty, and that choice."""

    family: FamilyLike = "gaussian"
    l1_ratio: float = 1.0
    penalties: ArrayLike = 100
    min_ratio: float | None = None
    standardize: bool = True
    penalty_factor: PenaltyFactor | None = None
    intercept: bool = True
    cv: int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] = 10
    rule: str = "best"
    seed: int = 0
    max_rounds: int = 200

    def _fit_model(
        self,
        X: Features,
        y: np.ndarray,
        *,
        cv: int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]],
        rule: str,
        groups: np.ndarray | None,
        **options: Any,
    ) -> glm.GLM:
        checks.choice("rule", rule, ("best", "one_standard_error"))
        folds: FoldsLike
        if not isinstance(cv, numbers.Integral):
            folds = list(check_cv(cv, y, classifier=is_classifier(self)).split(X, y, groups))
        elif len(y) == 1:
            raise ValueError("cross-validation needs at least two rows, got one sample")
        else:
            folds = int(cv)
        result = glm.cross_validate(X, y, folds, groups=groups, progress=False, **options)
        self.penalties_, self.risk_ = result.path.penalties, result.risk
        self.penalty_ = getattr(result, f"{rule}_penalty")
        # A copy of a path does not keep X alive.
        self.cross_validation_ = dataclasses.replace(result, path=copy.copy(result.path))
        return getattr(result, rule)


class GLMRegressorCV(_CrossValidated, Regressor):
    """An elastic net whose penalty is cross-validated, with the options of `jaxgd.glm.path`.

    `cv` is a number of random folds, which `seed` decides, or a splitter, or its splits. `rule` is
    "best" or "one_standard_error".

    Attributes:
        penalty_: The one of `penalties_` that was chosen.
        risk_: The mean deviance of the held-out rows, as folds by penalties.
        cross_validation_: The `jaxgd.glm.CrossValidation`, for its path and for pictures.
        coef_, intercept_, terms_, model_: As for `GLMRegressor`, at `penalty_`.
    """


@parameters
class GLMClassifierCV(_CrossValidated, Classifier):
    """`GLMClassifier` with the parameters and the further attributes of `GLMRegressorCV`."""

    family: FamilyLike = "auto"
