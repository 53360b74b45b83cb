"""Synthetic data. NumPy keeps `RandomState`'s numbers the same for ever, as the targets need."""

from typing import Any

import jax
import numpy as np

SIDE = 8  # of an image
DIGITS, LENGTH = 10, 8  # of the sequences to sort

Arrays = tuple[np.ndarray, ...]
Batch = tuple[jax.Array, ...]  # some rows of each of the arrays


def split(arrays: Arrays, held_out: int) -> dict[str, Any]:
    """The options `data` and `validation`, in 32 bits."""
    narrow = [x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for x in arrays]
    return {
        "data": tuple(x[held_out:] for x in narrow),
        "validation": tuple(x[:held_out] for x in narrow),
    }


def rotation(size: int) -> np.ndarray:
    """A random orthogonal matrix, the same on every machine."""
    q, r = np.linalg.qr(np.random.RandomState(0).normal(size=(size, size)))
    return q * np.sign(np.diag(r))  # the signs are otherwise LAPACK's choice


def labelled_rows(rows: int, columns: int) -> Arrays:
    """Correlated features whose scales span a factor of 10, and labels from a logistic model."""
    random = np.random.RandomState(1)
    X = (random.normal(size=(rows, columns)) * np.geomspace(0.2, 2, columns)) @ rotation(columns)
    logits = X @ random.normal(size=columns) * 0.7
    return X * np.geomspace(0.3, 3, columns), 1.0 * (random.logistic(size=rows) < logits)


def matrix_entries(shape: tuple[int, int], rank: int, entries: int) -> Arrays:
    """The row, column and noisy value of some entries, whose singular values fall by 5 times."""
    random = np.random.RandomState(2)
    left, right = (random.normal(size=(size, rank)) for size in shape)
    matrix = left * np.geomspace(1, 0.2, rank) @ right.T
    i, j = np.unravel_index(random.permutation(matrix.size)[:entries], shape)
    return i, j, matrix[i, j] + 0.05 * random.normal(size=entries)


def spirals(rows: int, arms: int) -> Arrays:
    """Points in the plane, and the arm on which each lies."""
    random = np.random.RandomState(3)
    arm, radius = random.randint(arms, size=rows), np.sqrt(random.uniform(0.02, 1, rows))
    angle = 2 * np.pi * (arm / arms + 1.25 * radius) + 0.3 * random.normal(size=rows)
    return 2 * np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]), arm


def strokes(rows: int, classes: int, noise: float) -> Arrays:
    """Images of a short blurred stroke at a random place, and the class of its angle."""
    random = np.random.RandomState(4)
    angle = random.uniform(0, np.pi, (rows, 1, 1))
    x, y = np.mgrid[:SIDE, :SIDE][:, None] - random.uniform(2, SIDE - 3, (2, rows, 1, 1))
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    images = np.exp(-((along / 2.5) ** 2) - across**2) + noise * random.normal(size=along.shape)
    return images, (angle.ravel() / np.pi * classes).astype(int)


def sorted_digits(rows: int) -> Arrays:
    """Sequences of random digits, each followed by the same digits in order."""
    digits = np.random.RandomState(5).randint(DIGITS, size=(rows, LENGTH))
    return (np.hstack([digits, np.sort(digits)]),)
