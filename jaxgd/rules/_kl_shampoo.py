"""KL-Shampoo: the preconditioner, and a whole recipe on it that needs no tuning."""

from __future__ import annotations  # so that `help` shows `ArrayLike` by its name

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxgd._core import checks
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import PyTree
from jaxgd.rules._factors import Eigenbasis, Factor, adjoint, blend, newest_share, squared
from jaxgd.rules._preconditioner import MAX_FACTOR, Moments, Preconditioner
from jaxgd.rules._settings import check_decays, check_not_negative
from jaxgd.rules._vectors import require

# A side's factor costs its square. One that is so much longer than the other side would cost far
# more than the matrix does, unless it is short anyway.
_MAX_ASPECT, _SHORT_SIDE = 4, 128
_TINY = 1e-30  # keeps a zero gradient from being divided by zero

_PEAK_RATE, _WARM_UP = 3.0, 0.1
_SHORT_RUN = 100  # steps; a shorter run gets no higher rate, which would throw it off
_EXPONENT = 0.6  # does better than the paper's 0.5 on `problems.realistic()`
_MOMENTUM_SPANS = 45  # in a run; a longer memory overshoots, and has no time to settle
# A leaf's steps go by the geometric mean of its size and a typical trained weight's. So a leaf that
# starts too small grows quickly, and one that is large is not thrown about.
_TYPICAL_SIZE, _LEAST_SIZE = 0.2, 0.01


def kl_shampoo(
    steps: int | jax.Array,
    rate: ArrayLike = 1.0,
    weight_decay: ArrayLike = 0.15,
    *,
    refresh_every: int = 20,
    max_factor: int = MAX_FACTOR,
) -> optax.GradientTransformation:
    """A whole recipe for training a network from its start, with nothing to tune.

    With T for `steps`, each leaf `p` changes by

        -rate * schedule * (3 / sqrt(max(T, 100)) * scale * U + 2 * weight_decay / T * p)
        scale = sqrt(0.2 * max(rms(p), rms(all parameters) + 0.01))

    U is from `scale_by_kl_shampoo`, with `exponent=0.6` and `b1 = clip(1 - 45 / T, 0.5, 0.95)`. The
    schedule rises in a line to 1 over the first tenth of the steps, and falls to 0 at the end.

    Args:
        steps: The length of the run; later updates are zero. `train` and studies fill it in if
            you pass this function itself as the rule.
        rate: Multiplies the size of every step. Try 0.3 if a run is unstable.
        weight_decay: Over the whole run, decay alone would multiply the parameters by
            `exp(-rate * weight_decay)`.
        refresh_every: As for `scale_by_kl_shampoo`.
        max_factor: As for `scale_by_kl_shampoo`.

    Example:
        >>> import numpy as np
        >>> X = np.float32(np.random.default_rng(0).normal(size=(512, 3)))
        >>> loss = lambda w, batch: ((batch[0] @ w - batch[1]) ** 2).mean()
        >>> start, data = np.zeros(3, np.float32), (X, X @ np.float32([1, 2, 3]))
        >>> result = jaxgd.train(loss, start, data, jaxgd.rules.kl_shampoo, epochs=30)
        >>> print(np.round(result.params, 1))
        [1. 2. 3.]
    """
    if not is_tracer(steps):
        steps = checks.count("steps", steps)
    check_not_negative(rate=rate, weight_decay=weight_decay)
    b1 = 1 - _MOMENTUM_SPANS / steps
    preconditioner = scale_by_kl_shampoo(
        jnp.clip(b1, 0.5, 0.95) if is_tracer(b1) else min(max(b1, 0.5), 0.95),
        exponent=_EXPONENT,
        refresh_every=refresh_every,
        max_factor=max_factor,
    )
    return optax.chain(preconditioner, _scheduled_steps(steps, rate, weight_decay))


