"""`jaxgd.boosting.fit` for scikit-learn."""

from collections.abc import Mapping, Sequence

from sklearn.model_selection import BaseCrossValidator

from jaxgd import boosting
from jaxgd._models.additive.folds import FoldsLike
from jaxgd.boosting._requests import Learners
from jaxgd.estimators._base import Classifier, Estimator, Regressor, parameters
from jaxgd.families import Family
from jaxgd.families._base import Label


@parameters
class _Boosting(Estimator):
    _fit_model = staticmethod(boosting.fit)

    family: str | Family = "gaussian"
    steps: int | str | None = None
    rate: float = 0.1
    step_length: str = "newton"
    start: float | Mapping[Label, float] | None = None
    learners: Learners = None
    mandatory: Sequence[str] = ()
    folds: FoldsLike | BaseCrossValidator | None = None


class BoostingRegressor(_Boosting, Regressor):
    """Componentwise boosting. The parameters are the options of `jaxgd.boosting.fit`.

    `folds` may also be a splitter.

    Attributes:
        coef_: A slope for each of `terms_`. It is 0 for a spline, which `model_.effect` gives.
            With several predictors it is `model_.parameters` by terms.
        intercept_: On the link scale, or one for each predictor.
        terms_: The names of the numeric columns and of the factors' indicators.
        model_: The `jaxgd.boosting.BoostedModel`, with its path.
    """


@parameters
class BoostingClassifier(_Boosting, Classifier):
    """Componentwise boosting for any number of classes, with the options of `jaxgd.boosting.fit`.

    `family` is "auto", which is binomial for two classes and multinomial for more, or one of those,
    or "ordinal".

    Attributes:
        classes_: The labels, sorted.
        coef_: For two classes, shape (1, terms): slopes of the log-odds of `classes_[1]`. For more,
            the multinomial family's slopes as classes by terms, or the ordinal one's as one row.
            It is 0 for a spline.
        intercept_: One for each row of `coef_`.
        terms_: The names of the numeric columns and of the factors' indicators.
        model_: The `jaxgd.boosting.BoostedModel`, with its path.
    """

    family: str | Family = "auto"
