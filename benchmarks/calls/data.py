"""Seeded data for the cases."""

import numpy as np

COLUMNS = 20


def regression(rows, response="normal", columns=COLUMNS):
    """Columns with a correlation of 0.2, of which eight have an effect, and a response."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns)) + 0.5 * rng.standard_normal((rows, 1))
    f = X[:, :8] @ [0.5, -0.4, 0.3, -0.3, 0.2, -0.2, 0.1, 0.1]
    return X, _RESPONSES[response](rng, f)


def _survival(rng, f):
    """Times in whole days, so that many are tied, and whether each is an event."""
    time, censored_at = rng.exponential(np.exp(-f)), rng.exponential(2, len(f))
    return np.column_stack([np.ceil(365 * np.minimum(time, censored_at)), time <= censored_at])


def _late_entry(rng, f):
    y = _survival(rng, f)
    return np.column_stack([np.floor(y[:, 0] * rng.random(len(f)) / 2), y])


def _classes(rng, f):
    return np.argmax(np.outer(f, np.linspace(-1, 1, 4)) + rng.gumbel(size=(len(f), 4)), axis=1)


_RESPONSES = {
    "normal": lambda rng, f: rng.normal(f),
    "outliers": lambda rng, f: f + rng.standard_t(3, len(f)),
    "spread": lambda rng, f: rng.normal(f, np.exp(f / 2)),
    "binary": lambda rng, f: 1.0 * (f > rng.logistic(size=len(f))),
    "counts": lambda rng, f: 1.0 * rng.poisson(np.exp(f)),
    "wide counts": lambda rng, f: 1.0 * rng.poisson(rng.gamma(2, np.exp(f) / 2)),
    "extra zeros": lambda rng, f: 1.0 * rng.poisson(np.exp(f)) * (rng.random(len(f)) < 0.7),
    "positive": lambda rng, f: rng.gamma(2, np.exp(f) / 2),
    "claims": lambda rng, f: rng.gamma(rng.poisson(np.exp(f / 2)), np.exp(f / 2)),
    "grades": lambda rng, f: np.digitize(f + rng.logistic(size=len(f)), [-1, 0, 1]),
    "classes": _classes,
    "survival": _survival,
    "late entry": _late_entry,
}


def additive(rows):
    """Named columns for every kind of learner, and a response in which each has an effect."""
    rng = np.random.default_rng(0)
    X = {name: rng.random(rows) for name in "uvz"}
    X["g"] = rng.permutation(rows) % 50
    f = np.sin(2 * np.pi * X["u"]) + 2 * X["v"] ** 2 + X["u"] * X["z"] + X["g"] % 3 / 2
    return X, rng.normal(f, 0.3)


def decay(rows):
    """Times, and noisy readings of a curve that decays to a level."""
    t = np.linspace(0, 4, rows)
    return t, np.random.default_rng(0).normal(2.5 * np.exp(-1.3 * t) + 0.5, 0.05)
