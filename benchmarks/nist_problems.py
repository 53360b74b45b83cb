"""NIST's Statistical Reference Datasets for regression: their files and their models."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

HEADER_LINES = 60
NO_FOLDER = "needs --nist, the folder that holds NIST's linear/ and nonlinear/; left out"


def read_linear(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """X, y, the certified coefficients, and whether the first of them is an intercept."""
    certified = dict(re.findall(r"^\s+B(\d+)\s+(\S+)\s+\S+\s*$", path.read_text(), re.MULTILINE))
    data, intercept = np.loadtxt(path, skiprows=HEADER_LINES), "0" in certified
    X = data[:, 1:]
    if X.shape[1] == 1:  # one predictor with several slopes is a polynomial
        X = X ** np.arange(1, len(certified) - intercept + 1)
    return X, data[:, 0], np.array(list(certified.values()), float), intercept


def read_linear_errors(path: Path) -> np.ndarray:
    """The certified standard errors of a linear problem."""
    return np.array(
        re.findall(r"^\s+B\d+\s+\S+\s+(\S+)\s*$", path.read_text(), re.MULTILINE), float
    )


def read_nonlinear(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The predictors as rows, y, the two starts, and the certified sum of squares."""
    text = path.read_text()
    starts = np.array(re.findall(r"^ *b\d+ = +(\S+) +(\S+)", text, re.MULTILINE), float)
    certified = float(re.findall(r"Residual Sum of Squares: +(\S+)", text)[0])
    y, *x = np.loadtxt(path, skiprows=HEADER_LINES).T
    return np.array(x), np.log(y) if path.stem == "Nelson" else y.copy(), starts.T, certified


def read_standard_errors(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A nonlinear problem's certified parameters, and their standard errors."""
    rows = re.findall(r"^ *b\d+ = +\S+ +\S+ +(\S+) +(\S+)", path.read_text(), re.MULTILINE)
    values, errors = np.array(rows, float).T
    return values, errors


def _rational(b: Any, x: Any) -> Any:
    split = (len(b) + 1) // 2
    return jnp.polyval(b[:split][::-1], x) / (1 + x * jnp.polyval(b[split:][::-1], x))


def _peaks(b: Any, x: Any) -> Any:
    peaks = (b[i] * jnp.exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * jnp.exp(-b[1] * x) + sum(peaks)


def _cycles(b: Any, x: Any) -> Any:
    cycles = ((2 * np.pi * x / period, i) for period, i in ((12, 1), (b[3], 4), (b[6], 7)))
    return b[0] + sum(b[i] * jnp.cos(angle) + b[i + 1] * jnp.sin(angle) for angle, i in cycles)


NONLINEAR_MODELS: dict[str, Callable[..., Any]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: jnp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": _peaks,
    "Hahn1 Kirby2 Thurber": _rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: sum(
        b[i] * jnp.exp(-b[i + 1] * x) for i in (0, 2, 4)
    ),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * jnp.exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
}
