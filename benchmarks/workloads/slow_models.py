"""The slowest kinds of model beside glmnet and mgcv, which time themselves in their own process.

`--size` sets the number of rows.
"""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats

import jaxgd
from benchmarks.harness import Peer, Timed, race, workload


@functools.cache
def _has(package):
    command = ["Rscript", "-e", f"library({package})"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def _in_r(package, task, read_answer, **inputs):
    def run():
        with tempfile.TemporaryDirectory() as folder:
            for name, values in inputs.items():
                np.ascontiguousarray(np.transpose(values), float).tofile(Path(folder, name))
            script, rows = Path(__file__).with_suffix(".R"), str(len(inputs["X"]))
            subprocess.run(["Rscript", script, folder, task, rows], check=True, capture_output=True)
            numbers = np.fromfile(Path(folder, "answer"))
        return Timed(read_answer(numbers[1:]), numbers[0])

    return [Peer(package, run if _has(package) else None, 1)]


def correlated_columns(rows, rng):
    """24 columns, of which any two have a correlation of 0.2."""
    return rng.standard_normal((rows, 24)) + 0.5 * rng.standard_normal((rows, 1))


def classes_data(rows):
    rng = np.random.default_rng(0)
    X = correlated_columns(rows, rng)
    slopes = rng.standard_normal((24, 15)) * (rng.random((24, 15)) < 0.5) / 2
    return X, np.argmax(X @ slopes + rng.gumbel(size=(rows, 15)), axis=1)


@workload("38", "glm.path: multinomial lasso, 20,000 x 24, 15 classes")
def multinomial_path(options):
    X, y = classes_data(options.scaled(20_000))

    def agree(path, theirs):  # at glmnet's last penalty, as it ends its path early
        if theirs is path:
            return True
        chances = path.models[int(theirs[0]) - 1].predict(X[:200])
        return np.allclose(chances.T.ravel(), theirs[1:], atol=0.01)

    peers = _in_r("glmnet", "multinomial", np.asarray, X=X, y=y)
    return race(options, lambda: jaxgd.glm.path(X, y, family="multinomial"), peers, agree)


def survival_data(rows):
    rng = np.random.default_rng(0)
    X = correlated_columns(rows, rng)
    time = rng.exponential(np.exp(-X[:, :12] @ rng.standard_normal(12) / 4))
    censored_at = rng.exponential(2, rows)
    return X, np.column_stack([np.minimum(time, censored_at), time <= censored_at])


@workload("39", "glm.cross_validate: Cox lasso, 20,000 x 24, 10 folds")
def cox_cross_validation(options):
    X, y = survival_data(options.scaled(20_000))
    folds = 1 + np.arange(len(X)) % 10
    return race(
        options,
        lambda: jaxgd.glm.cross_validate(X, y, folds, family="cox").best.slopes,
        _in_r("glmnet", "cox", np.asarray, X=X, y=y, folds=folds),
        lambda ours, theirs: np.allclose(ours, theirs, atol=0.01),
    )


def growth_data(rows, seed):
    """The girth of heads from birth to 21 years, like gamlss.data's `db`. Infants are the most."""
    rng = np.random.default_rng(seed)
    age = 21 * rng.random(rows) ** 1.6
    mean = 35.5 + 10.5 * (1 - np.exp(-age / 0.55)) + 5 * (1 - np.exp(-age / 3)) + 0.29 * age
    return age, rng.normal(mean, 1.3 + 0.45 * (1 - np.exp(-age / 5)))


@workload("40", "boosting.fit: the mean and spread of a growth curve, 7,000 rows, steps='cv'")
def growth_curve(options):
    rows = options.scaled(7000)
    (age, y), (new_age, new_y) = growth_data(rows, seed=0), growth_data(rows, seed=1)

    def log_loss(mean, spread):
        return -stats.norm.logpdf(new_y, mean, spread).mean()

    def ours():
        learners = jaxgd.boosting.spline()
        model = jaxgd.boosting.fit(age[:, None], y, family="normal", steps="cv", learners=learners)
        return log_loss(*(model.predict(new_age[:, None], parameter=x) for x in ("mu", "sigma")))

    def theirs(fitted):
        return log_loss(*np.split(fitted, 2))

    peers = _in_r("mgcv", "growth", theirs, X=age, y=y, new=new_age)
    return race(options, ours, peers, lambda ours, theirs: ours < theirs + 0.005)
