"""Special functions in plain arithmetic, which XLA vectorises on every back end and release."""

import jax
import jax.numpy as jnp

# log(1 + t) = 2 atanh z with z = t / (2 + t). For t up to 1, these terms reach rounding error.
_ATANH_SERIES = tuple(2 / (2 * k + 1) for k in reversed(range(16)))
_DIGAMMA_SERIES = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
_DIGAMMA_SHIFT = 9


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


def digamma(x: jax.Array) -> jax.Array:
    """For positive `x`. Unlike JAX's, its derivative is as cheap as itself."""
    far = x + _DIGAMMA_SHIFT
    square = 1 / (far * far)
    value = jnp.log(far) - 0.5 / far - square * _polynomial(_DIGAMMA_SERIES, square)
    return value - sum(1 / (x + k) for k in range(_DIGAMMA_SHIFT))
