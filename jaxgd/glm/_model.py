"""A fitted generalised linear model."""

import dataclasses
from typing import Any

import numpy as np
from scipy import special

from jaxgd._core import checks
from jaxgd._core.result import History, Result
from jaxgd._models.additive.model import Model
from jaxgd._models.additive.predictor import Predictor
from jaxgd._models.additive.summary import INTERCEPT, SUMMARY_ROWS, Text, summary, table
from jaxgd._models.design.columns import level_name
from jaxgd._models.design.design import refuse_duplicates
from jaxgd.glm._inference import intervals as _intervals
from jaxgd.glm._inference.covariance import Covariance, Inference, Mark

_FIGURES = ("value", "steps", "evaluations", "grad_norm", "cause")
_RECORDS = ("step", "value", "grad_norm")
_RIDGE = "a ridge leaves no count of parameters. Use glm.cross_validate to compare fits"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GLM(Model):
    """What `jaxgd.glm.fit` returns: `coef`, `predict`, `standard_errors`, `summary` and more.

    Asking for a figure that the fit does not have raises a `ValueError` that says why.

    Attributes:
        l1, l2, standardize, penalty_factor: The penalty of the fit.
        collinear: The terms that were left out, as combinations of earlier ones.
        result: The run. Its `params` are the intercept and the slopes, its `value` is the
            objective, and its `grad_norm` is measured where the Hessian is the identity.
    """

    KIND = "glm"
    VERSION = 2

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
        if self.inference is None:
            raise ValueError(f"a model saved by jaxgd 0.1 has no {what}; fit it again")
        if (figure := getattr(self.inference, name)) is None:
            raise ValueError(f"this fit has no {what}: {why}")
        return figure

    @property
    def deviance(self) -> float:
        """The weighted sum over the rows. For a Cox model, -2 times the log partial likelihood."""
        return float(self._figure("deviance", "deviance"))

    @property
    def null_deviance(self) -> float:
        """That of the best constant."""
        why = f"its deviance depends on the estimated {self.family.nuisance_name}"
        return float(self._figure("null_deviance", "null deviance", why))

    @property
    def dispersion(self) -> float:
        """Pearson's estimate for the Gaussian, gamma and Tweedie families, and otherwise 1."""
        return float(self._figure("dispersion", "dispersion"))

    @property
    def log_likelihood(self) -> float:
        why = _RIDGE if self.l2 else f"the {self.family.name} loss is not a likelihood"
        return float(self._figure("log_likelihood", "log-likelihood or AIC", why))

    @property
    def aic(self) -> float:
        """As in statsmodels, a dispersion is not counted as a parameter; R's is then 2 higher."""
        return -2 * self.log_likelihood + 2 * self._figure("df", "AIC")

    @property
    def _covariance(self) -> Covariance:
        why = self.inference.lack if self.inference else None
        return self._figure("covariance", "standard errors", str(why))

    @property
    def covariance(self) -> np.ndarray:
        """That of the estimates, in the order of `standard_errors`."""
        return self._covariance.matrix()

    @property
    def standard_errors(self) -> dict[Any, Any]:
        """A dict like `coef`, that begins with "(intercept)" if one was estimated.

        A term that was left out has NaN, and a separated one infinity. Thresholds come last.
        """
        return self._labelled(self._covariance.standard_errors().tolist())

    @property
    def p_values(self) -> dict[Any, Any]:
        """Those of two-sided Wald tests for 0, in a dict like `standard_errors`."""
        return self._labelled(self._tests()[1].tolist())

    def coef_intervals(self, level: float = 0.95) -> dict[Any, Any]:
        """Wald intervals, as pairs in a dict like `standard_errors`."""
        return self._labelled(list(zip(*(x.tolist() for x in self._ends(level)), strict=True)))

    def interval(
        self,
        X: Any,
        level: float = 0.95,
        *,
        offset: Any = None,
        scale: str = "response",
        of: str = "mean",
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper ends of an interval for each number that `predict` gives.

        It is symmetric on the link scale; for the probability of a class, in the log-odds.

        Args:
            X, offset, scale: As for `predict`.
            level: The confidence, between 0 and 1.
            of: "mean", or for the Gaussian family "observation", which adds a new row's noise.
        """
        checks.choice("scale", scale, ("response", "link"))
        checks.choice("of", of, ("mean", "observation"))
        if of == "observation" and not self.family.is_least_squares:
            raise ValueError(f"of must be 'mean' for the {self.family.name} family")
        covariance, width = self._covariance, self._quantile(level)
        (rows, f), slopes = self._read_rows("interval", X, offset), None
        centre = f
        if self.family.predicts_classes and scale == "response":
            centre, slopes = _intervals.log_odds(self.family, f, self.nuisance)
        errors = _intervals.errors_of_fit(covariance, rows, f, slopes).reshape(centre.shape)
        errors = np.hypot(errors, self.dispersion**0.5 * (of == "observation"))
        ends = [(centre - width * errors).T, (centre + width * errors).T]
        if scale == "response":
            with np.errstate(over="ignore"):
                ends = list(
                    map(self.family.inverse_link if slopes is None else special.expit, ends)
                )
        return np.minimum(*ends), np.maximum(*ends)

    def summary(self, level: float = 0.95) -> str:
        """A table of every term, with its standard error, test and interval, under the deviance."""
        lines, estimates = [self._headline(), *self._facts(), *self._goodness()], self._estimates()
        rows: list[tuple[str, ...]]
        if self.inference is None or self.inference.covariance is None:
            rows = [
                (name, f"{x:.6g}") for name, x in zip(self._names(), estimates, strict=True) if x
            ]
            lack = self.inference.lack if self.inference else "it was saved by jaxgd 0.1"
            zeros = self.slopes.size - np.count_nonzero(self.slopes)
            notes = [f"  {zeros:,} of {self.slopes.size:,} slopes are 0."] * bool(zeros)
            return Text.of(
                *lines,
                *table([("term", "coef"), *rows]),
                *notes,
                note=f"No standard errors: {lack}.",
            )
        statistic = "t" if self.family.is_least_squares else "z"
        ends = self._ends(level)
        tails = (f"{50 * (1 + side * level):g}%" for side in (-1, 1))
        marks, errors = self._covariance.marks, self._covariance.standard_errors()
        rows = [("term", "coef", "std err", statistic, "p", *tails)]
        figures = zip(errors, *self._tests(), *ends, strict=True)
        for name, x, mark, own in zip(self._names(), estimates, marks, figures, strict=True):
            if mark == Mark.NONE:
                formats = ".4g", ".2f", ".2g", ".4g", ".4g"
                rows.append((name, f"{x:.6g}", *map(format, own, formats)))
            elif mark > Mark.REFERENCE:
                rows.append((name, f"{x:.6g}", Mark(mark).name.lower(), *[""] * 4))
        note = "Sandwich standard errors (HC0)." * self.inference.is_sandwich
        if (held := np.flatnonzero(marks == Mark.REFERENCE)).size:
            reference = self.parameters[held[0] // (1 + len(self.design.terms))]
            note = f"Log-odds are against the class {level_name(reference)!r}."
        return Text.of(*lines, *table(rows), note=note)

    def _thresholds(self) -> dict[str, float]:
        if not (self.classes and np.ndim(self.nuisance)):
            return {}
        names = list(map(level_name, self.classes))
        return {f"{a}|{b}": x for a, b, x in zip(names, names[1:], self.nuisance, strict=False)}

    def _names(self) -> list[str]:
        """Those of the parameters, in the order of `Covariance`."""
        prefixes = [f"{level_name(name)}: " for name in self.parameters] or [""]
        terms = (INTERCEPT, *self.design.terms)
        return [prefix + term for prefix in prefixes for term in terms] + list(self._thresholds())

    def _estimates(self) -> np.ndarray:
        each = (np.append(own.intercept, own.slopes) for own in self.predictors)
        return np.concatenate([*each, list(self._thresholds().values())])

    def _labelled(self, values: list[Any]) -> dict[Any, Any]:
        names, marks = (INTERCEPT, *self.design.terms, *self._thresholds()), self._covariance.marks
        first = int(marks[0] == Mark.ABSENT)
        refuse_duplicates(names[first:])
        each = (values[k : k + len(names)] for k in range(0, len(values), len(names)))
        return self._by_parameter([dict(zip(names[first:], x[first:], strict=True)) for x in each])

    @property
    def _residual_df(self) -> float:
        """That of Student's t, which is exact only for least squares. Others use the normal."""
        total, df = self._figure("total", "tests"), self._figure("df", "tests")
        return float(total - df) if self.family.is_least_squares else np.inf

    def _quantile(self, level: float) -> float:
        level = checks.number_between("level", level, 0, 1)
        return float(special.stdtrit(self._residual_df, (1 + level) / 2))

    def _tests(self) -> tuple[np.ndarray, np.ndarray]:
        errors = self._covariance.standard_errors()
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(np.isfinite(errors), self._estimates() / errors, np.nan)
        return ratios, 2 * special.stdtr(self._residual_df, -abs(ratios))

    def _ends(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        reach = self._covariance.standard_errors() * self._quantile(level)
        return self._estimates() - reach, self._estimates() + reach

    def _headline(self) -> str:
        penalties = [f"{name}={x:g}" for name, x in (("l1", self.l1), ("l2", self.l2)) if x]
        penalties += ["standardised"] * bool(penalties and self.standardize)
        ending = "converged" if self.result.converged else f"NOT CONVERGED. {self.result.message}"
        left_out = [f"{len(self.collinear):,} collinear left out"] if self.collinear else []
        return ", ".join([f"GLM: {self.family.name}", *penalties, *left_out, ending])

    def _goodness(self) -> list[str]:
        if (own := self.inference) is None:
            return []
        figures = {"deviance": own.deviance, "null deviance": own.null_deviance}
        figures["dispersion"] = own.dispersion if self.family.has_dispersion else None
        figures["AIC"] = None if own.log_likelihood is None else self.aic
        facts = [f"{name} {x:.6g}" for name, x in figures.items() if x is not None]
        facts += [] if own.df is None else [f"{own.df:,} parameter{'s' * (own.df != 1)}"]
        return ["  " + "; ".join(facts)]

    def __repr__(self) -> str:
        size, estimates = 1 + len(self.design.terms), self._estimates()
        places = np.arange(size * len(self.predictors))
        used = np.flatnonzero(estimates[places] * (places % size))
        always = places[:0] if self._thresholds() else places[::size]
        names = self._names()
        rows = [(names[k], f"{estimates[k]:.6g}") for k in sorted([*always, *used[:SUMMARY_ROWS]])]
        has_reference = bool(self.parameters) and not (self.l1 or self.l2)
        candidates = (size - 1) * (len(self.predictors) - has_reference)
        return summary(
            "\n".join([self._headline(), *self._facts()]),
            [("term", "coef"), *rows],
            len(used),
            candidates,
        )

    def _contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        figures, arrays = self.inference.contents() if self.inference else (None, {})
        arrays |= {name: getattr(self.result, name) for name in _FIGURES}
        arrays |= {f"history.{name}": getattr(self.result.history, name) for name in _RECORDS}
        names = ("l1", "l2", "standardize", "penalty_factor", "collinear")
        return {
            **{name: getattr(self, name) for name in names},
            "intercept": [own.intercept for own in self.predictors],
            "nuisance": np.asarray(self.nuisance).tolist(),
            "inference": figures,
        }, arrays | {"slopes": self.slopes}

    @classmethod
    def _restore(
        cls, description: dict[str, Any], arrays: dict[str, np.ndarray], **shared: Any
    ) -> "GLM":
        """The first release's files lack what has a default here."""
        result = Result(
            params=None,
            history=History(*(arrays[f"history.{name}"] for name in _RECORDS)),
            rule_state=None,
            **{name: arrays[name][()] for name in _FIGURES},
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
            inference=figures and Inference.restore(figures, arrays),
        )