def scale_by_kl_shampoo(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.9,
    damping: ArrayLike = 1e-3,
    exponent: ArrayLike = 0.5,
    *,
    b2_diagonal: ArrayLike = 0.99,
    refresh_every: int = 20,
    max_factor: int = MAX_FACTOR,
) -> optax.GradientTransformation:
    """Whiten the gradients of each matrix along its rows and its columns.

    It takes the place of `optax.scale_by_adam` in a chain, and gives updates of about that size.
    For a gradient `g` of m × n at step t, with each average corrected for its bias:

        G    = QLᴴ g QR
        λ(A) = diag(A) / mean(diag(A)) + damping + 1 / t²
        L    = average_b2(G diag(1 / λ(R)) Gᴴ / n)     each with the other's last value
        R    = average_b2(Gᴴ diag(1 / λ(L)) G / m)
        M    = average_b1(G)
        K    = (λ(L) λ(R)ᵀ) ** (2 * exponent)
        s    = average_b2(mean(|G|² / K))
        U    = QL ((b1 M + (1 - b1) G) / sqrt(s K)) QRᴴ

    A refresh turns QL and QR to the eigenvectors of L and R, and M with them. A leaf with more than
    two axes is read as the squarest matrix, or as a stack of layers. The state is at least float32.

    Args:
        b1: The decay of the momentum.
        b2: The decay of the second moments.
        damping: Added to each eigenvalue, as a share of their mean.
        exponent: 0.5 whitens the gradients. More goes towards the natural gradient, at 1.
        b2_diagonal: Takes the place of `b2` in a factor that is only a diagonal. It is longer so
            that a table's rare rows are not forgotten between one use and the next.
        refresh_every: The steps between refreshes. The first ones are 1, 2, 4, ... steps apart.
        max_factor: The longest side that gets a square factor; others get a diagonal. So does a
            vector, and a side over 128 that is more than four times the other.

    Example:
        >>> import optax
        >>> descend = optax.scale_by_learning_rate(optax.linear_schedule(0.1, 0, 300))
        >>> rule = optax.chain(jaxgd.rules.scale_by_kl_shampoo(), descend)
        >>> result = jaxgd.minimize(lambda x: (x - 3) ** 2, 0.0, rule, tol=0, max_steps=300)
        >>> print(round(result.params, 2))
        3.0

    Reference:
        Lin and others (2025), "Understanding and improving Shampoo and SOAP via Kullback-Leibler
        minimization", arXiv 2509.03378.
    """
    check_decays(b1=b1, b2=b2, b2_diagonal=b2_diagonal)
    check_not_negative(damping=damping, exponent=exponent)
    refresh_every = checks.count("refresh_every", refresh_every)

    def first_moments(matrices: jax.Array) -> Moments:
        longest = min(max_factor, max(_SHORT_SIDE, _MAX_ASPECT * min(matrices.shape[1:])))
        variance = jnp.zeros((len(matrices), 1, 1), matrices.real.dtype)
        return Moments(Eigenbasis.of(matrices, longest), variance)

    def direction(old: Moments, grads: jax.Array, count: jax.Array) -> tuple[jax.Array, Moments]:
        def whitening(factor: Factor, power: ArrayLike = 0.5) -> jax.Array:
            """λ to the `-power`, as a row. The first few samples are damped the most."""
            values = factor.eigenvalues
            relative = values / (values.mean(axis=1, keepdims=True) + _TINY)
            return (relative + floor)[:, None, :] ** -jnp.asarray(power, floor.dtype)

        def share(factor: Factor) -> jax.Array:
            return newest_share(b2_diagonal if factor.basis is None else b2, count)

        floor = jnp.asarray(damping + count**-2, count.dtype)
        left, right, momentum = old.eigenbasis
        left, right = (
            left.with_rows(grads * whitening(right), share(left)),
            right.with_rows(adjoint(grads) * whitening(left), share(right)),
        )
        momentum = blend(momentum, grads, newest_share(b1, count))
        scales = adjoint(whitening(left, exponent)) * whitening(right, exponent)
        mean_square = squared(grads * scales).mean((1, 2), keepdims=True)
        variance = blend(old.variance, mean_square, newest_share(b2, count))
        ahead = blend(momentum, grads, jnp.asarray(1 - b1))  # Nesterov's
        moments = Moments(Eigenbasis(left, right, momentum), variance)
        return ahead * scales * jax.lax.rsqrt(variance + _TINY), moments

    return Preconditioner(
        first_moments=first_moments,
        direction=direction,
        lifetime=lambda count: jnp.minimum(count, refresh_every),
        max_factor=max_factor,
    ).transformation()


def _scheduled_steps(
    steps: int | jax.Array, rate: ArrayLike, weight_decay: ArrayLike
) -> optax.GradientTransformation:
    """Turn directions into the steps of `kl_shampoo`."""

    def init(params: PyTree) -> optax.ScaleByScheduleState:
        return optax.ScaleByScheduleState(jnp.int32(0))

    def update(
        directions: PyTree, state: optax.ScaleByScheduleState, params: PyTree = None
    ) -> tuple[PyTree, optax.ScaleByScheduleState]:
        require("kl_shampoo", params=params)
        count = optax.safe_increment(state.count)
        rise, fall = count / (_WARM_UP * steps), (steps - state.count) / ((1 - _WARM_UP) * steps)
        factor = -jnp.clip(jnp.minimum(rise, fall), 0, 1) * rate
        # A leaf with no gradient may be `None` among the directions alone, as in Equinox.
        params = jax.tree.map(
            lambda u, x: None if u is None else x, directions, params, is_leaf=_is_none
        )
        params = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), params)
        squares = jax.tree.map(lambda x: jnp.sum(squared(x)), params)
        mean_square = optax.tree.sum(squares) / max(1, optax.tree.size(params))
        least_size = jnp.sqrt(mean_square) + _LEAST_SIZE

        def step(direction: jax.Array, x: jax.Array, square: jax.Array) -> jax.Array:
            size = jnp.maximum(jnp.sqrt(square / max(1, jnp.size(x))), least_size)
            scale = _PEAK_RATE * jnp.sqrt(_TYPICAL_SIZE * size / jnp.maximum(steps, _SHORT_RUN))
            change = factor * (scale * direction + 2 * weight_decay / steps * x)
            return change.astype(direction.dtype)

        return jax.tree.map(step, directions, params, squares), optax.ScaleByScheduleState(count)

    return optax.GradientTransformation(init, update)


def _is_none(node: object) -> bool:
    return node is None
