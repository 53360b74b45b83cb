"""Stochastic gradient descent: a million steps, each on one row drawn from a million.

The reference is from H. A. Laureano's R tutorial "Gradient descent: exemplos" (2016).
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

OUTPUT = Path(__file__).parent.parent / "output"
OUTPUT.mkdir(exist_ok=True)


def line(p, x):
    return p["intercept"] + p["slope"] * x


def loss(p, batch):
    x, y = batch
    return jnp.mean((line(p, x) - y) ** 2) / 2


x = np.random.default_rng(0).uniform(1, 100, 1_000_000)
y = 5 + 4 * x
result = jaxgd.train(
    loss,
    {"intercept": 0.0, "slope": 0.0},
    (x, y),
    optax.sgd(5e-5),
    batch_size=1,
    steps=1_000_000,
    sampling="replace",
    record_params=True,
)

print("5. The line y = 5 + 4x, one row at a time")
print(f"  intercept  {result.params['intercept']:.5f}  reference 4.99997")
print(f"  slope      {result.params['slope']:.5f}  reference 4.00000")
jaxgd.plot.params(result).figure.savefig(OUTPUT / "sgd_coefficients.png")
jaxgd.plot.history(result).figure.savefig(OUTPUT / "sgd_loss.png")
print(f"Pictures are in {OUTPUT}")
