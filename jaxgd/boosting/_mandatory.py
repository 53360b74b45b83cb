"""Columns that do not compete: they are refitted in full at the start and after every step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.products import dot
from jaxgd._model.padding import pad
from jaxgd.boosting._step_length import State, refitted
from jaxgd.families._base import Family, Sample
from jaxgd.families._newton import minimum

MAX_ALTERNATIONS = 100


def orthonormal(
    columns: np.ndarray, share: np.ndarray, with_ones: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`columns`, of which the first is ones, made orthonormal; each new one's coefficients; and
    the standard deviations of the old.

    A combination that does not vary becomes zeros, so that every fold has the same shapes.
    """
    padded, columns = len(share), columns[1:]
    share = share[: columns.shape[1]]
    typical = columns[:, np.argmax(share)]
    centre = typical + (columns - typical[:, None]) @ share
    centred = columns - centre[:, None]
    sizes = np.abs(centred * (share > 0)).max(axis=1)
    sizes[sizes == 0] = np.inf
    weighted = centred / sizes[:, None] * np.sqrt(share)
    axes, spreads, _ = np.linalg.svd(np.linalg.qr(weighted.T, "r").T, full_matrices=False)
    varies = spreads > 1e-9 * spreads.max(initial=0)
    slopes = (axes * varies / np.where(varies, spreads, 1)).T / sizes
    basis = np.vstack([np.full(len(share), 1.0 * with_ones), slopes @ centred]) * (share > 0)
    coefficients = np.block([[1.0 * with_ones, 0 * centre], [-slopes @ centre[:, None], slopes]])
    return pad(basis, len(basis), padded), coefficients, np.sqrt(centred**2 @ share)


def refit(
    family: Family, sample: Sample, basis: jax.Array, state: State
) -> tuple[State, jax.Array]:
    """The state with the least risk along `basis`, and how far each predictor moved to it."""
    shape = (*state.f.shape[:-1], len(basis))

    def alternate(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, moved, count, _ = carry

        def shifted(x: jax.Array) -> jax.Array:
            return state.f + dot(x.reshape(shape), basis)

        x = minimum(lambda x: family.risk(sample, shifted(x), state.nuisance), 0 * moved)
        after = refitted(family, sample, shifted(x), state.nuisance)
        changes = jnp.abs(after.risk - state.risk) > 1e-13 * jnp.abs(state.risk)
        return after, moved + x, count + 1, changes

    first = state, jnp.zeros(shape).ravel(), 0, jnp.array(True)
    if not family.has_nuisance:
        return alternate(first)[:2]
    return lax.while_loop(lambda x: x[3] & (x[2] < MAX_ALTERNATIONS), alternate, first)[:2]
