"""A fitted generalised linear model."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd._core.result import History, Result
from jaxgd._model.model import Model
from jaxgd._model.predictor import Predictor
from jaxgd._model.summary import INTERCEPT, SUMMARY_ROWS, summary

_NUMBERS = ("nuisance", "l1", "l2")
_FIGURES = ("value", "steps", "evaluations", "grad_norm", "cause")
_RECORDS = ("step", "value", "grad_norm")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GLM(Model):
    """What `jaxgd.glm.fit` returns: `intercept`, `coef`, `predict`, `effect` and `save`.

    Attributes:
        l1, l2: The penalties of the fit.
        collinear: The terms that were left out, as combinations of earlier ones.
        result: The run. Its `params` are the intercept and the slopes, its `value` is the
            objective, and its `grad_norm` is measured where the Hessian is the identity.
    """

    KIND = "glm"
    VERSION = 2

    l1: float
    l2: float
    collinear: tuple[str, ...]
    result: Result

    def __post_init__(self) -> None:
        params = {"intercept": self.intercept, "slopes": self.slopes}
        object.__setattr__(self, "result", dataclasses.replace(self.result, params=params))

    def _contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        names = (*_NUMBERS, "intercept", "collinear")
        arrays = {name: getattr(self.result, name) for name in _FIGURES}
        arrays |= {f"history.{name}": getattr(self.result.history, name) for name in _RECORDS}
        return {name: getattr(self, name) for name in names}, arrays | {"slopes": self.slopes}

    @classmethod
    def _restore(
        cls, description: dict[str, Any], arrays: dict[str, np.ndarray], **shared: Any
    ) -> "GLM":
        result = Result(
            params=None,
            history=History(*(arrays[f"history.{name}"] for name in _RECORDS)),
            rule_state=None,
            **{name: arrays[name][()] for name in _FIGURES},
        )
        shared |= {name: float(description[name]) for name in _NUMBERS}
        slopes = arrays["slopes"].reshape(len(shared["design"].terms))
        return cls(
            **shared,
            predictors=(Predictor(float(description["intercept"]), slopes),),
            collinear=tuple(description["collinear"]),
            result=result,
        )

    def __repr__(self) -> str:
        penalties = [f"{name}={x:g}" for name, x in (("l1", self.l1), ("l2", self.l2)) if x]
        ending = "converged" if self.result.converged else f"NOT CONVERGED. {self.result.message}"
        left_out = [f"{len(self.collinear):,} collinear left out"] if self.collinear else []
        headline = ", ".join([f"GLM: {self.family.name}", *penalties, *left_out, ending])
        used = [(term, f"{slope:.6g}") for term, slope in self.coef.items() if slope]
        rows = [("term", "coef"), (INTERCEPT, f"{self.intercept:.6g}"), *used[:SUMMARY_ROWS]]
        return summary(
            "\n".join([headline, *self._facts()]), rows, len(used), len(self.design.terms)
        )
