"""A recommender with a million users, trained in seconds. A step touches only its batch's rows."""

import time

import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

USERS, ITEMS, WIDTH, RATINGS = 1_000_000, 10_000, 8, 1_500_000
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


# Made-up ratings, from hidden tastes. As in real logs, a few users give most of them.
users = (USERS * rng.random(RATINGS) ** 8).astype(np.int32)
items = rng.integers(ITEMS, size=RATINGS, dtype=np.int32)
stars = 3 + (normal(USERS, 2)[users] * normal(ITEMS, 2)[items]).sum(1) + 0.3 * normal(RATINGS)
data = users, items, stars
training, held_out = [x[50_000:] for x in data], [x[:50_000] for x in data]


def loss(p, batch):
    user, item, rating = batch
    predicted = p["mean"] + jnp.sum(p["users"][user] * p["items"][item], axis=1)
    return jnp.mean((predicted - rating) ** 2)


x0 = {"users": 0.03 * normal(USERS, WIDTH), "items": 0.03 * normal(ITEMS, WIDTH), "mean": 3.0}
rule = jaxgd.rules.lazy(optax.adagrad(0.3, initial_accumulator_value=1e-6, eps=1e-12))

began = time.perf_counter()
result = jaxgd.train(loss, x0, training, rule, batch_size=1024, epochs=2, validation=held_out)
print(f"{result.steps:,} steps on {USERS:,} users took {time.perf_counter() - began:.1f} s")
print(f"Held-out error {result.value**0.5:.2f} stars; guessing the mean gives {stars.std():.2f}")
