"""What a compiled loop writes down: a row for each step, in a buffer of fixed length."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.boosting._parts import Part, widest

LENGTH = 1024  # steps for each launch, so that no program depends on the number of steps
WINNER, RATE, RISK, NUISANCE, COEFFICIENTS = range(5)


def empty(parts: Sequence[Part]) -> jax.Array:
    return jnp.zeros((LENGTH, COEFFICIENTS + widest(parts)))


def entry(winner: Any, rate: Any, risk: Any, nuisance: Any, coefficients: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.array([winner, rate, risk, nuisance], float), coefficients])
