"""Shorten a step that would overshoot."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.families._base import Family, Sample

SUFFICIENT = 0.1  # of the fall that the gradient predicts; merely not rising still oscillates
_MAX_HALVINGS = 200


def safe_rate(
    family: Family,
    sample: Sample,
    f: jax.Array,
    risk: jax.Array,
    nuisance: jax.Array,
    direction: jax.Array,
    slope: jax.Array,
    rate: jax.Array,
) -> jax.Array:
    """`rate`, halved until the risk falls enough. It falls at `slope` along `direction` at `f`."""

    def slope_at(length: jax.Array) -> jax.Array:
        return sample.mean(family.descent(sample, f + length * direction, nuisance) * direction)

    def passes(length: jax.Array) -> jax.Array:
        # A fall too small for the risk to show is judged by the slope, as it is for a parabola.
        return lax.cond(
            length * slope > 1e-10 * jnp.abs(risk),
            lambda: (
                family.risk(sample, f + length * direction, nuisance)
                <= risk - SUFFICIENT * length * slope
            ),
            lambda: slope_at(length) >= (2 * SUFFICIENT - 1) * slope,
        )

    def halve() -> jax.Array:
        rounding = 1e-13 * jnp.max(jnp.abs(f)) / jnp.max(jnp.abs(direction))
        shortest = jnp.maximum(rounding, rate * 0.5**_MAX_HALVINGS)

        def again(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            return carry[0] / 2, passes(carry[0] / 2)

        length, passed = lax.while_loop(lambda c: ~c[1] & (c[0] > shortest), again, (rate, False))
        # If the shortest step turns the slope as much as the whole one, the loss has a kink here.
        # Halving would stall there for good, so the whole step is taken.
        kink = slope - slope_at(length) > 0.01 * (slope - slope_at(rate))
        return jnp.where(passed, length, jnp.where(kink, rate, 0))

    return lax.cond(passes(rate), lambda: rate, halve)
