"""A fitted generalised linear model."""

import dataclasses
from typing import Any, TypeVar

import numpy as np
from scipy import special

from jaxgd._core import checks
from jaxgd._core.printing import Text
from jaxgd._core.result import History, Result
from jaxgd._models.additive.model import Description, Model
from jaxgd._models.additive.predictor import Predictor
from jaxgd._models.additive.summary import INTERCEPT, SUMMARY_ROWS, summary
from jaxgd._models.design.design import refuse_duplicates
from jaxgd._models.design.inputs import Features, PerRow
from jaxgd._models.design.labels import level_name
from jaxgd.glm._inference.covariance import Covariance, Inference, Mark
from jaxgd.glm._inference.intervals import errors_of_fit, log_odds
from jaxgd.glm._inference.wald import Wald
from jaxgd.glm._tables import estimates_table, goodness_of_fit, tests_table

T = TypeVar("T")

_SAVED_OF_RESULT = ("value", "steps", "evaluations", "grad_norm", "cause")
_SAVED_OF_HISTORY = ("step", "value", "grad_norm")
_SAVED_OPTIONS = ("l1", "l2", "standardize", "penalty_factor", "collinear")
_RIDGE = "a ridge leaves no count of parameters. Use glm.cross_validate to compare fits"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GLM(Model):
    """What `jaxgd.glm.fit` returns: `coef`, `predict`, `standard_errors`, `summary` and more.

    Asking for a figure that the fit does not have raises a `ValueError` that says why.

    Attributes:
        l1, l2, standardize, penalty_factor: The penalty of the fit.
        collinear: The terms that were left out, as combinations of earlier ones.
        result: The run. Its `params` are the intercept and the slopes, its `value` is the
            objective, and its `grad_norm` is the Newton decrement.
    """

    KIND = "glm"
    VERSION = 3

    l1: float
    l2: float
    standardize: bool
    penalty_factor: dict[str, float]
    collinear: tuple[str, ...]
    result: Result
    inference: Inference | None

    def __post_init__(self) -> None:
        params = {"intercept": self.intercept, "slopes": self.slopes}
        object.__setattr__(self, "result", dataclasses.replace(self.result, params=params))

    def _figure(self, name: str, what: str, why: str = _RIDGE) -> Any:
        """A member of `inference`. If it is lacking, the error says `what` that is, and `why`."""
        if self.inference is None:
            raise ValueError(f"a model saved by jaxgd 0.1 has no {what}; fit it again")
        if (figure := getattr(self.inference, name)) is None:
            raise ValueError(f"this fit has no {what}: {why}")
        return figure

    @property
    def deviance(self) -> float:
        """The rows' weighted deviance. For a Cox model, -2 times the log partial likelihood."""
        return float(self._figure("deviance", "deviance"))

    @property
    def null_deviance(self) -> float:
        """The deviance of the best constant, beside any offset."""
        why = f"its deviance depends on the estimated {self.family.nuisance_name}"
        return float(self._figure("null_deviance", "null deviance", why))

    @property
    def dispersion(self) -> float:
        """Pearson's estimate for the Gaussian, gamma and Tweedie families, and otherwise 1.

        It is that of a row of weight 1. Separated rows still count in its degrees of freedom.
        """
        return float(self._figure("dispersion", "dispersion"))

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood of the training rows; for gamma and Tweedie, at `dispersion`."""
        return self._likelihood_figure("log_likelihood")

    @property
    def aic(self) -> float:
        """Akaike's criterion, which counts the coefficients, thresholds and any estimated size.

        As in statsmodels, a dispersion is not counted, so R's Gaussian AIC is 2 higher. A lasso
        counts the slopes that are not 0.
        """
        return self._likelihood_figure("aic")

    def _likelihood_figure(self, name: str) -> float:
        why = _RIDGE if self.l2 else f"the {self.family.name} loss is not a likelihood"
        return float(self._figure(name, "log-likelihood or AIC", why))

    @property
    def _covariance(self) -> Covariance:
        why = self.inference.lack if self.inference else None
        return self._figure("covariance", "standard errors", str(why))

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of the estimates, in the order of `standard_errors`, class by class."""
        return self._covariance.matrix()

    @property
    def standard_errors(self) -> dict[Any, Any]:
        """The standard errors, in a dict like `coef` that begins with any "(intercept)".

        A term that was left out has NaN, and a separated one infinity. Thresholds come last,
        named as "low|mid". A multinomial fit's are keyed by class first, and the first class's
        are 0.

        A fit has none if it has a penalty, falls short of convergence, or leaves no residual
        degrees of freedom for its dispersion. Nor has it any with just one group, or with over
        about 5,800 groups and as many coefficients. A sparse or multinomial fit of over 4,096
        coefficients has none, unless its dense columns have the rows for them. The largest factor
        does not count towards that limit, except in a Cox, multinomial, ordinal, Huber, expectile
        or custom fit.
        """
        return self._labelled(self._covariance.standard_errors().tolist())

    @property
    def p_values(self) -> dict[Any, Any]:
        """The p-values of two-sided Wald tests for 0, in a dict like `standard_errors`."""
        return self._labelled(self._wald().p_values.tolist())

    def coef_intervals(self, level: float = 0.95) -> dict[Any, Any]:
        """Wald intervals, as pairs in a dict like `standard_errors`."""
        lower, upper = self._wald().interval(level)
        return self._labelled(list(zip(lower.tolist(), upper.tolist(), strict=True)))

    def interval(
        self,
        X: Features,
        level: float = 0.95,
        *,
        offset: PerRow | None = None,
        scale: str = "response",
        of: str = "mean",
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper ends of an interval for each number that `predict` gives.

        It is symmetric on the link scale; for the probability of a class, in the log-odds. A Cox
        model's is for the hazard relative to the mean row.

        Args:
            X, offset, scale: As for `predict`.
            level: The confidence, between 0 and 1.
            of: "mean", or for the Gaussian family "observation", which adds the noise of a new
                row of weight 1.
        """
        checks.choice("scale", scale, ("response", "link"))
        checks.choice("of", of, ("mean", "observation"))
        if of == "observation" and not self.family.is_least_squares:
            raise ValueError(f"of must be 'mean' for the {self.family.name} family")
        covariance = self._covariance
        rows, f = self._read_rows("interval", X, offset)
        centre, jacobian, to_response = f, None, self.family.inverse_link
        if self.family.predicts_classes and scale == "response":
            centre, jacobian = log_odds(self.family, f, self.nuisance)
            to_response = special.expit
        errors = errors_of_fit(covariance, rows, f, jacobian).reshape(centre.shape)
        if of == "observation":
            errors = np.hypot(errors, self.dispersion**0.5)
        lower, upper = Wald(centre.T, errors.T, self._residual_df).interval(level)
        if scale == "response":
            with np.errstate(over="ignore"):
                lower, upper = to_response(lower), to_response(upper)
        return np.minimum(lower, upper), np.maximum(lower, upper)

    def summary(self, level: float = 0.95) -> str:
        """A table of every term, with its standard error, test and interval, under the deviance."""
        inference, lines = self.inference, [self._headline(), *self._facts()]
        if inference is not None:
            lines.append(goodness_of_fit(inference, self.family.has_dispersion))
        if inference is None or inference.covariance is None:
            lines += estimates_table(self._names(), self._estimates(), self.slopes)
            why = inference.lack if inference else "it was saved by jaxgd 0.1"
            return Text.of(*lines, note=f"No standard errors: {why}.")
        marks = inference.covariance.marks
        lines.append(f"  {_kind_of_errors(inference)}")
        lines += tests_table(self._names(), self._wald(), marks, level)
        if (places := np.flatnonzero(marks == Mark.REFERENCE)).size:
            reference = level_name(self.parameters[places[0] // (1 + len(self.design.terms))])
            return Text.of(*lines, note=f"Log-odds are against the class {reference!r}.")
        return Text.of(*lines)

    def _thresholds(self) -> dict[str, float]:
        """An ordinal model's thresholds, by the names of the classes on either side."""
        if not (self.classes and np.ndim(self.nuisance)):
            return {}
        names = list(map(level_name, self.classes))
        return {f"{a}|{b}": x for a, b, x in zip(names, names[1:], self.nuisance, strict=False)}

    def _names(self) -> list[str]:
        """The names of the parameters, in the order of `Covariance`."""
        prefixes = [f"{level_name(name)}: " for name in self.parameters] or [""]
        terms = (INTERCEPT, *self.design.terms)
        return [prefix + term for prefix in prefixes for term in terms] + list(self._thresholds())

    def _estimates(self) -> np.ndarray:
        """The parameters, in the order of `Covariance`."""
        by_predictor = (np.append(x.intercept, x.slopes) for x in self.predictors)
        return np.concatenate([*by_predictor, list(self._thresholds().values())])

    def _labelled(self, values: list[T]) -> dict[Any, Any]:
        """A value for each parameter, in a dict like `standard_errors`."""
        names = (INTERCEPT, *self.design.terms, *self._thresholds())
        first = 1 if self._covariance.marks[0] == Mark.ABSENT else 0
        refuse_duplicates(names[first:])
        by_predictor = [
            dict(zip(names[first:], values[start + first : start + len(names)], strict=True))
            for start in range(0, len(values), len(names))
        ]
        return self._by_parameter(by_predictor)

    @property
    def _residual_df(self) -> float:
        """The degrees of freedom of Student's t, which is exact only for least squares."""
        total, df = self._figure("total", "tests"), self._figure("df", "tests")
        if not self.family.is_least_squares:
            return np.inf
        groups = self.inference and self.inference.groups
        return float(groups - 1 if groups else total - df)

    def _wald(self) -> Wald:
        return Wald(self._estimates(), self._covariance.standard_errors(), self._residual_df)

    def _headline(self) -> str:
        parts = [f"GLM: {self.family.name}"]
        parts += [f"{name}={x:g}" for name, x in (("l1", self.l1), ("l2", self.l2)) if x]
        if self.standardize and (self.l1 or self.l2):
            parts.append("standardised")
        if self.collinear:
            parts.append(f"{len(self.collinear):,} collinear left out")
        ending = "converged" if self.result.converged else f"NOT CONVERGED. {self.result.message}"
        return ", ".join([*parts, ending])

    def __repr__(self) -> str:
        terms, names, estimates = len(self.design.terms), self._names(), self._estimates()
        places = np.arange(len(self.predictors) * (1 + terms))
        is_intercept = places % (1 + terms) == 0
        used = places[~is_intercept & (estimates[places] != 0)]
        shown = used[:SUMMARY_ROWS].tolist()
        if not self._thresholds():
            shown += places[is_intercept].tolist()
        rows = [(names[k], f"{estimates[k]:.6g}") for k in sorted(shown)]
        fitted_predictors = len(self.predictors)
        if self.parameters and not (self.l1 or self.l2):
            fitted_predictors -= 1  # the reference class
        headline = "\n".join([self._headline(), *self._facts()])
        return summary(headline, [("term", "coef"), *rows], len(used), terms * fitted_predictors)

    def _contents(self) -> tuple[Description, dict[str, np.ndarray]]:
        figures, arrays = self.inference.contents() if self.inference else (None, {})
        history = self.result.history
        arrays |= {name: getattr(self.result, name) for name in _SAVED_OF_RESULT}
        arrays |= {f"history.{name}": getattr(history, name) for name in _SAVED_OF_HISTORY}
        arrays["slopes"] = self.slopes
        description = {name: getattr(self, name) for name in _SAVED_OPTIONS}
        description["intercept"] = [x.intercept for x in self.predictors]
        description["nuisance"] = np.asarray(self.nuisance).tolist()
        description["inference"] = figures
        return description, arrays

    @classmethod
    def _restore(
        cls, description: Description, arrays: dict[str, np.ndarray], **shared: Any
    ) -> "GLM":
        """The model that `_contents` described. Files of format 1 lack what has a default here."""
        result = Result(
            params=None,
            history=History(**{name: arrays[f"history.{name}"] for name in _SAVED_OF_HISTORY}),
            rule_state=None,
            **{name: arrays[name][()] for name in _SAVED_OF_RESULT},
        )
        intercepts, nuisance = np.ravel(description["intercept"]).tolist(), description["nuisance"]
        slopes = arrays["slopes"].reshape(len(intercepts), len(shared["design"].terms))
        figures = description.get("inference")
        return cls(
            **shared,
            predictors=tuple(map(Predictor, intercepts, slopes)),
            nuisance=np.array(nuisance) if np.ndim(nuisance) else float(nuisance),
            l1=float(description["l1"]),
            l2=float(description["l2"]),
            standardize=description.get("standardize", False),
            penalty_factor=description.get("penalty_factor", {}),
            collinear=tuple(description["collinear"]),
            result=result,
            inference=Inference.restore(figures, arrays) if figures else None,
        )


def _kind_of_errors(inference: Inference) -> str:
    if inference.groups:
        return f"Cluster-robust standard errors, from {inference.groups:,} groups."
    if inference.is_sandwich:
        return "Sandwich standard errors (HC0)."
    return "Model-based standard errors, for independent rows."
