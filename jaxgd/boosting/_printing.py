"""The names of a model's learners, and the table that a printed model shows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxgd._models.additive.summary import SUMMARY_ROWS, summary
from jaxgd.boosting._engine.candidates import Candidates
from jaxgd.boosting._path import BoostingPath
from jaxgd.families._base import Label


class LearnerKey(NamedTuple):
    """A predictor's `place` and a learner's `number`. It indexes `BoostingPath.totals`."""

    place: int
    number: int


def learner_name(
    candidates: Candidates, parameters: tuple[Label, ...], place: int, number: int
) -> str:
    """Such as "age", or "sigma: age" if the family has several `parameters`."""
    name = candidates.name(number, place)
    return f"{parameters[place]}: {name}" if parameters else name


def every_learner(
    candidates: Candidates, parameters: tuple[Label, ...]
) -> Iterator[tuple[str, LearnerKey]]:
    """The name and the key of each learner that competes."""
    for place in range(len(parameters) or 1):
        for number in candidates.competing(place):
            yield learner_name(candidates, parameters, place, number), LearnerKey(place, number)


def learner_table(
    heading: str,
    path: BoostingPath,
    parameters: tuple[Label, ...],
    coefs: Sequence[Mapping[str, float]],
) -> str:
    """`heading` over the intercepts, the mandatory terms and the most important learners.

    `coefs` holds each predictor's intercept and slopes by name.
    """
    candidates, places = path.candidates, range(len(coefs))
    wins, gains = path.totals(), np.maximum(path.totals(path.falls), 0)
    whole_gain, mandatory = gains.sum(), (1 + candidates.terms_of(candidates.mandatory)).tolist()

    def slope(key: LearnerKey) -> float | None:
        return coefs[key.place].get(candidates.name(key.number, key.place))

    def row(key: LearnerKey) -> tuple[str, ...]:
        if block := candidates.blocks.get(key.number):
            value = "factor" if block.as_slopes else block.kind
        else:
            value = "reference" if slope(key) is None else f"{slope(key):.6g}"
        steps = "mandatory" if key.number in mandatory else f"{wins[key]:,}"
        share = f"{gains[key] / whole_gain:.1%}" if wins[key] and whole_gain > 0 else ""
        return learner_name(candidates, parameters, *key), value, steps, share

    competing = [key for _, key in every_learner(candidates, parameters) if key.number]
    used = [key for key in competing if wins[key] or slope(key)]
    shown = [LearnerKey(k, number) for k in places for number in (0, *mandatory[:SUMMARY_ROWS])]
    shown += sorted(used, key=lambda key: -gains[key])[:SUMMARY_ROWS]
    rows = [row(key) for key in sorted(shown, key=lambda key: key.place)]
    header = "learner", "coef", "steps", "importance"
    return summary(heading, [header, *rows], len(used), len(competing))
