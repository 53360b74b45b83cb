"""`glm.path` beside glmnet and adelie, which run in processes of their own and time themselves.

adelie needs NumPy 1, so the variable ADELIE_PYTHON may name the Python of another environment.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

import jaxgd
from benchmarks.harness import Peer, Timed, race, table, timed, workload

ADELIE = """
import os, sys, time, adelie, numpy as np
folder, family, rows = sys.argv[1:]
X, y, penalties = (np.fromfile(f"{folder}/{name}") for name in ("X", "y", "penalties"))
X, threads = X.reshape(-1, int(rows)).T, os.cpu_count()
options = {"lmda_path": penalties, "early_exit": False, "progress_bar": False}
times = []
for count in sorted({1, threads}):
    before = time.perf_counter()
    spreads = X.std(axis=0)
    matrix = adelie.matrix.dense(X / spreads, n_threads=count)
    fit = adelie.grpnet(matrix, getattr(adelie.glm, family)(y), n_threads=count, **options)
    times.append(time.perf_counter() - before)
np.append(min(times), fit.betas.toarray() / spreads).tofile(f"{folder}/answer")
"""


def lasso_data(rows, columns, family):
    """Neighbouring columns have a correlation of 0.5, and 20 columns have an effect."""
    rng = np.random.default_rng(0)
    X = lfilter([np.sqrt(1 - 0.5**2)], [1, -0.5], rng.standard_normal((rows, columns)))
    f = X[:, rng.choice(columns, 20, replace=False)] @ rng.standard_normal(20)
    f *= 2 / f.std()
    return X, 1.0 * (f > rng.logistic(size=rows)) if family == "binomial" else f + rng.normal(
        size=rows
    )


@functools.cache
def _works(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


def _peers(X, y, family, penalties, target):
    def run(*command):
        with tempfile.TemporaryDirectory() as folder:
            for name, values in {"X": X.T, "y": y, "penalties": penalties}.items():
                np.ascontiguousarray(values).tofile(Path(folder, name))
            subprocess.run([*command, folder, family, str(len(y))], check=True, capture_output=True)
            numbers = np.fromfile(Path(folder, "answer"))
        return Timed(numbers[1:].reshape(len(penalties), -1), numbers[0])

    python = os.environ.get("ADELIE_PYTHON", sys.executable)
    glmnet = functools.partial(run, "Rscript", Path(__file__).with_suffix(".R"))
    adelie = functools.partial(run, python, "-c", ADELIE)
    return [
        Peer("glmnet", glmnet if _works("Rscript", "-e", "library(glmnet)") else None, target),
        Peer("adelie", adelie if _works(python, "-c", "import adelie") else None, target),
    ]


def _lasso_path(options, rows, columns, family, target):
    X, y = lasso_data(rows, columns, family)
    penalties = jaxgd.glm.path(X, y, family=family, penalties=1).penalties[0]
    penalties *= np.geomspace(1, 0.01 if rows < columns else 1e-4, 100)

    def agree(ours, theirs):  # as nearly as the peers' default tolerances allow
        return ((ours - theirs) @ X[:200].T).std(axis=1).max() < 0.05

    ours = functools.partial(jaxgd.glm.path, X, y, family=family)
    return race(options, lambda: ours().slopes, _peers(X, y, family, penalties, target), agree)


@workload("26", "glm.path: Gaussian lasso, 100,000 x 200, 100 penalties")
def tall_gaussian(options):
    return _lasso_path(options, options.scaled(100_000), 200, "gaussian", 4)


@workload("26-logistic", "glm.path: the same, logistic")
def tall_logistic(options):
    return _lasso_path(options, options.scaled(100_000), 200, "binomial", 2)


@workload("27", "glm.path: Gaussian lasso, 200 x 20,000, 100 penalties")
def wide_gaussian(options):
    return _lasso_path(options, 200, options.scaled(20_000), "gaussian", 0.33)


@workload("27-logistic", "glm.path: the same, logistic")
def wide_logistic(options):
    return _lasso_path(options, 200, options.scaled(20_000), "binomial", 0.33)


@workload("glm-wide", "glm.fit: hard problems with more columns than rows", by_default=False)
def hard_and_wide(options):
    rng, rows = np.random.default_rng(0), []
    X = rng.standard_normal((100, 20_000))
    f = X[:, :10] @ rng.standard_normal(10)
    counts = rng.poisson(1e6 * np.exp(f - f.max()))
    for name, given, fit_options in [
        (
            "Poisson lasso, 100 x 300, counts to 1e6",
            (X[:, :300], counts),
            {"family": "poisson", "l1": 0.1},
        ),
        ("elastic net, 100 x 20,000", (X, f), {"l1": 1e-3, "l2": 0.3}),
    ]:
        calls = [timed(jaxgd.glm.fit, *given, **fit_options) for _ in range(options.repeats)]
        seconds, slopes = np.median([x.seconds for x in calls]), calls[0].answer.slopes
        rows.append({"fit": name, "seconds": seconds, "slopes": int(np.count_nonzero(slopes))})
    return table(rows)
