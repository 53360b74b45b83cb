"""Find the columns that are constant but for rounding error.

Size alone cannot tell. `(i + 0.1) - i` varies by 1e-11 of its size for i up to 10,000, and so does
a true measurement on top of 1e11. But a difference of large numbers keeps only their few last bits,
so its values lie within a few of their own lowest bits of one another. Measurements do not.
"""

import numpy as np

from jaxgd._models.design.matrix import Dense

EPS = float(np.finfo(np.float64).eps)
ALWAYS_ROUNDING = 1e-12  # a range of this share of the values' size
LOWEST_BITS = 4  # how many of its lowest bit a few roundings may move a value
EXACT_FRACTION = 2.0**-10  # multiples of this, such as counts and halves, were not rounded


def is_constant(values: np.ndarray) -> bool:
    """Whether the values of a vector differ by no more than rounding error."""
    lowest, highest = float(values.min()), float(values.max())
    spread, size = highest - lowest, min(abs(lowest), abs(highest))
    if spread <= 4 * EPS * size:
        return True
    if not spread <= _most_rounding(values.dtype) * size:
        return False
    distinct = np.unique(values).astype(np.float64)
    bits = _lowest_bits(distinct)
    is_exact = bits >= EXACT_FRACTION
    if is_exact.all():
        return False
    if spread <= ALWAYS_ROUNDING * size:
        return True
    errors = np.where(is_exact, 0, LOWEST_BITS * bits)
    return bool((distinct - errors).max() <= (distinct + errors).min())


def constant_columns(dense: Dense, counted: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The places of the columns that are constant, but for rounding, in the `counted` rows.

    `sample` holds a few of those rows. It spares most columns a pass.
    """
    tolerance, first = _most_rounding(dense.values.dtype), sample[0].astype(np.float64)
    places = np.flatnonzero((abs(sample - first) <= tolerance * abs(first)).all(axis=0))
    varies = np.zeros(len(first), bool)
    for rows in dense.chunks():
        if not places.size:
            break
        gaps = abs(dense.block(rows)[:, places][counted[rows]] - first[places])
        varies[places] |= gaps.any(axis=0)
        places = places[(gaps <= tolerance * abs(first[places])).all(axis=0)]
    found = [x for x in places if not varies[x] or is_constant(dense.values[counted, x])]
    return np.array(found, int)


def _most_rounding(dtype: np.dtype) -> float:
    """The share of a value that may be rounding error: half of its digits."""
    return float(np.finfo(np.float32 if dtype == np.float32 else np.float64).eps) ** 0.5


def _lowest_bits(values: np.ndarray) -> np.ndarray:
    """The largest power of two that divides each value."""
    fractions, exponents = np.frexp(values)
    digits = np.ldexp(fractions, 53).astype(np.int64)
    return np.ldexp((digits & -digits).astype(np.float64), exponents - 53)
