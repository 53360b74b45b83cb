"""`glm.fit` beside scikit-learn and glum."""

import subprocess
import sys
import warnings

import numpy as np
import scipy.sparse
from scipy.signal import lfilter
from scipy.special import expit

import jaxgd
from benchmarks.harness import Peer, Timed, installed, race, timed, workload

ROWS, COLUMNS, L2, GRADIENT = 200_000, 100, 1e-4, 1e-6


def correlated_logistic(rows, columns):
    """Neighbouring columns have a correlation of 0.9, and the log-odds a spread of 2."""
    rng = np.random.default_rng(0)
    X = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], rng.standard_normal((rows, columns)))
    f = X @ rng.standard_normal(columns)
    return X, (2 * f / f.std() > rng.logistic(size=rows)).astype(float)


def fit_logistic(X, y, **options):
    model = jaxgd.glm.fit(X, y, family="binomial", **options)
    return np.append(model.intercept, model.slopes)


def _scikit_learn(X, y, l1=0.0, l2=0.0, **options):
    if not installed("sklearn"):
        return None
    from sklearn.linear_model import LogisticRegression

    def run():
        model = LogisticRegression(C=1 / (l1 + l2) / len(y), l1_ratio=l1 / (l1 + l2), **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # C is being renamed
            model.fit(X, y)
        return np.append(model.intercept_, model.coef_)

    return run


def _glum(X, y, l1=0.0, l2=0.0):
    if not installed("glum"):
        return None
    from glum import GeneralizedLinearRegressor

    def run():
        penalty = {"alpha": l1 + l2, "l1_ratio": l1 / (l1 + l2)}
        model = GeneralizedLinearRegressor(family="binomial", gradient_tol=GRADIENT, **penalty)
        model.fit(X, y)
        return np.append(model.intercept_, model.coef_)

    return run


@workload("7", "glm.fit: logistic, 200,000 x 100 correlated columns, l2=1e-4")
def ridge_logistic(options):
    X, y = correlated_logistic(ROWS, COLUMNS)

    def agree(ours, theirs):
        errors = (expit(ours[0] + X @ ours[1:]) - y) / len(y)
        gradient = np.append(errors.sum(), errors @ X + L2 * ours[1:])
        return abs(gradient).max() < GRADIENT and np.allclose(ours, theirs, atol=1e-3)

    common = {"l2": L2, "tol": GRADIENT, "max_iter": 1000}
    peers = [
        Peer(
            "scikit-learn newton-cholesky",
            _scikit_learn(X, y, solver="newton-cholesky", **common),
            1.5,
        ),
        Peer("glum", _glum(X, y, l2=L2), 1.5),
        Peer("scikit-learn lbfgs", _scikit_learn(X, y, solver="lbfgs", **common), 1.5),
    ]
    return race(options, lambda: fit_logistic(X, y, l2=L2), peers, agree)


@workload("7-lasso", "glm.fit: the data of workload 7 with l1=1e-3", by_default=False)
def lasso_logistic(options):
    X, y = correlated_logistic(ROWS, COLUMNS)
    return race(
        options,
        lambda: fit_logistic(X, y, l1=1e-3),
        [Peer("glum", _glum(X, y, l1=1e-3))],
        lambda ours, theirs: np.allclose(ours, theirs, atol=1e-3),
    )


FIRST_CALL = """
import time, {module}
from benchmarks.workloads import glm
X, y = glm.correlated_logistic(glm.ROWS, glm.COLUMNS)
run = {call}
before = time.perf_counter()
print(*run().tolist(), time.perf_counter() - before)
"""


@workload("25", "glm.fit: workload 7 as the first call of a fresh process")
def first_call(options):
    def in_a_fresh_process(module, call):
        def run():
            command = [sys.executable, "-c", FIRST_CALL.format(module=module, call=call)]
            *answer, seconds = map(float, subprocess.check_output(command).split())
            return Timed(answer, seconds)

        return run

    ours = in_a_fresh_process("jaxgd.glm", "lambda: glm.fit_logistic(X, y, l2=glm.L2)")
    call = "glm._scikit_learn(X, y, l2=glm.L2, tol=glm.GRADIENT, solver='newton-cholesky')"
    theirs = in_a_fresh_process("sklearn.linear_model", call) if installed("sklearn") else None
    peers = [Peer("scikit-learn newton-cholesky", theirs, 0.5)]
    return race(options, ours, peers, lambda a, b: np.allclose(a, b, atol=1e-3))


def sparse_logistic(rows, columns, per_row=30):
    """Like words in texts, some columns are far more common than others."""
    rng = np.random.default_rng(0)
    chances = 1 / (100 + np.arange(columns))
    places = (
        np.arange(rows).repeat(per_row),
        rng.choice(columns, rows * per_row, p=chances / chances.sum()),
    )
    places = tuple(x.astype(np.int32) for x in places)
    X = scipy.sparse.csr_array((rng.random(rows * per_row), places), (rows, columns))
    f = X @ rng.standard_normal(columns)
    return X, (2 * (f - f.mean()) / f.std() > rng.logistic(size=rows)).astype(float)


@workload("28", "glm.fit: ridge logistic, sparse 100,000 x 50,000 with 3 million entries")
def sparse_ridge(options):
    (X, y), l2 = sparse_logistic(100_000, 50_000), 1e-5
    common = {"l2": l2, "tol": 1e-5, "max_iter": 1000}
    peers = [
        Peer(f"scikit-learn {solver}", _scikit_learn(X, y, solver=solver, **common), target)
        for solver, target in (("lbfgs", 1), ("newton-cg", None))
    ]
    return race(
        options,
        lambda: fit_logistic(X, y, l2=l2),
        peers,
        lambda ours, theirs: np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(ours),
    )


def counts_by_level(rows, levels):
    """A frame of ten numeric columns and a factor, and Poisson counts."""
    import pandas as pd

    rng = np.random.default_rng(0)
    X, codes = rng.standard_normal((rows, 10)), rng.integers(0, levels, rows)
    f = X @ rng.normal(0, 0.15, 10) + rng.normal(0, 0.5, levels)[codes]
    frame = pd.DataFrame(X, columns=[*"abcdefghij"]).assign(level=pd.Categorical(codes))
    return frame, rng.poisson(np.exp(f)).astype(float)


@workload("29", "glm.fit: ridge Poisson, 50,000 rows, a factor of 2,000 levels")
def large_factor(options):
    X, y = counts_by_level(50_000, 2_000)

    def timed_fit(fit):
        call = timed(fit)
        return Timed(call.answer.predict(X), call.seconds)

    def theirs():
        from glum import GeneralizedLinearRegressor

        model = GeneralizedLinearRegressor(family="poisson", alpha=L2, gradient_tol=GRADIENT)
        return timed_fit(lambda: model.fit(X, y))

    return race(
        options,
        lambda: timed_fit(lambda: jaxgd.glm.fit(X, y, family="poisson", l2=L2)),
        [Peer("glum", theirs if installed("glum") else None, 2)],
        lambda ours, theirs: np.allclose(ours, theirs, rtol=1e-2),
    )
