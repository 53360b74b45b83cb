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


def fit(log_weights):
    ridge = jaxgd.penalties.l2(jnp.exp(log_weights))
    return jaxgd.minimize(squared_error, jnp.zeros(truth.size), args=train, penalty=ridge).params


def validation_loss(log_weights):
    return squared_error(fit(log_weights), *validation)


start = jnp.full(truth.size, -2.0)
tuned = jaxgd.minimize(validation_loss, start, optax.adam(0.1), tol=0, max_steps=100)
weights = np.exp(tuned.params)

errors = jax.vmap(lambda w: squared_error(fit(w), *test))(jnp.stack([start, tuned.params]))
print(f"test error with one weight for all: {errors[0]:.3f}")
print(f"test error with tuned weights:      {errors[1]:.3f}")
print(f"test error of the true model:       {squared_error(truth, *test):.3f}")
print(f"median weight of the 5 real columns: {np.median(weights[:5]):.3f}")
print(f"median weight of the other 35:       {np.median(weights[5:]):.3f}")
