"""Fit a damped oscillation, and draw the curve with its error band. The data are synthetic."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd import plot


def model(p, t):
    return p["height"] * jnp.exp(-p["decay"] * t) * jnp.cos(p["frequency"] * t + p["phase"])


random = np.random.default_rng(0)
t = np.sort(random.uniform(0, 6, 40))
y = 2 * np.exp(-0.4 * t) * np.cos(3 * t + 0.5) + 0.2 * random.normal(size=t.size)

x0 = {"height": 1.0, "decay": 0.1, "frequency": 2.8, "phase": 0.0}
fit = jaxgd.least_squares(lambda p: model(p, t) - y, x0)
print(fit.summary())

ax = plot.curve(fit, model, t, y)
ax.set(ylabel="displacement")
output = Path(__file__).parents[1] / "output"
output.mkdir(exist_ok=True)
ax.figure.savefig(output / "curve_fit.png")
