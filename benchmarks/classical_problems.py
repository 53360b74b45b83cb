"""Classical test problems, as sums of squares with their usual starts and known minima.

From Moré, Garbow and Hillstrom (1981), "Testing unconstrained optimization software", ACM
Transactions on Mathematical Software 7, 17-41. Several have more than one local minimum.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Classical(NamedTuple):
    residuals: Callable[[Any], Any]
    start: np.ndarray
    minima: tuple[float, ...]  # to six digits

    def objective(self, x: Any) -> Any:
        return jnp.sum(self.residuals(x) ** 2)


PROBLEMS: dict[str, Classical] = {}


def problem(start: Any, *minima: float) -> Callable[[Any], Any]:
    def register(residuals: Callable[[Any], Any]) -> Any:
        PROBLEMS[residuals.__name__] = Classical(residuals, np.array(start, float), minima)
        return residuals

    return register


def one_to(n: int, like: Any) -> Any:
    return jnp.arange(1, n + 1, dtype=like.dtype)


@problem([-1.2, 1], 0)
def rosenbrock(x):
    return jnp.concatenate([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


@problem([0.5, -2], 0, 48.9842)
def freudenstein_roth(x):
    a, b = x
    return jnp.array([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


@problem([0, 1], 0)
def powell_badly_scaled(x):
    return jnp.array([1e4 * x[0] * x[1] - 1, jnp.exp(-x[0]) + jnp.exp(-x[1]) - 1.0001])


@problem([1, 1], 0)
def brown_badly_scaled(x):
    return jnp.array([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


@problem([1, 1], 0)
def beale(x):
    return jnp.array([y - x[0] * (1 - x[1] ** i) for i, y in ((1, 1.5), (2, 2.25), (3, 2.625))])


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x):
    i = one_to(10, x)
    return 2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])


@problem([-1, 0, 0], 0)
def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return jnp.array([10 * (x[2] - 10 * turn), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]])


@problem([5, 2.5, 0.15], 0)
def gulf(x):
    t = one_to(10, x) / 100
    return jnp.exp(-(abs(25 + (-50 * jnp.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


@problem([0, 10, 20], 0)
def box_3d(x):
    t = one_to(10, x) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (jnp.exp(-t) - jnp.exp(-10 * t))


@problem([3, -1, 0, 1], 0)
def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return jnp.concatenate([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


@problem([-3, -1, -3, -1], 0)
def wood(x):
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return jnp.array([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x):
    t = one_to(20, x) / 5
    return (x[0] + t * x[1] - jnp.exp(t)) ** 2 + (x[2] + x[3] * jnp.sin(t) - jnp.cos(t)) ** 2


@problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs_exp6(x):
    t = one_to(13, x) / 10
    y = jnp.exp(-t) - 5 * jnp.exp(-10 * t) + 3 * jnp.exp(-4 * t)
    return x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y


@problem(np.zeros(9), 1.39976e-6)
def watson(x):
    powers = (one_to(29, x)[:, None] / 29) ** jnp.arange(len(x))
    slope = powers[:, :-1] @ (one_to(len(x) - 1, x) * x[1:])
    return jnp.append(slope - (powers @ x) ** 2 - 1, jnp.array([x[0], x[1] - x[0] ** 2 - 1]))


@problem(np.arange(1, 11), 7.08765e-5)
def penalty_one(x):
    return jnp.append(1e-5**0.5 * (x - 1), jnp.sum(x**2) - 0.25)


@problem(1 - np.arange(1, 11) / 10, 0)
def variably_dimensioned(x):
    total = jnp.sum(one_to(len(x), x) * (x - 1))
    return jnp.append(x - 1, jnp.array([total, total**2]))


@problem(np.full(10, 0.5), 0, 1)
def brown_almost_linear(x):
    return jnp.append((x + jnp.sum(x) - len(x) - 1)[:-1], jnp.prod(x) - 1)


@problem([t * (t - 1) for t in np.arange(1, 51) / 51], 0)
def boundary_value(x):
    h, padded = 1 / (len(x) + 1), jnp.pad(x, 1)
    return 2 * x - padded[:-2] - padded[2:] + h**2 * (x + h * one_to(len(x), x) + 1) ** 3 / 2


@problem(np.ones(10), 380 / 82)
def linear_rank_one(x):
    return one_to(20, x) * jnp.sum(one_to(len(x), x) * x) - 1


@problem(np.full(1000, -1), 0)
def broyden_tridiagonal_1000(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


PROBLEMS["rosenbrock_1000"] = Classical(rosenbrock, np.tile([-1.2, 1], 500), (0,))
PROBLEMS["powell_singular_400"] = Classical(powell_singular, np.tile([3.0, -1, 0, 1], 100), (0,))
