"""A small call of each kind, whose answer is a flat array, to try on a device."""

import warnings
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import training_problems as problems

X, Y = problems.logistic_data(2000, 8)
START = np.zeros(8, np.float32)


def _train(data=(X, Y), **options):
    rule = optax.adam(0.02)
    return jaxgd.train(problems.logistic_loss, START, data, rule, **options).params


def _sweep():
    rates, options = {"learning_rate": [0.01, 0.03]}, {"data": (X, Y), "steps": 100}
    with warnings.catch_warnings(action="ignore"):  # either rate is at the grid's edge
        study = jaxgd.sweep(problems.logistic_loss, START, optax.adam, rates, **options)
    return study.table()["value"]


def _least_squares():
    t = np.linspace(0, 4, 50)
    y = 2 * np.exp(-1.3 * t) + 0.01 * np.sin(9 * t)
    return jaxgd.least_squares(lambda p: p[0] * jnp.exp(-p[1] * t) - y, [1.0, 1.0]).params


# An X this small would otherwise stay on the host.
@mock.patch("jaxgd._models.additive.device.SMALLEST_TO_MOVE", 0)
def _glm():
    return jaxgd.glm.fit(X, Y, family="binomial", l2=1e-3).predict(X[:20])


def _boosting():
    learners = {"x0": jaxgd.boosting.spline()}
    return jaxgd.boosting.fit(X, Y, family="binomial", learners=learners, steps=50).predict(X[:20])


RUNS = {
    "train": lambda: _train(epochs=2, validation=(X, Y), patience=5, average=0.9),
    "train, from an iterable": lambda: _train(zip(np.split(X, 50), np.split(Y, 50), strict=True)),
    "train, from the device": lambda: _train(
        zip(*(jnp.split(jnp.asarray(x), 50) for x in (X, Y)), strict=True)
    ),
    "sweep": _sweep,
    "minimize": lambda: jaxgd.minimize(problems.logistic_loss, np.zeros(8), args=((X, Y),)).params,
    "least_squares": _least_squares,
    "glm": _glm,
    "boosting": _boosting,
}
