"""Leave out the points that could not be seen, so that a million are drawn quickly."""

import numpy as np

FEW = 20_000  # up to this many points are all drawn
CELLS = 500  # along each side of a picture


def thin_line(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A curve's start in full, then the lowest and highest point of each short stretch."""
    if len(y) <= FEW:
        return x, y
    width = len(y) // (4 * CELLS)
    starts = np.arange(0, len(y) - width + 1, width)
    stretches = y[: len(starts) * width].reshape(-1, width)
    missing = np.isnan(stretches)
    lowest = starts + np.where(missing, np.inf, stretches).argmin(axis=1)
    highest = starts + np.where(missing, -np.inf, stretches).argmax(axis=1)
    ends = np.r_[:width, len(y) - width : len(y)]
    kept = np.unique(np.concatenate([lowest, highest, ends]))
    return x[kept], y[kept]


def thin_cloud(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One point from each occupied cell of a fine grid, so that every outlier stays."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(x) <= FEW:
        return x, y
    column, row = (((v - v.min()) / (np.ptp(v) or 1) * (CELLS - 1)).astype(int) for v in (x, y))
    occupant = np.full(CELLS * CELLS, -1)
    occupant[column * CELLS + row] = np.arange(len(x))
    kept = occupant[occupant >= 0]
    return x[kept], y[kept]


def early_heavy(count: int, wanted: int) -> np.ndarray:
    """`wanted` of `count` indices, ending on the last, and closer together early in a run."""
    if count <= wanted:
        return np.arange(count)
    skipped = np.geomspace(count - wanted + 1, 1, wanted)[::-1] - 1
    return np.arange(wanted) + np.rint(skipped).astype(int)
