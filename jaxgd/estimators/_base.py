"""scikit-learn's conventions around a `fit` function of jaxgd's."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self, TypeVar, cast, dataclass_transform

import narwhals.stable.v2 as nw
import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from jaxgd._models.additive.model import Model
from jaxgd._models.additive.options import FamilyLike
from jaxgd._models.design import columns
from jaxgd._models.design.inputs import Features, PerRow
from jaxgd.families import Binomial, Family, Multinomial, Ordinal, _names

T = TypeVar("T")


@dataclass_transform(kw_only_default=True, eq_default=False)
def parameters(cls: type[T]) -> type[T]:
    """Give a class the `__init__` that scikit-learn expects, which only stores its arguments."""
    return dataclasses.dataclass(kw_only=True, eq=False, repr=False)(cls)


class Estimator(BaseEstimator):
    """An estimator around `_fit_model`, a function whose options are its `parameters`."""

    # As scikit-learn's group splitters do: folds that ignored the groups would leak in silence.
    __metadata_request__fit = {"groups": True}

    _fit_model: Any
    family: FamilyLike
    model_: Model

    def _fit(
        self,
        X: Features,
        y: np.ndarray,
        weights: PerRow | None,
        offset: PerRow | None,
        groups: PerRow | None,
        **options: object,
    ) -> None:
        """Fit `model_`. The `options` replace parameters of the same names."""
        options = self.get_params(deep=False) | options
        weights, offset, groups = map(_by_position, (weights, offset, groups))
        if groups is not None:  # a splitter would see them first, and not say what is missing
            labels = columns.read_column("groups", columns.dates_as_labels("groups", groups))
            columns.refuse_missing("groups", labels)
        if hasattr(splitter := options.get("folds"), "get_n_splits"):
            options["folds"] = cast(BaseCrossValidator, splitter).split(X, y, groups)
        self.model_ = self._fit_model(
            X, y, weights=weights, offset=offset, groups=groups, **options
        )
        self.terms_ = np.array(self.model_.design.terms, object)

    def _read_fit(self, X: Features, y: PerRow) -> tuple[Features, np.ndarray]:
        """Check X and y by scikit-learn's rules, and forget any earlier fit."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        if hasattr(self, "model_"):
            del self.model_  # if this fit fails, the last must not answer for it
        return self._read(X, reset=True), column_or_1d(_unmasked(y), warn=True)

    def _read(self, X: Features, reset: bool) -> Features:
        """Check X by scikit-learn's rules. A frame stays as it is, with its text and categories."""
        is_frame = isinstance(nw.from_native(X, pass_through=True), nw.DataFrame)
        checks = {} if is_frame else {"accept_sparse": "csr", "ensure_all_finite": False}
        return validate_data(self, _unmasked(X), reset=reset, skip_check_array=is_frame, **checks)

    def _predict(
        self, X: Features, offset: PerRow | None, scale: str, parameter: Hashable = None
    ) -> np.ndarray:
        check_is_fitted(self, "model_")
        X, offset = self._read(X, reset=False), _by_position(offset)
        return self.model_.predict(X, offset, scale, parameter=parameter)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _unmasked(values: T) -> T | np.ndarray:
    """`values` with NaN where they are masked. scikit-learn would use the hidden values."""
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        return np.ma.filled(values.astype(object), np.nan)
    return values


def _by_position(values: PerRow | None) -> np.ndarray | None:
    """`values` with no pandas index, since scikit-learn pairs rows by position."""
    if isinstance(values, list | tuple):
        return columns.as_array("a list of labels or numbers", values)  # a NaN must not become text
    return None if values is None else np.asanyarray(values)


