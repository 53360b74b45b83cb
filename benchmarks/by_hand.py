"""The training loops that users write around optax, as peers for `train`."""

import jax
import numpy as np
import optax


def step_function(loss, rule):
    def step(carry, batch):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params, batch)
        updates, state = rule.update(grad, state, params)
        return (optax.apply_updates(params, updates), state), value

    return step


def epoch_function(loss, rule, rows, batch_size):
    """A scan over `jax.random.permutation`, on device arrays."""
    step = step_function(loss, rule)

    def epoch(carry, data, key):
        order = jax.random.permutation(key, rows)[: rows - rows % batch_size]
        gathering = lambda carry, i: step(carry, [x[i] for x in data])  # noqa: E731
        if batch_size > 1:
            return jax.lax.scan(gathering, carry, order.reshape(-1, batch_size))
        return jax.lax.scan(step, carry, [x[order[:, None]] for x in data])

    return epoch


def shuffled_scan(loss, rule, x0, data, batch_size, epochs=1):
    """One jitted scan an epoch."""
    epoch = jax.jit(epoch_function(loss, rule, len(data[0]), batch_size))

    def run():
        carry = x0, rule.init(x0)
        for key in jax.random.split(jax.random.key(0), epochs):
            carry, _ = epoch(carry, data, key)
        return carry[0]

    return run


def python_loop(loss, rule, x0, data, batch_size, epochs=1):
    """A jitted step called from Python. It gathers JAX rows itself, and is handed NumPy rows."""
    step, rows = step_function(loss, rule), len(data[0])
    on_host = jax.jit(step, donate_argnums=0)
    on_device = jax.jit(lambda carry, data, i: step(carry, [x[i] for x in data]), donate_argnums=0)

    def run():
        carry, rng = jax.tree.map(jax.numpy.array, (x0, rule.init(x0))), np.random.default_rng(0)
        for _ in range(epochs):
            order = rng.permutation(rows).astype(np.int32)
            for chosen in order[: rows - rows % batch_size].reshape(-1, batch_size):
                if isinstance(data[0], jax.Array):
                    carry, _ = on_device(carry, data, chosen)
                else:
                    carry, _ = on_host(carry, [x[chosen] for x in data])
        return carry[0]

    return run
