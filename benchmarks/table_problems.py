"""Models with tables: workload 32's recommender, and losses that tempt XLA to copy a table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

import jaxgd

ROWS = 100_003  # of the tables in `LAZY_RUNS`; no other array there has such an axis


def ratings(count, rows, seed=0):
    """Users and items, of which a few are far more common than most, and their ratings."""
    rng = np.random.default_rng(seed)
    users, items = (rows * rng.random((2, count)) ** 3).astype(np.int32)
    return users, items, (1 + (users % 2 == items % 2)).astype(np.float32)


def start(rows, width=32):
    rng = np.random.default_rng(1)
    tables = (rng.random((rows, width), np.float32) for _ in range(2))
    return {name: jnp.asarray(x) / 4 for name, x in zip(("items", "users"), tables, strict=True)}


def rating_loss(params, batch):
    users, items, y = batch
    return jnp.mean((jnp.sum(params["users"][users] * params["items"][items], 1) - y) ** 2)


def _awkward_loss(params, batch):
    """The gradient needs no row of one table, a metric reads others, and a cast comes first."""
    users, items, y = batch
    rows = params["items"].astype(jnp.bfloat16)[items] * params["items"][items[0]]
    value = params["users"][users].sum() + jnp.mean((rows.sum(1) - y) ** 2)
    return value, params["users"][items].mean()


def _sparse_loss(weights, batch):
    return jnp.mean(((batch[0] @ weights).sum(1) - batch[1]) ** 2)


def _run(loss=rating_loss, rule=None, dtype=np.float32, width=8, **options):
    rule = rule or optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
    x0 = jax.tree.map(lambda x: x.astype(dtype), start(ROWS, width))
    options = {"batch_size": 64, "epochs": 2} | options
    return jaxgd.train(loss, x0, ratings(129, ROWS), jaxgd.rules.lazy(rule), **options)


def _sparse_run():
    x = scipy.sparse.random(128, ROWS, density=1e-4, random_state=0, dtype=np.float32)
    data, rule = (x, np.ones(128, np.float32)), jaxgd.rules.lazy(optax.adagrad(0.1))
    return jaxgd.train(_sparse_loss, jnp.zeros((ROWS, 8)), data, rule, batch_size=64)


LAZY_RUNS = {
    "clipped Adam, with a last batch of one row": _run,
    "reads that no write needs": lambda: _run(_awkward_loss, optax.sgd(0.01), has_aux=True),
    "microbatches": lambda: _run(microbatch=24, drop_last=True, weight=lambda batch: len(batch[0])),
    "bfloat16 tables": lambda: _run(dtype=jnp.bfloat16, drop_last=True),
    "rows that a CPU prefetches": lambda: _run(width=32, drop_last=True),
    "a sparse batch": _sparse_run,
}
