"""The search for the shortest schedule with which a rule reaches a target.

A schedule spends its whole length, so a rule that is given more steps than it needs arrives late.
Each length that is tried costs a compilation, so lengths are bisected, and only coarsely.
"""

import dataclasses
import math

import numpy as np

from jaxgd._studies.candidates import Candidate, ranked

_FIRST_CUT = 0.6  # of the steps that were needed so far
_CLOSE_ENOUGH = 1.25  # the ratio of a length that reaches the target to one that does not
_FEWEST_RETRIED, _SHARE_RETRIED = 5, 1 / 4  # of a rule's settings


@dataclasses.dataclass(kw_only=True)
class LengthSearch:
    """What is known of a rule's lengths.

    Attributes:
        stride: The steps between two validations. Lengths are multiples of it, so that all rules
            are measured at the same steps.
        reached: The shortest length that reached the target.
        needed: The fewest steps in which any did.
        missed: The longest length below `reached` that did not, or 0.
    """

    stride: int
    reached: int
    needed: float
    missed: int = 0

    def next_length(self) -> int | None:
        """The length to try, or `None` once the shortest is known well enough."""
        if self.reached <= _CLOSE_ENOUGH * self.missed:
            return None
        # A length that is likely to be enough: a little over the steps that were needed.
        enough = min(self.reached, _CLOSE_ENOUGH * self.needed)
        if not self.missed:
            guess = _FIRST_CUT * self.needed
        elif enough < self.missed + self.stride:
            guess = math.sqrt(self.missed * self.reached)
        elif enough <= _CLOSE_ENOUGH * self.missed:
            guess = enough
        else:
            guess = math.sqrt(self.missed * enough)
        length = self.stride * round(guess / self.stride)
        length = min(length, (self.reached - 1) // self.stride * self.stride)
        length = max(length, self.missed + self.stride)
        # A run that arrives at its first validation cannot be seen to arrive sooner.
        return length if length < self.reached and self.needed > self.stride else None

    def note(self, length: int, needed: float) -> None:
        """Take in the steps that a length needed, which are infinite if it missed the target."""
        if math.isinf(needed):
            self.missed = length
        else:
            self.reached, self.needed = length, min(self.needed, needed)


def worth_retrying(candidates: dict[int, Candidate], target: float | None) -> list[int]:
    """The numbers of the best settings at full length, which shorter schedules try again."""
    count = max(_FEWEST_RETRIED, math.ceil(_SHARE_RETRIED * len(candidates)))
    best = ranked(list(candidates.values()), target)[:count]
    return [i for i, each in candidates.items() if each in best and not each.failures]


def fewest_steps(candidates: dict[int, Candidate], target: float | None) -> float:
    """The least median steps in which any candidate reaches the target, or infinity."""
    sound = (each for each in candidates.values() if not each.failures)
    medians = (np.median([run.score(target, "steps") for run in each.runs]) for each in sound)
    return float(min(medians, default=math.inf))
