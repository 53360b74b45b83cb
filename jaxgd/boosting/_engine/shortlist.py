"""Skip most linear learners, exactly.

After a full pass only a shortlist is scored. Let u₀ be a gradient at which every score is known,
and s the best of those left out. A column has unit norm, so at the gradient u one left out scores
at most |a|·s + ‖u - a·u₀‖ for any a. While the leader beats that, it is the winner.

Correlations are linear in the gradient, so u₀ may be any mixture of the gradients of earlier
passes. The mixture nearest to u often makes another pass needless.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._jax.launch import launch
from jaxgd._jax.products import dot
from jaxgd._jax.xla_options import XlaOptions
from jaxgd.boosting._engine.parts import Lines
from jaxgd.boosting._engine.winner import TIE, first_best

PASSES_KEPT = 8


class Bound(NamedTuple):
    """What bounds the lines that are left out: u₀ times the weights, its mean square, and s."""

    weighted_descent: jax.Array | np.ndarray
    square_norm: jax.Array | float
    best_left_out: jax.Array | float

    def highest_left_out(self, descent: jax.Array, weighted: jax.Array) -> jax.Array:
        """The most that a line outside the list can score at this gradient."""
        square_norm, overlap = (
            dot(weighted, descent),
            dot(jnp.asarray(self.weighted_descent), descent),
        )
        along = overlap / self.square_norm
        across = jnp.maximum(square_norm - along * overlap, 0) + 1e-13 * square_norm  # for rounding
        return (jnp.abs(along) * self.best_left_out + jnp.sqrt(across)) * (1 + TIE)


class Shortlist:
    """`lines` are the learners at the places `kept`, and `bound` covers the rest."""

    def __init__(self, every_line: Lines, share: jax.Array, cpu_options: XlaOptions) -> None:
        self._every_line, self._share, self._cpu_options = every_line, share, cpu_options
        self._passes = 0

    def choose(self, descent: jax.Array, size: int) -> None:
        """List the best `size` learners, by a full pass."""
        given = self._every_line, self._share, descent
        self.lines, self.bound, kept, z = launch(
            _full_pass, *given, cpu_options=self._cpu_options, size=size
        )
        self.kept = np.asarray(kept)
        if not self._passes:
            self._gradients = np.zeros((PASSES_KEPT, len(descent)))
            self._z, self._gram = np.zeros((PASSES_KEPT, len(z))), np.zeros((PASSES_KEPT,) * 2)
        oldest, self._passes = self._passes % PASSES_KEPT, self._passes + 1
        self._gradients[oldest], self._z[oldest] = descent, z
        self._gram[oldest] = self._gram[:, oldest] = self._overlaps(descent)

    def rebound(self, descent: jax.Array) -> bool:
        """Bound the same list from the mixture nearest to `descent`, if there is a choice."""
        if self._passes < 2:
            return False
        mix = np.linalg.lstsq(self._gram, self._overlaps(descent), rcond=1e-10)[0]
        nearest, z = (np.einsum("k,ki->i", mix, x) for x in (self._gradients, self._z))
        z[self.kept] = 0
        sizes = np.abs(mix) @ np.sqrt(np.diag(self._gram))
        best = np.abs(z).max() + 16 * np.finfo(self.lines.values.dtype).eps * sizes
        weighted = np.asarray(self._share) * nearest
        self.bound = Bound(weighted, np.sum(weighted * nearest), best)
        return True

    def _overlaps(self, descent: jax.Array) -> np.ndarray:
        """The weighted products of `descent` with the gradients of earlier passes."""
        # einsum avoids BLAS, whose idle threads would compete with XLA's.
        return np.einsum("ki,i->k", self._gradients, np.asarray(self._share) * np.asarray(descent))


def _full_pass(
    lines: Lines, share: jax.Array, descent: jax.Array, size: int
) -> tuple[Lines, Bound, jax.Array, jax.Array]:
    """The best `size` lines, the bound on the rest, their places, and every line's correlation."""
    weighted = share * descent
    z = lines.correlate(weighted)
    scores = lines.scores(z)
    winner, best = first_best(scores)
    # top_k is quick only in float32. The winner and the row of ones are kept whatever it rounds.
    ranks = (scores / best).astype(jnp.float32).at[winner].set(2).at[0].set(2)
    kept = jnp.sort(lax.top_k(jnp.nan_to_num(ranks), size)[1])
    bound = Bound(weighted, dot(weighted, descent), jnp.max(scores.at[kept].set(0)))
    return jax.tree.map(lambda x: x[kept], lines), bound, kept, z[:, 0]
