"""Boosting beside R's mboost, which runs in its own process and times itself there."""

import functools
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np

import jaxgd
from benchmarks.harness import Peer, Timed, race, workload


def linear_data(rows, columns, family, effects=20):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    signal = X[:, :effects] @ rng.standard_normal(effects)
    if family == "binomial":
        return X, 1.0 * (rng.logistic(size=rows) < signal)
    return X, signal + rng.standard_normal(rows)


@functools.cache
def _has_mboost():
    command = ["Rscript", "-e", "library(mboost)"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def _mboost(task, X, y, steps, target, **more):
    def run():
        with tempfile.TemporaryDirectory() as folder:
            for name, values in {"X": X.T, "y": y, **more}.items():
                np.ascontiguousarray(values, float).tofile(Path(folder, name))
            script = Path(__file__).with_suffix(".R")
            command = ["Rscript", script, folder, task, *X.shape, steps]
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
            numbers = np.fromfile(Path(folder, "answer"))
        return Timed(numbers[1:], numbers[0])

    return [Peer("mboost", run if _has_mboost() else None, target)]


def _within(tolerance):
    return lambda ours, theirs: np.allclose(ours, theirs, rtol=0, atol=tolerance)


def _quietly(run):
    """The workloads fix the number of steps, so the optimum may well be the last one."""

    def quiet():
        with warnings.catch_warnings(action="ignore", category=jaxgd.ConvergenceWarning):
            return run()

    return quiet


def _linear_fit(options, family, effects, target):
    X, y = linear_data(options.scaled(20_000), 500, family, effects)
    return race(
        options,
        lambda: jaxgd.boosting.fit(X, y, family=family, steps=1000, step_length="gradient").slopes,
        _mboost(family, X, y, 1000, target),
        _within(1e-9),
    )


@workload("8", "boosting.fit: Gaussian, 20,000 x 500, 20 true effects, 1,000 steps")
def gaussian(options):
    return _linear_fit(options, "gaussian", 20, 150)


@workload("9", "boosting.fit: binomial, 20,000 x 500, 20 true effects, 1,000 steps")
def binomial(options):
    return _linear_fit(options, "binomial", 20, 100)


@workload("9-newton", "boosting.fit: workload 9 with Newton steps, beside gradient steps")
def newton_steps(options):
    X, y = linear_data(options.scaled(20_000), 500, "binomial")

    def risk(step_length):
        model = jaxgd.boosting.fit(X, y, family="binomial", steps=1000, step_length=step_length)
        return model.risk[-1]

    peers = [Peer("gradient steps", lambda: risk("gradient"), 1 / 1.3)]
    return race(options, lambda: risk("newton"), peers, lambda ours, theirs: ours <= theirs)


@workload("9-noise", "boosting.fit: binomial, 20,000 x 500, no true effect, 1,000 steps")
def only_noise(options):
    return _linear_fit(options, "binomial", 0, None)


@workload("10", "boosting.cross_validate: binomial, 20,000 x 500, 10 folds, 300 steps")
def cross_validation(options):
    X, y = linear_data(options.scaled(20_000), 500, "binomial")
    folds = np.arange(len(y)) % 10

    def ours():
        settings = {"family": "binomial", "steps": 300, "step_length": "gradient"}
        result = jaxgd.boosting.cross_validate(X, y, folds, **settings)
        return result.risk.mean(axis=0)

    # mboost's folds keep the centring and the start of the full data, which moves the risk a bit.
    return race(options, _quietly(ours), _mboost("cv", X, y, 300, 25, folds=folds), _within(1e-3))


@workload("11", "boosting.aic: 2,000 x 100, 500 steps")
def corrected_aic(options):
    X, y = linear_data(2000, 100, "gaussian")
    model = jaxgd.boosting.fit(X, y, steps=500)
    ours = _quietly(lambda: jaxgd.boosting.aic(model, X, y).values)
    return race(options, ours, _mboost("aic", X, y, 500, 100), _within(1e-9))


@workload("12", "boosting.fit: splines, 50,000 x 20, 500 steps")
def splines(options):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (50_000, 20))
    y = np.sin(X[:, :10] * np.linspace(0.5, 3, 10)).sum(axis=1) + rng.standard_normal(len(X))
    learners = {f"x{j}": jaxgd.boosting.spline() for j in range(20)}

    def agree(model, theirs):
        return theirs is model or _within(1e-6)(model.predict(X), theirs)

    return race(
        options,
        lambda: jaxgd.boosting.fit(X, y, steps=500, learners=learners),
        _mboost("splines", X, y, 500, 30),
        agree,
    )


def structured_problem():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.uniform(-2, 2, (20_000, 9)), rng.permutation(20_000) % 2000])
    y = np.sin(X[:, :5] * np.linspace(0.5, 3, 5)).sum(axis=1) + np.sin(X[:, 5]) * X[:, 6]
    y += np.cos(X[:, 7]) * X[:, 8] + rng.standard_normal(2000)[X[:, 9].astype(int)]
    learners = {f"x{j}": jaxgd.boosting.spline() for j in range(5)} | {
        ("x5", "x6"): jaxgd.boosting.surface(),
        "x7": jaxgd.boosting.spline(by="x8"),
        "x8": [],
        "x9": jaxgd.boosting.random(),
    }
    return X, y + rng.standard_normal(len(X)), learners


@workload("30", "boosting.fit: splines, a surface, by= and 2,000 random effects, 20,000 rows")
def structured(options):
    X, y, learners = structured_problem()

    def agree(model, theirs):
        return theirs is model or _within(1e-6)(model.predict(X), theirs)

    return race(
        options,
        lambda: jaxgd.boosting.fit(X, y, steps=500, learners=learners),
        _mboost("structured", X, y, 500, 30),
        agree,
    )
