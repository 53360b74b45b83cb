"""Dense Adam where a step is a few passes over memory, so that any further pass shows."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import training_problems as problems
from benchmarks.by_hand import python_loop, shuffled_scan
from benchmarks.harness import Peer, race, workload

STEPS = 40


@workload("33-tables", "train: dense Adam on 26 million numbers in two tables", by_default=False)
def two_tables(options):
    rng, rows, batch = np.random.default_rng(0), options.scaled(406_250), 512
    start = [jnp.asarray(rng.standard_normal((rows, 32), np.float32) / 4) for _ in range(2)]
    users, items = rng.integers(rows, size=(2, STEPS * batch), dtype=np.int32)
    data = users, items, rng.standard_normal(STEPS * batch, np.float32)

    def loss(tables, batch):
        users, items, ratings = batch
        return jnp.mean((jnp.sum(tables[0][users] * tables[1][items], 1) - ratings) ** 2)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*rules.lazy")  # the dense step is what is timed
        return _race(options, loss, start, data, batch, optax.adam(1e-3), target=0.8)


@workload("33-layers", "train: dense Adam on five 2,048² layers, batch 32", by_default=False)
def five_layers(options):
    width, batch = round(2048 * (options.size or 1) ** 0.5), 32
    start, data = problems.mlp_start([width] * 6), problems.classes_data(STEPS * batch, width)
    return _race(options, problems.mlp_loss, start, data, batch, optax.adam(1e-5), target=0.95)


def _race(options, loss, start, data, batch_size, rule, target):
    data = [jnp.asarray(x) for x in data]
    peers = [
        Peer("optax scan", shuffled_scan(loss, rule, start, data, batch_size), target),
        Peer("optax Python loop", python_loop(loss, rule, start, data, batch_size), target),
    ]

    def ours():
        return jaxgd.train(loss, start, data, rule, batch_size=batch_size).params

    return race(options, ours, peers, problems.equally_good(loss, start, data, share=0.1))
