"""Stability selection (Meinshausen and Bühlmann), on complementary pairs (Shah and Samworth)."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd._core import checks, precision
from jaxgd._core.driver import Driver
from jaxgd._core.status import Interrupted, warn_short
from jaxgd._models.additive.folds import naming
from jaxgd._models.additive.options import up_to_one
from jaxgd._models.additive.summary import SUMMARY_ROWS, summary
from jaxgd._models.additive.units import Units
from jaxgd._models.design.inputs import Features, PerRow, Target
from jaxgd.boosting._engine.boost import boost
from jaxgd.boosting._printing import every_learner
from jaxgd.boosting._specification import Specification, read_specification


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stability:
    """How often each learner was among the first `q` on half of the rows.

    Attributes:
        frequency: The share of half-samples for each learner, in column order.
        cutoff: The frequency from which a learner is stable.
        error_bound: A bound on the expected number of noise learners that are stable.
    """

    frequency: dict[str, float]
    q: int
    cutoff: float
    error_bound: float

    @property
    def stable(self) -> list[str]:
        """The learners whose frequency reaches the cutoff, in column order."""
        return [name for name, share in self.frequency.items() if share >= self.cutoff]

    def __repr__(self) -> str:
        stable = sorted(self.stable, key=lambda name: -self.frequency[name])
        rows = [(name, f"{self.frequency[name]:.2f}") for name in stable[:SUMMARY_ROWS]]
        headline = (
            f"Stability selection with q={self.q} and cutoff {self.cutoff:g}: "
            f"at most {self.error_bound:.3g} false selections expected"
        )
        return summary(
            headline, [("learner", "frequency"), *rows], len(stable), len(self.frequency)
        )


def stability(
    X: Features,
    y: Target,
    q: int,
    cutoff: float = 0.75,
    seed: int = 0,
    *,
    groups: PerRow | None = None,
    pairs: int = 50,
    assumption: str = "unimodal",
    steps: int = 10_000,
    progress: bool | None = None,
    **fit_options: Any,
) -> Stability:
    """Find the learners that are chosen early whichever half of the rows is fitted.

    Args:
        X, y: As for `fit`.
        q: Each half is boosted until this many different learners have won a step. As in
            mboost, the intercept counts among them and among the candidates.
        cutoff: The frequency from which a learner is stable, above 0.5 and at most 1.
        seed: Decides the halves.
        groups: A label for each row, such as its patient. The halves keep each group together.
        pairs: How many times the rows are split. Both halves are fitted.
        assumption: "unimodal" for the tighter bound, which assumes that the frequencies of noise
            learners have one mode, or "none".
        steps: The most steps for one half. It warns if they were too few.
        progress, **fit_options: As for `fit`.

    Returns:
        The `frequency` of each learner, the `stable` ones and the `error_bound`.
    """
    q, pairs = checks.count("q", q), checks.count("pairs", pairs)
    seed = checks.count("seed", seed, 0)
    cutoff = up_to_one("cutoff", cutoff, 0.5)
    checks.choice("assumption", assumption, ("unimodal", "none"))
    with precision.scope(True):
        spec = read_specification(X, y, groups=groups, **fit_options)
        learners = dict(every_learner(spec.candidates, spec.parameters))
        steps, candidates = spec.check_steps(steps), len(learners)
        if q >= candidates:
            raise ValueError(f"q must be at most the {candidates - 1:,} learners of X, got {q:,}")
        wins, short = _count_wins(spec, q, pairs, seed, steps, progress)
    if short:
        warn_short(
            f"{short:,} of {2 * pairs:,} halves chose fewer than q={q} learners in {steps:,} "
            "steps. Take more steps or lower q."
        )
    frequency = {
        name: float(wins[own] / (2 * pairs)) for name, own in learners.items() if own.number
    }
    return Stability(frequency, q, cutoff, _error_bound(q, candidates, cutoff, pairs, assumption))


def _count_wins(
    spec: Specification, q: int, pairs: int, seed: int, steps: int, progress: bool | None
) -> tuple[np.ndarray, int]:
    """In how many halves each learner was among the first `q`, and how many halves fell short."""
    wins, short, taken = np.zeros((spec.predictor_count, len(spec.candidates.widths))), 0, 0
    units = Units.of(spec)
    units.require(4, "stability selection")
    with Driver(None, progress) as driver:
        for done, half in enumerate(units.halves(pairs, seed), 1):
            with naming("a random half of the rows"):
                path = boost(
                    spec,
                    spec.observations.weights * half,
                    steps,
                    driver,
                    steps_before=taken,
                    distinct=q,
                )
            if driver.interrupted:
                raise Interrupted(None)
            first = list(dict.fromkeys(path.choices.tolist()))[:q]
            wins.flat[first] += 1
            short, taken = short + (len(first) < q), taken + len(path)
            driver.end_chunk(taken, halves_left=2 * pairs - done)
    return wins, short


def _error_bound(q: int, candidates: int, cutoff: float, pairs: int, assumption: str) -> float:
    """Shah and Samworth's bound on the expected number of noise learners that are stable."""
    share, grain = q / candidates, 1 / (2 * pairs)
    divisor = 2 * cutoff - 1
    # The unimodal bound is proved only for cutoffs above this; the general one always holds.
    if assumption == "unimodal" and cutoff > 0.5 + min(share**2, grain + 0.75 * share**2):
        low, high = 2 * (divisor - grain), (1 + 2 * grain) / (4 * (1 - cutoff + grain))
        divisor = max(divisor, low if cutoff <= 0.75 else high)
    return q * share / divisor
