"""`train` beside scikit-learn, Numba and hand-written optax loops."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import training_problems as problems
from benchmarks.by_hand import python_loop, shuffled_scan
from benchmarks.harness import Peer, installed, race, workload

ONE_PLAIN_EPOCH = {"penalty": None, "learning_rate": "constant", "max_iter": 1, "tol": None}


@workload("1", "train: a million single-row steps on a line, float64")
def line(options):
    (x, y), rate = problems.line_data(options.scaled(10**6)), 5e-5

    def ours():
        return jaxgd.train(problems.line_loss, [0.0, 0.0], (x, y), optax.sgd(rate), batch_size=1)

    def scikit_learn():
        from sklearn.linear_model import SGDRegressor

        model = SGDRegressor(eta0=rate, **ONE_PLAIN_EPOCH).fit(x[:, None], y)
        return [model.intercept_[0], model.coef_[0]]

    with jax.enable_x64(True):
        on_device = jnp.array(x), jnp.array(y)
        scan = shuffled_scan(problems.line_loss, optax.sgd(rate), jnp.zeros(2), on_device, 1)
    peers = [
        Peer("SGDRegressor", scikit_learn if installed("sklearn") else None, 2),
        Peer("optax scan", jax.enable_x64(True)(scan)),
        Peer("Numba loop", _numba_line(x, y, rate) if installed("numba") else None),
    ]
    # A shorter epoch ends before the line is reached, at a point that depends on the shuffle.
    tolerance = 1e-4 if len(y) >= 10**6 else 0.02
    close = lambda a, b: np.allclose(a, np.asarray(b), atol=tolerance)  # noqa: E731
    return race(options, lambda: ours().params, peers, close)


def _numba_line(x, y, rate):
    import numba

    @numba.njit
    def descend(x, y, rows):
        intercept = slope = 0.0
        for row in rows:
            error = intercept + slope * x[row] - y[row]
            intercept -= rate * error
            slope -= rate * error * x[row]
        return intercept, slope

    return lambda: descend(x, y, np.random.default_rng(0).permutation(len(x)))


def _logistic_race(options, data, rule, batch_size, peers):
    start = jnp.zeros(data[0].shape[1])

    def ours():
        return jaxgd.train(problems.logistic_loss, start, data, rule, batch_size=batch_size).params

    return race(options, ours, peers, problems.equally_good(problems.logistic_loss, start, data))


@workload("2", "train: logistic, 524,288 x 100 float32, one epoch, batch 1, SGD")
def logistic_by_rows(options):
    (x, y), rate = problems.logistic_data(options.scaled(2**19), 100), 2e-4

    def scikit_learn():
        from sklearn.linear_model import SGDClassifier

        model = SGDClassifier("log_loss", eta0=rate, fit_intercept=False, **ONE_PLAIN_EPOCH)
        return model.fit(x, y).coef_[0]

    peer = Peer("SGDClassifier", scikit_learn if installed("sklearn") else None, 2)
    return _logistic_race(options, jax.device_put((x, y)), optax.sgd(rate), 1, [peer])


@workload("3", "train: logistic, 524,288 x 100 float32, one epoch, batch 256, Adam")
def logistic_in_batches(options):
    data, rule = (
        jax.device_put(problems.logistic_data(options.scaled(2**19), 100)),
        optax.adam(2e-3),
    )
    scan = shuffled_scan(problems.logistic_loss, rule, jnp.zeros(100), data, 256)
    return _logistic_race(options, data, rule, 256, [Peer("optax scan", scan, 2)])


@workload("4", "train: MLP 64-128-128-10, 65,536 rows, batch 128, Adam, 10 epochs")
def mlp(options):
    data, start = (
        problems.classes_data(options.scaled(2**16), 64),
        problems.mlp_start([64, 128, 128, 10]),
    )
    on_device, loss, rule = jax.device_put(data), problems.mlp_loss, optax.adam(1e-3)
    peers = [
        Peer("Python loop", python_loop(loss, rule, start, data, 128, epochs=10), 1),
        Peer("optax scan", shuffled_scan(loss, rule, start, on_device, 128, epochs=10), 1),
    ]

    def ours():
        return jaxgd.train(loss, start, on_device, rule, batch_size=128, epochs=10).params

    return race(options, ours, peers, problems.equally_good(loss, start, data))


@workload("5", "train: workload 3 from a memory map in the page cache")
def logistic_from_a_file(options):
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "x.npy"), Path(folder, "y.npy")
        for path, array in zip(
            paths, problems.logistic_data(options.scaled(2**19), 100), strict=True
        ):
            np.save(path, array)
        data, rule = tuple(np.load(path, mmap_mode="r") for path in paths), optax.adam(2e-3)
        loop = python_loop(problems.logistic_loss, rule, jnp.zeros(100), data, 256)
        return _logistic_race(options, data, rule, 256, [Peer("Python loop", loop, 2)])
