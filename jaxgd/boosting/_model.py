"""A boosted model: an additive model that knows the path that led to it."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd._core import checks
from jaxgd._models.additive import term
from jaxgd._models.additive.model import Model
from jaxgd._models.additive.summary import INTERCEPT
from jaxgd.boosting import _old_files
from jaxgd.boosting._engine.candidates import Candidates
from jaxgd.boosting._path import ARRAYS, BoostingPath
from jaxgd.boosting._printing import every_learner, learner_name, learner_table

_SHARED = ("family", "design", "classes", "strata", "has_weights", "has_offset", "rows")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BoostedModel(Model):
    """What `jaxgd.boosting.fit` returns. It is immutable, and holds no training rows.

    Beside `intercept`, `coef`, `predict`, `effect` and `save` it has `steps`, `selected`, `risk`,
    `at` and `importance`.
    """

    KIND = "boosted model"
    VERSION = 4

    path: BoostingPath

    @classmethod
    def _at_end_of(cls, path: BoostingPath, **shared: Any) -> "BoostedModel":
        """The model after all steps of `path`. `shared` are the fields that every `Model` has."""
        nuisance = path.nuisance[-1] if path.nuisance.ndim > 1 else float(path.nuisance[-1])
        return cls(path=path, nuisance=nuisance, predictors=path.last_predictors(), **shared)

    @property
    def steps(self) -> int:
        """How many steps were taken."""
        return len(self.path)

    @property
    def step_length(self) -> str:
        """The option that the fit was given: "newton" or "gradient" steps."""
        return self.path.step_length

    @property
    def start(self) -> Any:
        """The constant that the fit began from. With `parameters`, a dict of one for each."""
        return self._by_parameter(self.path.start.ravel().tolist())

    @property
    def selected(self) -> list[str]:
        """The name of each step's learner, such as "age", "site[west]" or "sigma: age"."""
        steps = zip(self.path.predictors.tolist(), self.path.winners.tolist(), strict=True)
        return [learner_name(self.path.candidates, self.parameters, *step) for step in steps]

    @property
    def _without_slopes(self) -> frozenset[str]:
        return self.path.candidates.without_slopes

    @property
    def risk(self) -> np.ndarray:
        """The weighted mean loss on the training rows, for steps 0 to `steps`."""
        return self.path.risk

    def at(self, steps: int) -> "BoostedModel":
        """The model as it was after this many steps.

        An earlier Cox model has no `survival`, since its baseline hazard needs the training rows.
        """
        if (steps := checks.count("steps", steps, 0)) > self.steps:
            raise ValueError(
                f"steps must be at most the {self.steps:,} that were fitted, got {steps:,}"
            )
        if steps == self.steps:
            return self
        shared = {name: getattr(self, name) for name in _SHARED}
        return self._at_end_of(self.path.until(steps), **shared)

    def importance(self) -> dict[str, float]:
        """By how much each learner's steps lowered `risk`, in column order, zeros included.

        It is 0 if they did not lower it. A fall that comes from a change in Huber's estimated
        threshold is no learner's. The intercept is listed only if it won a step.
        """
        wins, gains = self.path.totals(), np.maximum(self.path.totals(self.path.falls), 0)
        return {
            name: float(gains[own])
            for name, own in every_learner(self.path.candidates, self.parameters)
            if own.number or wins[own]
        }

    def __repr__(self) -> str:
        path = self.path
        headline = (
            f"Boosted {self.family.name} model: {self.steps:,} steps, "
            f"risk {path.risk[0]:.6g} to {path.risk[-1]:.6g}"
        )
        coefs = [self._coef(own) | {INTERCEPT: own.intercept} for own in self.predictors]
        return learner_table("\n".join([headline, *self._facts()]), path, self.parameters, coefs)

    def _contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        candidates = self.path.candidates
        arrays = {name: getattr(self.path, name) for name in ARRAYS}
        if candidates.barred is not None:
            arrays["barred"] = candidates.barred
        return {
            "step_length": self.path.step_length,
            "terms": [[number, block.describe()] for number, block in candidates.blocks.items()],
            "without_lines": sorted(candidates.without_lines),
            "mandatory": candidates.mandatory,
            "competing_first_levels": sorted(candidates.design.complete),
        }, arrays

    @classmethod
    def _restore(
        cls, description: dict[str, Any], arrays: dict[str, np.ndarray], **shared: Any
    ) -> "BoostedModel":
        if "terms" not in description:
            description, arrays = _old_files.upgraded(description, arrays)
        arrays.setdefault("strides", np.ones(len(arrays["winners"])))  # before format 4
        candidates = Candidates(
            shared["design"].completed(description["competing_first_levels"]),
            {number: term.restore(own) for number, own in description["terms"]},
            frozenset(description["without_lines"]),
            tuple(description["mandatory"]),
            arrays.pop("barred", None),
        )
        return cls._at_end_of(
            BoostingPath(candidates, step_length=description["step_length"], **arrays), **shared
        )
