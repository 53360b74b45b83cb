"""`jaxgd.boosting.fit` for scikit-learn."""

from collections.abc import Mapping
from typing import Any

from jaxgd import boosting
from jaxgd.estimators._base import Classifier, Regressor


class BoostingRegressor(Regressor):
    """Componentwise boosting. The parameters are the options of `jaxgd.boosting.fit`.

    Attributes:
        coef_: A slope for each of `terms_`. It is 0 for a spline, which `model_.effect` gives.
        intercept_: On the link scale.
        terms_: The names of the numeric columns and of the factors' indicators.
        model_: The `jaxgd.boosting.BoostedModel`, with its path.
    """

    _fit_model = boosting.fit

    def __init__(
        self,
        *,
        family: Any = "gaussian",
        steps: int | str = 100,
        rate: float = 0.1,
        step_length: str = "newton",
        start: float | None = None,
        learners: Mapping[str, Any] | None = None,
    ) -> None:
        self.family = family
        self.steps = steps
        self.rate = rate
        self.step_length = step_length
        self.start = start
        self.learners = learners


class BoostingClassifier(Classifier):
    """Componentwise boosting for two classes, with the options of `jaxgd.boosting.fit`.

    Attributes:
        classes_: The two labels, sorted.
        coef_: Shape (1, terms): slopes of the log-odds of `classes_[1]`. It is 0 for a spline.
        intercept_: Shape (1,).
        terms_: The names of the numeric columns and of the factors' indicators.
        model_: The `jaxgd.boosting.BoostedModel`, with its path.
    """

    _fit_model = boosting.fit

    def __init__(
        self,
        *,
        steps: int | str = 100,
        rate: float = 0.1,
        step_length: str = "newton",
        start: float | None = None,
        learners: Mapping[str, Any] | None = None,
    ) -> None:
        self.steps = steps
        self.rate = rate
        self.step_length = step_length
        self.start = start
        self.learners = learners
