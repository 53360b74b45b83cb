"""`jaxgd.glm.fit` for scikit-learn."""

from typing import Any

from jaxgd import glm
from jaxgd.estimators._base import Classifier, Regressor


class GLMRegressor(Regressor):
    """A generalised linear model. The parameters are the options of `jaxgd.glm.fit`.

    Attributes:
        coef_: A slope for each of `terms_`.
        intercept_: On the link scale.
        terms_: The names of the numeric columns and of the factors' indicators.
        model_: The `jaxgd.glm.GLM`, with its `result`.
    """

    _fit_model = glm.fit

    def __init__(
        self,
        *,
        family: Any = "gaussian",
        l1: float = 0.0,
        l2: float = 0.0,
        intercept: bool = True,
        method: str = "batch",
        seed: int = 0,
        max_rounds: int = 200,
    ) -> None:
        self.family = family
        self.l1 = l1
        self.l2 = l2
        self.intercept = intercept
        self.method = method
        self.seed = seed
        self.max_rounds = max_rounds


class GLMClassifier(Classifier):
    """Logistic regression for two classes. The parameters are the options of `jaxgd.glm.fit`.

    Unlike `LogisticRegression`, it has no penalty unless it is given one.

    Attributes:
        classes_: The two labels, sorted.
        coef_: Shape (1, terms): slopes of the log-odds of `classes_[1]`.
        intercept_: Shape (1,).
        terms_: The names of the numeric columns and of the factors' indicators.
        model_: The `jaxgd.glm.GLM`, with its `result`.
    """

    _fit_model = glm.fit

    def __init__(
        self,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        intercept: bool = True,
        method: str = "batch",
        seed: int = 0,
        max_rounds: int = 200,
    ) -> None:
        self.l1 = l1
        self.l2 = l2
        self.intercept = intercept
        self.method = method
        self.seed = seed
        self.max_rounds = max_rounds
