"""Random splits and samples of the independent units of the data: its rows, or groups of them."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxgd._models.additive.observations import Dataset


@dataclasses.dataclass(frozen=True, eq=False)
class Units:
    """What is drawn whole.

    Attributes:
        name: "rows" or "groups", for messages.
        of_row: Each row's unit. Units are counted in the order that the rows meet them.
        kinds: For each unit, the class or event of which every sample should have its share.
    """

    name: str
    of_row: np.ndarray
    kinds: np.ndarray

    @classmethod
    def of(cls, data: Dataset) -> "Units":
        observations = data.observations
        kinds = data.family.balanced(observations.y, observations.classes)
        if observations.groups is None:
            return cls("rows", np.arange(len(kinds)), kinds)
        _, firsts, codes = np.unique(observations.groups, return_index=True, return_inverse=True)
        of_row = np.argsort(np.argsort(firsts))[codes]
        return cls("groups", of_row, _rarest_in_each(of_row, kinds))

    def __len__(self) -> int:
        return len(self.kinds)

    def require(self, least: int, purpose: str) -> None:
        """Refuse fewer units than `least`."""
        if len(self) < least:
            raise ValueError(f"{purpose} needs at least {least} {self.name}, got {len(self):,}")

    def deal(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A random label under `count` for each row. Each label has its share of each kind."""
        order = rng.permutation(len(self))
        order = order[np.argsort(self.kinds[order], kind="stable")]
        labels = np.empty(len(order), int)
        labels[order] = np.arange(len(order)) % count
        return labels[self.of_row]

    def halves(self, pairs: int, seed: int) -> Iterator[np.ndarray]:
        """The rows of random halves, each followed by its complement."""
        rng = np.random.default_rng(seed)
        for _ in range(pairs):
            labels = self.deal(2, rng)
            yield from (labels == 0, labels == 1)

    def resample(self, rng: np.random.Generator) -> np.ndarray:
        """How often each row is drawn for a bootstrap sample."""
        members = [np.flatnonzero(self.kinds == kind) for kind in np.unique(self.kinds)]
        drawn = np.concatenate([rng.choice(own, len(own)) for own in members])
        return np.bincount(drawn, minlength=len(self))[self.of_row]

    def resample_holding_out(self, rng: np.random.Generator) -> np.ndarray:
        """A bootstrap sample that leaves some row out, and so can be scored."""
        if len(np.unique(self.kinds)) == len(self):
            raise ValueError(
                f"every class of y has one {self.name[:-1]}, so no bootstrap sample can hold one "
                "out"
            )
        while (uses := self.resample(rng)).all():
            pass
        return uses


def _rarest_in_each(group: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """The kind of each group: of those that its rows have, the one that the fewest groups hold."""
    values, codes = np.unique(kinds, return_inverse=True)
    holds = np.zeros((group.max() + 1, len(values)), bool)
    holds[group, codes] = True
    rarest_first = np.argsort(holds.sum(axis=0), kind="stable")
    return values[rarest_first[holds[:, rarest_first].argmax(axis=1)]]
