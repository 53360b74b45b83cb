"""scikit-learn's conventions around a `fit` function of jaxgd's."""

import dataclasses
from typing import Any, Self, TypeVar, dataclass_transform

import narwhals.stable.v2 as nw
import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from jaxgd._models.additive.model import Model
from jaxgd._models.design import columns
from jaxgd.families import Binomial, Family, Multinomial, Ordinal, _names

T = TypeVar("T")


@dataclass_transform(kw_only_default=True, eq_default=False)
def parameters(cls: type[T]) -> type[T]:
    """Give a class the `__init__` that scikit-learn expects, which only stores its arguments."""
    return dataclasses.dataclass(kw_only=True, eq=False, repr=False)(cls)


class Estimator(BaseEstimator):
    """A subclass names a `fit` function, whose options are its `parameters`."""

    _fit_model: Any
    family: Any
    model_: Model

    def _fit(self, X: Any, y: np.ndarray, weights: Any, offset: Any, **options: Any) -> None:
        options = self.get_params(deep=False) | options
        self.model_ = self._fit_model(
            X, y, weights=_by_position(weights), offset=_by_position(offset), **options
        )
        self.terms_ = np.array(self.model_.design.terms, object)

    def _read_fit(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        if hasattr(self, "model_"):
            del self.model_  # if this fit fails, the last must not answer for it
        return self._read(X, reset=True), column_or_1d(_unmasked(y), warn=True)

    def _read(self, X: Any, reset: bool) -> Any:
        """A frame goes to jaxgd as it is, for the sake of its text and categorical columns."""
        is_frame = isinstance(nw.from_native(X, pass_through=True), nw.DataFrame)
        checks = {} if is_frame else {"accept_sparse": "csr", "ensure_all_finite": False}
        return validate_data(self, _unmasked(X), reset=reset, skip_check_array=is_frame, **checks)

    def _predict(self, X: Any, offset: Any, scale: str, parameter: Any = None) -> np.ndarray:
        check_is_fitted(self, "model_")
        X, offset = self._read(X, reset=False), _by_position(offset)
        return self.model_.predict(X, offset, scale, parameter=parameter)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _unmasked(values: Any) -> Any:
    """scikit-learn would drop a mask, and use the values that it hides."""
    hides = np.ma.isMaskedArray(values) and values.mask.any()
    return values.astype(object).filled(np.nan) if hides else values


def _by_position(values: Any) -> np.ndarray | None:
    """scikit-learn pairs rows by position, whatever a pandas index says."""
    return None if values is None else np.asanyarray(values)


class Regressor(RegressorMixin, Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit the model.

        Args:
            X: An array, a sparse matrix, or a frame that may have text and categorical columns.
            y: The response.
            sample_weight: A weight for each row, or one for all.
            offset: A known term for each row on the link scale. `predict` then needs one too.
        """
        X, y = self._read_fit(X, y)
        if (family := _names.resolve(self.family)).predicts_classes:
            raise ValueError(
                f"the {family.name} family predicts a probability for each class, which a "
                "regressor cannot; use a classifier"
            )
        self._fit(X, y, sample_weight, offset)
        intercepts = [own.intercept for own in self.model_.predictors]
        self.coef_ = self.model_.slopes
        self.intercept_ = np.array(intercepts) if self.model_.parameters else intercepts[0]
        return self

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The fit for each row, on the scale of the response.

        For a `Distribution`, whose mean is not known, it is the first parameter.
        """
        check_is_fitted(self, "model_")
        parameter = None if self.model_.family.has_mean else self.model_.parameters[0]
        return self._predict(X, offset, "response", parameter)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # scikit-learn reads tags before `fit` has had the chance to refuse a wrong family.
        named = _names.BY_NAME.get(self.family) if isinstance(self.family, str) else None
        tags.target_tags.positive_only = getattr(named or self.family, "is_positive", False)
        return tags


class Classifier(ClassifierMixin, Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit the model.

        Args:
            X: An array, a sparse matrix, or a frame that may have text and categorical columns.
            y: The class labels. For the ordinal family, numbers or an ordered categorical.
            sample_weight: A weight for each row, or one for all.
            offset: A known term of each row's log-odds, for two classes or the ordinal family.
                Predictions then need one too.
        """
        given, (X, y) = y, self._read_fit(X, y)
        columns.refuse_missing("y", columns.read_column("y", y))
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        shown = columns.first_few(classes.tolist())
        if len(classes) == 1:
            raise ValueError(f"y must hold two classes, got only one class: {shown}")
        family, ranks = self._family_for(classes), np.arange(len(classes))
        if family.name == Ordinal.name:
            ranks[codes] = family.read(given, columns.read_column, None)[0].argmax(axis=1)
        self._fit(X, ranks[codes], sample_weight, offset, family=family)
        self._ranks = ranks
        self.classes_ = classes
        self.coef_ = np.atleast_2d(self.model_.slopes)
        self.intercept_ = np.array([own.intercept for own in self.model_.predictors])
        return self

    def _family_for(self, classes: np.ndarray) -> Family:
        plain = Binomial() if len(classes) == 2 else Multinomial()
        family = plain if self.family == "auto" else _names.resolve(self.family)
        if not family.predicts_classes and family != plain:
            raise ValueError(
                f"family must be 'auto', {plain.name!r} or 'ordinal' for the {len(classes):,} "
                f"classes of y, got {family.name!r}"
            )
        return family

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """The log-odds of `classes_[1]` for each row; for more classes, rows by their scores.

        Those are the multinomial family's predictors, or the logs of the ordinal one's chances.
        """
        f = self._predict(X, offset, "link")
        if self.model_.family.name == Ordinal.name:
            chances = self.model_.family.predict(f, self.model_.nuisance)[:, self._ranks]
            f = np.log(np.maximum(chances, np.finfo(float).tiny))
        return f[:, 1] - f[:, 0] if f.shape[1:] == (2,) else f

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Each row's probability of each of `classes_`."""
        f = self.decision_function(X, offset)
        return softmax(f, axis=1) if f.ndim > 1 else expit(np.outer(f, [-1, 1]))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The likeliest class for each row."""
        f = self.decision_function(X, offset)
        return self.classes_[f.argmax(axis=1) if f.ndim > 1 else (f > 0).astype(int)]
