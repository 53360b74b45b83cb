"""Fit a damped oscillation, and draw the curve with its error band. The data are synthetic."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxgd


def model(p, t):
    height, decay, frequency, phase = p
    return height * jnp.exp(-decay * t) * jnp.cos(frequency * t + phase)


random = np.random.default_rng(0)
t = np.sort(random.uniform(0, 6, 40))
y = 2 * np.exp(-0.4 * t) * np.cos(3 * t + 0.5) + 0.2 * random.normal(size=t.size)

fit = jaxgd.least_squares(lambda p: model(p, t) - y, [1.0, 0.1, 2.8, 0.0])
names = "height", "decay", "frequency", "phase"
for name, value, error in zip(names, fit.params, fit.standard_errors, strict=True):
    print(f"{name:10}{value:7.3f} ± {error:.3f}")

# The curve's variance at a time is gᵀ C g, with g its gradient in the parameters.
grid = np.linspace(0, 6, 300)
with_slopes = jax.jit(jax.vmap(jax.value_and_grad(model), (None, 0)))
curve, slopes = map(np.asarray, with_slopes(fit.params, grid))
margin = 1.96 * np.sqrt(np.sum(slopes @ fit.covariance * slopes, axis=1))

figure, axes = plt.subplots(layout="constrained")
axes.fill_between(grid, curve - margin, curve + margin, alpha=0.3, label="95% band")
axes.plot(grid, curve, label="fit")
axes.plot(t, y, "k.", label="data")
axes.set(xlabel="time", ylabel="displacement")
axes.legend()
output = Path(__file__).parents[1] / "output"
output.mkdir(exist_ok=True)
figure.savefig(output / "curve_fit.png")
