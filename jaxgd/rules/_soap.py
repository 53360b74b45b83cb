"""SOAP: Adam, in the eigenbasis of Shampoo's factors."""

from __future__ import annotations  # so that `help` shows `ArrayLike` by its name

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxgd._core import checks
from jaxgd.rules._factors import Eigenbasis, adjoint, blend, newest_share, squared
from jaxgd.rules._preconditioner import MAX_FACTOR, Moments, Preconditioner
from jaxgd.rules._settings import check_decays, check_not_negative


def soap(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.01,
    *,
    refresh_every: int = 10,
    max_factor: int = MAX_FACTOR,
) -> optax.GradientTransformation:
    """AdamW, run in the eigenbasis of each matrix's gradients. Tune it as you would AdamW.

    For a leaf `p` with the gradient `g`, and with each average corrected for its bias:

        G = QLᴴ g QR
        M = average_b1(G)
        V = average_b2(|G|²)
        L = average_b2(G Gᴴ)
        R = average_b2(Gᴴ G)
        p = p - learning_rate * (QL (M / (sqrt(V) + eps)) QRᴴ + weight_decay * p)

    A refresh turns QL and QR to the eigenvectors of L and R, in the order of their eigenvalues. M
    turns with them, and V stays. The first gradient only finds the first basis: it enters neither
    M nor V. Leaves are read as for `scale_by_kl_shampoo`, and a vector gets plain AdamW.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the momentum.
        b2: The decay of the second moments.
        eps: Added to the root of V.
        weight_decay: As in AdamW.
        refresh_every: The steps between refreshes.
        max_factor: The longest side that is rotated.

    Example:
        >>> import optax
        >>> rule = jaxgd.rules.soap(optax.linear_schedule(0.1, 0, 500), weight_decay=0)
        >>> result = jaxgd.minimize(lambda x: (x - 3) ** 2, 0.0, rule, tol=0, max_steps=500)
        >>> print(round(result.params, 2))
        3.0

    Reference:
        Vyas and others (2024), "SOAP: improving and stabilizing Shampoo using Adam", arXiv
        2409.11321. Of its two ways to refresh, this is the exact one.
    """
    check_decays(b1=b1, b2=b2)
    check_not_negative(eps=eps, weight_decay=weight_decay)
    if not callable(learning_rate):
        check_not_negative(learning_rate=learning_rate)
    refresh_every = checks.count("refresh_every", refresh_every)

    def first_moments(matrices: jax.Array) -> Moments:
        return Moments(Eigenbasis.of(matrices, max_factor), jnp.zeros_like(matrices.real))

    def direction(old: Moments, grads: jax.Array, count: jax.Array) -> tuple[jax.Array, Moments]:
        def adams_share(decay: ArrayLike) -> jax.Array:
            return jnp.where(count > 1, newest_share(decay, jnp.maximum(count - 1, 1)), 0)

        (left, right, momentum), share = old.eigenbasis, newest_share(b2, count)
        left, right = left.with_rows(grads, share), right.with_rows(adjoint(grads), share)
        momentum = blend(momentum, grads, adams_share(b1))
        variance = blend(old.variance, squared(grads), adams_share(b2))
        root = jnp.sqrt(variance) + jnp.asarray(eps, variance.dtype)
        moments = Moments(Eigenbasis(left, right, momentum), variance)
        return momentum / jnp.where(root == 0, 1, root), moments

    preconditioner = Preconditioner(
        first_moments=first_moments,
        direction=direction,
        lifetime=lambda count: refresh_every,
        max_factor=max_factor,
    )
    return optax.chain(
        preconditioner.transformation(),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
