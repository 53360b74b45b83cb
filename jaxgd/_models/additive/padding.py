"""Round shapes up to a few sizes, so that folds, grids and small fits share their programs."""

import numpy as np

from jaxgd._core.shards import empty_aligned


def round_up(size: int, unit: int) -> int:
    """`size` rounded up to a multiple of `unit`."""
    return -(-size // unit) * unit


def coarse(size: int, digits: int) -> int:
    """`size` rounded up to this many binary digits, and to 32 at least."""
    return round_up(size, 1 << max(size.bit_length() - digits, 5))


def next_size(size: int, sizes: tuple[int, ...]) -> int:
    """The first of `sizes` that is large enough, or else a power of two."""
    return next((x for x in sizes if x >= size), 1 << (size - 1).bit_length())


def pad(array: np.ndarray, *shape: int) -> np.ndarray:
    """`array` in the first corner of zeros."""
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def zeros_around(corner: tuple[int, int], shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """A matrix that JAX's CPU back end need not copy. The caller fills its first `corner`."""
    matrix = empty_aligned(shape, dtype)
    matrix[corner[0] :], matrix[: corner[0], corner[1] :] = 0, 0
    return matrix
