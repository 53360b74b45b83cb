"""Fit a predator-prey ODE through diffrax, from several starts, and draw it with its band.

The data are the Hudson's Bay Company's pelts of hares and lynxes, in thousands, from 1900 to 1920.
"""

from pathlib import Path

import diffrax
import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd import plot

hares = [30, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22, 25.4, 27.1]
hares += [40.3, 57, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
lynxes = [4, 6.1, 9.8, 35.2, 59.4, 41.7, 19, 13, 8.3, 9.1, 7.4]
lynxes += [8, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
years, pelts = np.arange(1900.0, 1921.0), np.c_[hares, lynxes]


def growth(_, y, p):
    return y * jnp.stack([p["birth"] - p["predation"] * y[1], p["feeding"] * y[0] - p["death"]])


def populations(p, years):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(growth),
        diffrax.Tsit5(),
        t0=1900.0,
        t1=1920.0,
        dt0=0.1,
        y0=p["start"],
        args=p,
        saveat=diffrax.SaveAt(ts=years),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
    ).ys


# A cycle of the wrong length is a local minimum, so one start is not enough.
lower = {"birth": 0.2, "predation": 0.01, "death": 0.2, "feeding": 0.01, "start": [10, 1]}
upper = {"birth": 2.0, "predation": 0.08, "death": 2.0, "feeding": 0.08, "start": [60, 20]}
x0 = {"birth": 1.0, "predation": 0.05, "death": 1.0, "feeding": 0.05, "start": pelts[0]}
found = jaxgd.multistart(
    lambda p: populations(p, years) - pelts,
    x0,
    starts=12,
    solver=jaxgd.least_squares,
    bounds=(lower, upper),
)
print(found)
print(found.best.summary())

ax = plot.curve(found.best, populations, years, pelts)
ax.set(ylabel="pelts, in thousands", title="Hares (0) and lynxes (1)")
output = Path(__file__).parents[1] / "output"
output.mkdir(exist_ok=True)
ax.figure.savefig(output / "ode_fit.png")
