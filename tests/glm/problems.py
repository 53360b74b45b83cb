"""Data for the tests, and the objective's gradient written out by hand."""

import functools
import json
from pathlib import Path

import numpy as np
from scipy.special import expit

from jaxgd._core.shards import empty_aligned

ROW_GRADIENTS = {
    "gaussian": lambda y, f: f - y,
    "binomial": lambda y, f: expit(f) - y,
    "poisson": lambda y, f: np.exp(f) - y,
    "gamma": lambda y, f: 1 - y * np.exp(-f),
}


def response(family, f, rng):
    return {
        "gaussian": lambda: f + rng.normal(size=len(f)),
        "binomial": lambda: 1.0 * (f > rng.logistic(size=len(f))),
        "poisson": lambda: 1.0 * rng.poisson(np.exp(f + 1)),
        "gamma": lambda: rng.gamma(3, np.exp(f)),
        "negative_binomial": lambda: 1.0 * rng.poisson(rng.gamma(2, np.exp(f + 1))),
    }[family]()


def data(family="gaussian", rows=300, columns=5, seed=0):
    """Correlated columns of about unit size, of which the last has no effect."""
    rng = np.random.default_rng(seed)
    X = empty_aligned((rows, columns), float)  # its alignment picks a stochastic fit's program
    X[:] = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    slopes = np.append(rng.normal(size=columns - 1), 0) / columns**0.5
    return X, response(family, X @ slopes, rng)


def coefficients(model):
    return np.append(model.intercept, model.slopes)


def kkt_violation(model, X, y, l1=0.0, l2=0.0, weights=None, offset=None, row_gradient=None):
    """The objective's shortest subgradient, with the intercept first. It is 0 at the minimum."""
    X = np.asarray(X, float)
    f = model.intercept + X @ model.slopes + (0 if offset is None else offset)
    rows = (row_gradient or ROW_GRADIENTS[model.family.name])(y, f)
    rows = rows / len(y) if weights is None else rows * weights / weights.sum()
    smooth, slopes = rows @ X + l2 * model.slopes, model.slopes
    violation = np.where(slopes, smooth + l1 * np.sign(slopes), np.maximum(abs(smooth) - l1, 0))
    return abs(np.append(rows.sum(), violation))


@functools.cache
def reference(name="reference"):
    """What the R script of this name wrote, with lists of numbers as arrays."""

    def arrays(found):
        return {k: np.array(x, float) if isinstance(x, list) else x for k, x in found.items()}

    return json.loads(Path(__file__).with_name(f"{name}.json").read_text(), object_hook=arrays)


def classes(rows=200, count=4, columns=3, seed=0):
    X, f = data(rows=rows, columns=columns, seed=seed)
    noisy = f + np.random.default_rng(seed).logistic(size=rows)
    return X, np.digitize(noisy, np.quantile(noisy, np.arange(1, count) / count))
