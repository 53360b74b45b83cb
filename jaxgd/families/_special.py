"""Special functions in plain arithmetic, which XLA vectorises on every back end and release."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial

# log(1 + t) = 2 atanh z with z = t / (2 + t). For t up to 1, z² is at most 1/9. There ten terms of
# the series in Chebyshev's polynomials reach rounding error, where Taylor's needs sixteen.
_ATANH = Polynomial([2 / (2 * k + 1) for k in range(20)]).convert([0, 1 / 9], Chebyshev)
_ATANH_SERIES = tuple(_ATANH.truncate(10).convert(kind=Polynomial).coef[::-1].tolist())
_DIGAMMA_SERIES = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
_STIRLING_SERIES = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_SERIES_FROM = 9


def _polynomial(coefficients: tuple[float, ...], x: jax.Array) -> jax.Array:
    value = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


@jax.custom_jvp
def sigmoid(x: jax.Array) -> jax.Array:
    """1 / (1 + e⁻ˣ), from the same exponential as `softplus`, so that XLA computes it once."""
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(x >= 0, 1, small) / (1 + small)


@jax.custom_jvp
def softplus(x: jax.Array) -> jax.Array:
    """log(1 + eˣ)."""
    small = jnp.exp(-jnp.abs(x))
    z = small / (2 + small)
    return jnp.maximum(x, 0) + z * _polynomial(_ATANH_SERIES, z * z)


sigmoid.defjvps(lambda tangent, value, x: tangent * value * sigmoid(-x))
softplus.defjvps(lambda tangent, _, x: tangent * sigmoid(x))


def log_less_digamma(x: jax.Array) -> jax.Array:
    """log x - ψ(x), which keeps its digits for large `x`. Its derivative is as cheap as itself."""
    far = x + _SERIES_FROM
    square = 1 / (far * far)
    value = 0.5 / far + square * _polynomial(_DIGAMMA_SERIES, square) - jnp.log1p(_SERIES_FROM / x)
    return value + sum(1 / (x + k) for k in range(_SERIES_FROM))


def stirling_error(x: jax.Array) -> jax.Array:
    """log Γ(x) less Stirling's (x - ½) log x - x + ½ log 2π, which cancels it for large `x`."""
    direct = lax.lgamma(x) - (x - 0.5) * jnp.log(x) + x - math.log(2 * math.pi) / 2
    return jnp.where(x < _SERIES_FROM, direct, _polynomial(_STIRLING_SERIES, 1 / (x * x)) / x)
