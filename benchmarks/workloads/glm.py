"""`glm.fit` beside scikit-learn and glum, against NIST's certified answers, and as X grows."""

import gc
import re
import statistics
import threading
import time
import warnings

import numpy as np
import psutil
from scipy.signal import lfilter
from scipy.special import expit

import jaxgd
from benchmarks.harness import Peer, installed, race, table, workload

ROWS, COLUMNS, L2, GRADIENT = 200_000, 100, 1e-4, 1e-6


def correlated_logistic(rows, columns):
    """Neighbouring columns have a correlation of 0.9, and the log-odds a spread of 2."""
    rng = np.random.default_rng(0)
    X = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], rng.standard_normal((rows, columns)))
    f = X @ rng.standard_normal(columns)
    return X, (2 * f / f.std() > rng.logistic(size=rows)).astype(float)


def _ours(X, y, **options):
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
            1.3,
        ),
        Peer("glum", _glum(X, y, l2=L2), 1.3),
        Peer("scikit-learn lbfgs", _scikit_learn(X, y, solver="lbfgs", **common), 1.3),
    ]
    return race(options, lambda: _ours(X, y, l2=L2), peers, agree)


@workload("7-lasso", "glm.fit: the data of workload 7 with l1=1e-3", by_default=False)
def lasso_logistic(options):
    X, y = correlated_logistic(ROWS, COLUMNS)
    return race(
        options,
        lambda: _ours(X, y, l1=1e-3),
        [Peer("glum", _glum(X, y, l1=1e-3))],
        lambda ours, theirs: np.allclose(ours, theirs, atol=1e-3),
    )


@workload("nist-linear", "glm.fit: correct digits on NIST's 11 linear problems", by_default=False)
def nist_linear(options):
    if options.nist is None:
        return table([], "left out: give the folder of NIST's files as --nist")
    rows = []
    for path in sorted((options.nist / "linear").glob("*.dat")):
        X, y, certified, intercept = _read_nist(path)
        model = jaxgd.glm.fit(X, y, intercept=intercept)
        found = np.append([model.intercept] * intercept, model.slopes)
        needed = 9 if path.stem in ("Longley", "Norris", "Pontius") else 5
        row = {"problem": path.stem, "digits": _digits(found, certified), "needed": needed}
        row["status"] = model.result.status.name if row["digits"] >= needed else "MISSED"
        if installed("sklearn"):
            from sklearn.linear_model import LinearRegression

            peer = LinearRegression(fit_intercept=intercept).fit(X, y)
            found = np.append([peer.intercept_] * intercept, peer.coef_)
            row["scikit-learn's digits"] = _digits(found, certified)
        rows.append(row)
    return table(rows, "digits are those of the worst coefficient, up to the 15 that are certified")


def _read_nist(path):
    """A file with one predictor and several slopes is a polynomial."""
    certified = dict(re.findall(r"^\s+B(\d+)\s+(\S+)\s+\S+\s*$", path.read_text(), re.MULTILINE))
    data, intercept = np.loadtxt(path, skiprows=60), "0" in certified
    X = data[:, 1:]
    if X.shape[1] == 1:
        X = X ** np.arange(1, len(certified) - intercept + 1)
    return X, data[:, 0], np.array(list(certified.values()), float), intercept


def _digits(found, certified):
    return float(np.clip(-np.log10(max(abs(found / certified - 1).max(), 1e-15)), 0, 15))


@workload("growth-glm", "glm.fit at ten times the rows and the columns", by_default=False)
def growth(options):
    rows = []
    for name, fit_options in [
        ("ridge", {"l2": L2}),
        ("lasso", {"l1": 1e-2}),
        ("stochastic", {"l2": L2, "method": "stochastic"}),
    ]:
        seconds = []
        for shape in [(50_000, 50), (500_000, 50), (50_000, 500)]:
            X, y = correlated_logistic(*shape)
            runs = [_measured(X, y, fit_options) for _ in range(1 + min(options.repeats, 3))]
            seconds.append(statistics.median(time for time, _ in runs[1:]))
            rows.append(
                {
                    "fit": name,
                    "X": f"{shape[0]:,} x {shape[1]}",
                    "seconds": seconds[-1],
                    "growth": seconds[-1] / seconds[0],
                    "first call": runs[0][0],
                    "X, MB": round(X.nbytes / 1e6),
                    "extra MB": round(max(extra for _, extra in runs[1:]) / 1e6),
                }
            )
    return table(rows, _many_calls())


def _measured(X, y, fit_options):
    """The time of a fit, and the most memory that it added to the process."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        _ours(X, y, **fit_options)
        return time.perf_counter() - start, max(seen) - seen[0]
    finally:
        done.set()
        watcher.join()


def _many_calls():
    X, y = correlated_logistic(500, 10)

    def memory_after(calls):
        for call in range(calls):
            _ours(X[call % 100 :], y[call % 100 :], l2=1e-3 * (1 + call))
        gc.collect()
        return psutil.Process().memory_info().rss

    before, start = memory_after(100), time.perf_counter()
    growth = (memory_after(1000) - before) / 1e6
    return (
        f"1,000 fits of about 500 x 10, with other rows and penalties each time: "
        f"{time.perf_counter() - start:.1f} ms a fit, and the process grew by {growth:.1f} MB"
    )