class Regressor(RegressorMixin, Estimator):
    """An estimator that predicts a number for each row."""

    def fit(
        self,
        X: Features,
        y: PerRow,
        sample_weight: PerRow | None = None,
        offset: PerRow | None = None,
        groups: PerRow | None = None,
    ) -> Self:
        """Fit the model.

        Args:
            X: An array, a sparse matrix, or a frame that may have text and categorical columns.
            y: The response.
            sample_weight: A weight for each row, or one for all.
            offset: A known term for each row on the link scale. `predict` then needs one too.
            groups: A label for each row. Folds keep each group together, and standard errors are
                cluster-robust. With metadata routing it is requested by default.
        """
        X, response = self._read_fit(X, y)
        if (family := _names.resolve(self.family)).predicts_classes:
            raise ValueError(
                f"the {family.name} family predicts a probability for each class, which a "
                "regressor cannot; use a classifier"
            )
        self._fit(X, response, sample_weight, offset, groups)
        intercepts = [x.intercept for x in self.model_.predictors]
        self.coef_ = self.model_.slopes
        self.intercept_ = np.array(intercepts) if self.model_.parameters else intercepts[0]
        return self

    def predict(self, X: Features, offset: PerRow | None = None) -> np.ndarray:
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
    """An estimator that predicts a class for each row, and its probability."""

    def fit(
        self,
        X: Features,
        y: PerRow,
        sample_weight: PerRow | None = None,
        offset: PerRow | None = None,
        groups: PerRow | None = None,
    ) -> Self:
        """Fit the model.

        Args:
            X: An array, a sparse matrix, or a frame that may have text and categorical columns.
            y: The class labels. For the ordinal family, numbers or an ordered categorical.
            sample_weight: A weight for each row, or one for all.
            offset: A known term of each row's log-odds, for two classes or the ordinal family.
                Predictions then need one too.
            groups: A label for each row. Folds keep each group together, and standard errors are
                cluster-robust. With metadata routing it is requested by default.
        """
        X, labels = self._read_fit(X, y)
        columns.refuse_missing("y", columns.read_column("y", labels))
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        shown = columns.first_few(classes.tolist())
        if len(classes) == 1:
            raise ValueError(f"y must hold two classes, got only one class: {shown}")
        family, ranks = self._family_for(classes), np.arange(len(classes))
        if family.name == Ordinal.name:
            indicators, _ = family.read(y, columns.read_column, None)
            ranks[codes] = indicators.argmax(axis=1)
        self._fit(X, ranks[codes], sample_weight, offset, groups, family=family)
        self._ranks = ranks  # the model's place for each of `classes_`
        self.classes_ = classes
        self.coef_ = np.atleast_2d(self.model_.slopes)
        self.intercept_ = np.array([x.intercept for x in self.model_.predictors])
        return self

    def _family_for(self, classes: np.ndarray) -> Family:
        """The family for these classes, which the `family` parameter must suit."""
        plain = Binomial() if len(classes) == 2 else Multinomial()
        family = plain if self.family == "auto" else _names.resolve(self.family)
        if not family.predicts_classes and family != plain:
            raise ValueError(
                f"family must be 'auto', {plain.name!r} or 'ordinal' for the {len(classes):,} "
                f"classes of y, got {family.name!r}"
            )
        return family

    def decision_function(self, X: Features, offset: PerRow | None = None) -> np.ndarray:
        """The log-odds of `classes_[1]` for each row; for more classes, rows by their scores.

        Those are the multinomial family's predictors, or the logs of the ordinal one's chances.
        """
        f = self._predict(X, offset, "link")
        if self.model_.family.name == Ordinal.name:
            chances = self.model_.family.predict(f, self.model_.nuisance)[:, self._ranks]
            f = np.log(np.maximum(chances, np.finfo(float).tiny))
        return f[:, 1] - f[:, 0] if f.shape[1:] == (2,) else f

    def predict_proba(self, X: Features, offset: PerRow | None = None) -> np.ndarray:
        """Each row's probability of each of `classes_`."""
        f = self.decision_function(X, offset)
        return softmax(f, axis=1) if f.ndim > 1 else expit(np.outer(f, [-1, 1]))

    def predict(self, X: Features, offset: PerRow | None = None) -> np.ndarray:
        """The likeliest class for each row."""
        f = self.decision_function(X, offset)
        return self.classes_[f.argmax(axis=1) if f.ndim > 1 else (f > 0).astype(int)]
