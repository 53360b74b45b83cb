"""`train`, its rules and its sources of data, beside the loops that users write around optax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import by_hand
from benchmarks.calls import data
from benchmarks.calls.case import Case, Contest, close, new_folder
from benchmarks.harness import Peer
from jaxgd import rules

BATCH = 64


def network(steps):
    """The start of a small network, and rows enough for one epoch of that many steps."""
    rng = np.random.default_rng(0)
    x0 = [rng.normal(0, 0.1, (data.COLUMNS, 64)), rng.normal(0, 0.1, (64, 1))]
    return jax.tree.map(partial(jnp.asarray, dtype="float32"), (x0, data.regression(steps * BATCH)))


def loss(params, batch):
    X, y = batch
    return jnp.mean(((jnp.tanh(X @ params[0]) @ params[1])[:, 0] - y) ** 2)


def _same_loss(rows):
    """The contenders shuffle in their own ways, so only their losses can agree."""
    return lambda result, theirs: close(loss(result.params, rows), loss(theirs, rows), 0.1)


def with_rule(make_rule, steps):
    (x0, rows), rule = network(steps), make_rule(steps)
    return Contest(
        partial(jaxgd.train, loss, x0, rows, rule, batch_size=BATCH, epochs=1),
        Peer("optax scan", by_hand.shuffled_scan(loss, rule, x0, rows, BATCH)),
        _same_loss(rows),
    )


def with_options(make_options, steps):
    """What an option costs: the peer is a Python loop that does without it."""
    (x0, rows), rule = network(steps), optax.adam(3e-3)
    given = {"batch_size": BATCH, "epochs": 1}
    return Contest(
        lambda: jaxgd.train(loss, x0, rows, rule, **given, **make_options(rows)),
        Peer("optax loop", by_hand.python_loop(loss, rule, x0, rows, BATCH)),
        _same_loss(rows),
    )


def _loop_over(batches, rule, x0):
    step = jax.jit(by_hand.step_function(loss, rule))

    def run():
        carry = x0, rule.init(x0)
        for batch in batches():
            carry, _ = step(carry, batch)
        return carry[0]

    return Peer("optax loop", run)


def from_generator(steps):
    (x0, rows), rule = network(steps), optax.adam(3e-3)
    X, y = jax.device_get(rows)

    def batches():
        yield from zip(np.split(X, steps), np.split(y, steps), strict=True)

    return Contest(
        lambda: jaxgd.train(loss, x0, batches(), rule, steps=steps),
        _loop_over(batches, rule, x0),
        _same_loss(rows),
    )


def from_rows(steps):
    (x0, rows), rule = network(steps), optax.adam(3e-3)
    dataset = list(zip(*jax.device_get(rows), strict=True))

    def batches():
        for chosen in np.random.default_rng(0).permutation(len(dataset)).reshape(-1, BATCH):
            yield [np.array(x) for x in zip(*(dataset[i] for i in chosen), strict=True)]

    return Contest(
        lambda: jaxgd.train(loss, x0, jaxgd.rows(dataset), rule, batch_size=BATCH, epochs=1),
        _loop_over(batches, rule, x0),
        _same_loss(rows),
    )


def lazy_table(steps):
    """SGD on a table of 100,000 rows, beside a scan that scatters into the rows that it read."""
    ids = jnp.asarray(np.random.default_rng(0).integers(0, 100_000, steps * 512))
    rows, x0 = (ids, (ids % 3).astype("float32")), jnp.zeros((100_000, 16))

    def error(vectors, y):
        return jnp.mean((vectors.sum(axis=1) - y) ** 2)

    def table_loss(table, batch):
        return error(table[batch[0]], batch[1])

    @jax.jit
    def scan(table, ids, y):
        def step(table, chosen):
            value, grad = jax.value_and_grad(error)(table[ids[chosen]], y[chosen])
            return table.at[ids[chosen]].add(-grad), value

        order = jax.random.permutation(jax.random.key(0), len(ids))
        return jax.lax.scan(step, table, order.reshape(steps, -1))[0]

    rule = rules.lazy(optax.sgd(1.0))
    return Contest(
        partial(jaxgd.train, table_loss, x0, rows, rule, batch_size=512, epochs=1),
        Peer("sparse scan", partial(scan, x0, *rows)),
        lambda result, theirs: close(result.params, theirs, 0.1),
    )


def sharded(leaves):
    x0 = [np.full((256, 256), i, np.float32) for i in range(leaves)]
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "all"), jax.P("all"))
    return Contest(
        partial(jaxgd.shard, x0, jax.devices()),
        Peer("device_put", partial(jax.device_put, x0, split)),
        close,
    )


def _preconditioned(steps):
    return optax.chain(rules.scale_by_kl_shampoo(), optax.scale(-1e-3))


def _validated(rows):
    held_out = [x[:1000] for x in rows]
    return {"validation": held_out, "validate_every": 100, "patience": 1000, "average": True}


_RULES = {
    "rules.kl_shampoo": rules.kl_shampoo,
    "rules.scale_by_kl_shampoo": _preconditioned,
    "rules.soap": lambda steps: rules.soap(3e-3),
}
_OPTIONS = {
    "microbatch, weight": lambda rows: {"microbatch": 16, "weight": lambda x: jnp.sum(x[1] < 9)},
    "validation, average": _validated,
    "checkpoint, log": lambda rows: {"checkpoint": new_folder(), "log": lambda step, scalars: None},
}

CASES = [
    Case("train", 400, "steps", partial(with_rule, lambda steps: optax.adam(3e-3))),
    *(Case(f"train {k}", 400, "steps", partial(with_options, x)) for k, x in _OPTIONS.items()),
    Case("train generator", 400, "steps", from_generator),
    Case("train rows", 200, "steps", from_rows),
    *(Case(f"train {k}", 400, "steps", partial(with_rule, x)) for k, x in _RULES.items()),
    Case("train rules.lazy", 100, "steps", lazy_table),
    Case("shard", 30, "leaves", sharded),
]
