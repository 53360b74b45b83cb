"""What counts as nothing in each precision."""

from typing import NamedTuple


class Tolerances(NamedTuple):
    """Relative sizes that count as nothing, in the coarsest dtype of a problem."""

    eps: float
    param_rounding: float
    value_rounding: float
    flat: float  # a curvature, against the largest
    redundant: float  # the same, when it is measured along its own direction
    tight: float  # a distance to the minimum that ends a run
    loose: float  # one that is accepted from a run that can get no closer

    @classmethod
    def of(cls, eps: float) -> "Tolerances":
        """The tolerances of a dtype with that machine epsilon."""
        if eps >= 1e-5:  # in half precision a few roundings are already several per cent
            return cls(
                eps=eps,
                param_rounding=eps / 4,
                value_rounding=1e-5,
                flat=1e-4,
                redundant=1e-9,
                tight=eps / 2,
                loose=eps / 2,
            )
        is_double = eps < 1e-10
        return cls(
            eps=eps,
            param_rounding=4 * eps,
            value_rounding=16 * eps,
            flat=16 * eps,
            redundant=32 * eps**2 if is_double else 2 * eps**2,
            tight=1e-9 if is_double else 2e-6,
            loose=5e-8 if is_double else 3e-4,
        )
