"""A sweep beside the `vmap` and the loop that a user would write."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.harness import Peer, race, workload

STEPS, SEEDS = 500, 4


@workload("13", "sweep: 64 rates x 4 seeds of Adam, logistic 2,000 x 20, 500 steps")
def sweep_of_adam(options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 20))
    y = rng.random(2000) < 1 / (1 + np.exp(-X @ rng.normal(size=20)))
    X, y = jnp.asarray(X, jnp.float32), jnp.asarray(y, jnp.float32)
    rates = np.geomspace(1e-4, 3, 64)

    def loss(w, X, y):
        return optax.sigmoid_binary_cross_entropy(X @ w, y).mean()

    def start(key):
        return 0.1 * jax.random.normal(key, (20,))

    def ours():
        grid = {"learning_rate": rates}
        study = jaxgd.sweep(loss, start, optax.adam, grid, args=(X, y), steps=STEPS, seeds=SEEDS)
        return study.table()["value"]

    def scan(rate, seed, X, y):
        rule, w = optax.adam(rate), start(jax.random.key(seed))

        def step(carry, _):
            w, state = carry
            value, grad = jax.value_and_grad(loss)(w, X, y)
            updates, state = rule.update(grad, state)
            return (optax.apply_updates(w, updates), state), value

        (w, _), curve = jax.lax.scan(step, (w, rule.init(w)), length=STEPS)
        return jnp.append(curve, loss(w, X, y))

    cells = np.repeat(rates, SEEDS).astype(np.float32), np.tile(np.arange(SEEDS), len(rates))
    mapped, alone = jax.jit(jax.vmap(scan, (0, 0, None, None))), jax.jit(scan)
    # With no use for the curves, XLA never computes the loss: about half of the work of a step.
    ends_only = jax.jit(lambda *inputs: mapped(*inputs)[:, -1])

    def loop():
        return np.array([alone(*cell, X, y) for cell in zip(*cells, strict=True)])[:, -1]

    def agree(ours, theirs):
        # The highest rates never settle, so rounding decides where they end.
        return np.allclose(ours[cells[0] < 0.3], theirs[cells[0] < 0.3], rtol=1e-3)

    peers = [
        Peer("vmap of an optax scan", lambda: np.asarray(mapped(*cells, X, y))[:, -1], 0.9),
        Peer("the same, keeping no curves", lambda: np.asarray(ends_only(*cells, X, y))),
        Peer("loop of optax scans", loop),
    ]
    return race(options, ours, peers, agree)
