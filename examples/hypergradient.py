"""Tune a penalty by hypergradient: differentiate the validation loss through the fit.

Each of 40 coefficients gets its own ridge weight, far too many for a grid search. Only five of
the columns matter, and the tuning has to find that out.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

random = np.random.default_rng(0)
truth = np.r_[2.0, -2.0, 1.5, -1.0, 1.0, np.zeros(35)]


def sample(rows):
    X = random.normal(size=(rows, truth.size))
    return X, X @ truth + random.normal(size=rows)


train, validation, test = sample(60), sample(500), sample(5000)


def squared_error(coef, X, y):
    return jnp.mean((X @ coef - y) ** 2)


def validation_error(log_weights):
    ridge = jaxgd.penalties.l2(jnp.exp(log_weights))
    # A rule with a numeric tol compiles several times sooner than the default method.
    start, rule = jnp.zeros(truth.size), jaxgd.rules.barzilai_borwein()
    coef = jaxgd.minimize(squared_error, start, rule, args=train, penalty=ridge, tol=1e-4).params
    return squared_error(coef, *validation), coef


@jax.jit
def tune(log_weights, state):
    hypergradient, coef = jax.grad(validation_error, has_aux=True)(log_weights)
    updates, state = adam.update(hypergradient, state)
    return log_weights + updates, state, squared_error(coef, *test)


adam = optax.adam(0.1)
log_weights = jnp.full(truth.size, -2.0, jnp.float32)  # with no dtype, `tune` would compile twice
state = adam.init(log_weights)
for step in range(101):
    log_weights, state, error = tune(log_weights, state)
    if step % 25 == 0:
        print(f"step {step:3}: test error {error:.3f}")

weights = np.exp(log_weights)
print(f"true model: test error {squared_error(truth, *test):.3f}")
print(f"median weight of the 5 real columns: {np.median(weights[:5]):.3f}")
print(f"median weight of the other 35:       {np.median(weights[5:]):.3f}")
