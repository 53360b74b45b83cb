"""A boosted model: an additive model that knows the path that led to it."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd._core import checks
from jaxgd._design.splines import Basis
from jaxgd._model.model import Model
from jaxgd._model.summary import INTERCEPT, SUMMARY_ROWS, summary
from jaxgd.boosting._learners import Block, Roster
from jaxgd.boosting._path import ARRAYS, Path

_SHARED = ("family", "design", "classes", "has_weights", "has_offset")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BoostedModel(Model):
    """What `jaxgd.boosting.fit` returns. It is immutable, and holds no training rows.

    Beside `intercept`, `coef`, `predict`, `effect` and `save` it has `steps`, `selected`, `risk`,
    `at` and `importance`.
    """

    KIND = "boosted model"
    VERSION = 3

    path: Path

    @classmethod
    def _at_end_of(cls, path: Path, **shared: Any) -> "BoostedModel":
        return cls(path=path, nuisance=float(path.nuisance[-1]), **path.coefficients(), **shared)

    @property
    def steps(self) -> int:
        return len(self.path)

    @property
    def step_length(self) -> str:
        return self.path.step_length

    @property
    def start(self) -> float:
        """The constant that the fit began from."""
        return self.path.start

    @property
    def selected(self) -> list[str]:
        """The name of each step's learner: a term, a jointly fitted column or "(intercept)"."""
        return list(map(self.path.roster.name, self.path.winners.tolist()))

    @property
    def risk(self) -> np.ndarray:
        """The weighted mean loss on the training rows, for steps 0 to `steps`."""
        return self.path.risk

    def at(self, steps: int) -> "BoostedModel":
        """The model as it was after this many steps."""
        if (steps := checks.count("steps", steps, 0)) > self.steps:
            raise ValueError(
                f"steps must be at most the {self.steps:,} that were fitted, got {steps:,}"
            )
        shared = {name: getattr(self, name) for name in _SHARED}
        return self._at_end_of(self.path.until(steps), **shared)

    def importance(self) -> dict[str, float]:
        """By how much each learner's steps lowered `risk`, in column order, zeros included.

        It is 0 if they did not lower it. A fall that comes from a change in Huber's estimated
        threshold is no learner's. The intercept is listed only if it won a step.
        """
        path = self.path
        gains = np.bincount(path.winners, path.falls, len(path.roster.widths))
        importance = path.roster.by_name(np.maximum(gains, 0))
        if path.winners.all():
            del importance[INTERCEPT]
        return importance

    def __repr__(self) -> str:
        path, importance = self.path, self.importance()
        coef = self.coef | {INTERCEPT: self.intercept}
        wins = path.roster.by_name(np.bincount(path.winners, minlength=len(path.roster.widths)))
        used = [name for name in importance if (wins[name] or coef.get(name)) and name != INTERCEPT]
        used.sort(key=lambda name: -importance[name])
        joint = {block.column for block in path.roster.blocks.values()}
        fall = sum(importance.values())

        def row(name: str) -> tuple[str, ...]:
            if name in joint:
                value = "spline" if name in self.curves else "factor"
            else:
                value = f"{coef[name]:.6g}" if name in coef else "reference"
            share = f"{importance[name] / fall:.1%}" if wins[name] and fall > 0 else ""
            return name, value, f"{wins[name]:,.0f}", share

        headline = (
            f"Boosted {self.family.name} model: {self.steps:,} steps, "
            f"risk {path.risk[0]:.6g} to {path.risk[-1]:.6g}"
        )
        rows = [("learner", "coef", "steps", "importance")]
        shown = map(row, [INTERCEPT, *used[:SUMMARY_ROWS]])
        return summary(headline, [*rows, *shown], len(used), len(wins) - 1)

    def _contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        blocks = [
            block._asdict() | {"number": number, "basis": dataclasses.asdict(block.basis)}
            for number, block in self.path.roster.blocks.items()
        ]
        arrays = {name: getattr(self.path, name) for name in ARRAYS}
        return {
            "start": self.start,
            "step_length": self.path.step_length,
            "blocks": blocks,
            "competing_first_levels": sorted(self.path.roster.design.complete),
        }, arrays

    @classmethod
    def _restore(
        cls, description: dict[str, Any], arrays: dict[str, np.ndarray], **shared: Any
    ) -> "BoostedModel":
        # Formats 1 and 2 took mboost's steps and kept no spreads. Format 1 has no falls either.
        blocks = {
            own["number"]: Block(
                own["column"], Basis(**own["basis"]), own["df"], own.get("baseline", True)
            )
            for own in description["blocks"]
        }
        design = shared["design"].completed(description.get("competing_first_levels", ()))
        falls = -np.diff(arrays["risk"])
        arrays = {"falls": falls, "spreads": np.full_like(falls, np.nan)} | arrays
        step_length = description.get("step_length", "gradient")
        path = Path(Roster(design, blocks), description["start"], step_length, **arrays)
        return cls._at_end_of(path, **shared)
