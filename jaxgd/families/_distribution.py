"""A likelihood written by the caller."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxgd._core import checks
from jaxgd._core.trees import static
from jaxgd._jax.staging import Staged, stage
from jaxgd.families._base import Family, Nuisance, refuse_rows, risk_at
from jaxgd.families._custom import not_saved
from jaxgd.families._joint import LINKS, Joint
from jaxgd.families._sample import Sample, mean, weighted_quantile

FAR = 4.0  # from a likely value, on a log or logit scale
NEGLIGIBLE = 0.01  # of the log-likelihood for each row


@dataclasses.dataclass(frozen=True, init=False)
class Distribution(Joint):
    """Any likelihood, with a predictor for each of its parameters. JAX finds the derivatives.

    Its mean is not known, so `predict` needs `parameter=` if there are several. A saved model
    predicts without `nll`, which is code and so is not in the file.

    The fit begins at the constants with the highest likelihood. A shape that has no finite best
    value begins where it still has a gradient. The derivatives of `jax.scipy.special.betaln`, which
    JAX's t and beta densities call, are far slower to compile than those of `gammaln`.

    Args:
        nll: `nll(y, **parameters)` is a JAX function that gives one row's negative log-likelihood.
        links: "identity", "log" or "logit" for each parameter, by name.
    """

    nll: Callable[..., ArrayLike]
    named_links: tuple[tuple[str, str], ...]
    name = "distribution"
    has_mean = False

    def __init__(self, nll: Callable[..., ArrayLike], links: Mapping[str, str]) -> None:
        checks.function("nll", nll)
        if not (isinstance(links, Mapping) and links and all(isinstance(x, str) for x in links)):
            raise TypeError(
                f"links must be a dict such as {{'mu': 'identity', 'sigma': 'log'}}, got {links!r}"
            )
        for parameter, link in links.items():
            checks.choice(f"links[{parameter!r}]", link, tuple(LINKS))
        object.__setattr__(self, "nll", nll)
        object.__setattr__(self, "named_links", tuple(links.items()))

    @property
    def links(self) -> dict[str, str]:
        return dict(self.named_links)

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        if len(f) > 1:
            raise ValueError(
                "the mean of a Distribution is not known, so predict needs parameter=, one of "
                + ", ".join(map(repr, self.links))
            )
        return self.parameter(f, 0)

    def traced(self, sample: Sample) -> Family:
        def row_loss(f: jax.Array, y: jax.Array) -> jax.Array:
            pairs = enumerate(self.named_links)
            parameters = {name: LINKS[link].traced(f[place]) for place, (name, link) in pairs}
            return checks.real_scalar("nll", self.nll(y, **parameters))

        shapes = (jax.ShapeDtypeStruct(x, sample.y.dtype) for x in ((len(self.links),), ()))
        return TracedDistribution(stage(row_loss, *shapes, derivatives=2), self.named_links)

    def settings(self) -> dict[str, Any]:
        return {"links": self.named_links}

    @classmethod
    def from_settings(cls, **settings: Sequence[tuple[str, str]]) -> Family:
        return cls(not_saved, dict(settings["links"]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TracedDistribution(Joint):
    """A likelihood with the values that it captured at the time of one call."""

    row_loss: Staged
    named_links: tuple[tuple[str, str], ...] = static()
    name = "distribution"

    @property
    def links(self) -> dict[str, str]:
        return dict(self.named_links)

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return jax.vmap(lambda *row: self.row_loss(*row), (1, 0))(f, y)

    def best_constant(self, sample: Sample, offset: np.ndarray) -> np.ndarray:
        def risk(constants: np.ndarray) -> float:
            value = risk_at(self, sample, self.fit_at(constants, offset))
            return value if np.isfinite(value) else np.inf

        guess = self._likeliest_guess(sample, offset, risk)
        losses = np.asarray(sample.launch(_losses, self, sample.y, self.fit_at(guess, offset)))
        fitted = sample.share > 0
        refuse_rows(self, sample.y[fitted], ~np.isfinite(losses[fitted]), "where nll is finite")
        best = self.refined(sample, offset, guess)
        least = risk(best)
        if not np.isfinite(least) or risk(self.refined(sample, offset, best)) < least - 1:
            raise ValueError(
                "nll has no minimum on this y: it keeps falling. It must be the negative of the "
                "log-likelihood."
            )
        return self._back_from_limits(best, guess, lambda x: risk(x) <= least + NEGLIGIBLE)

    def _likeliest_guess(
        self, sample: Sample, offset: np.ndarray, risk: Callable[[np.ndarray], float]
    ) -> np.ndarray:
        """The best of the sizes that y suggests, since what the parameters mean is unknown."""
        middle = weighted_quantile(sample.y - offset, sample.share, 0.5)
        spread = weighted_quantile(np.abs(sample.y - offset - middle), sample.share, 0.5)
        sizes = np.log([x for x in (spread, mean(sample, np.abs(sample.y))) if x > 0])
        likely = {"identity": [middle, 0, 1, *sizes], "log": [0, *sizes, *-sizes], "logit": [0]}
        choices = [likely[link] for _, link in self.named_links]
        guess, places = np.array([own[0] for own in choices], float), np.arange(len(choices))
        for _, place in itertools.product(range(2), places):
            guess = min((np.where(places == place, x, guess) for x in choices[place]), key=risk)
        return guess

    def _back_from_limits(
        self, best: np.ndarray, guess: np.ndarray, is_as_good: Callable[[np.ndarray], bool]
    ) -> np.ndarray:
        """`best`, with each far parameter moved towards its guess while that costs next to nothing.

        A shape that has run off to a limit, as Student's df does on light tails, would have no
        gradient to come back by once X explains part of y.
        """
        for place, (_, link) in enumerate(self.named_links):
            back = np.sign(guess[place] - best[place]) * np.eye(len(best))[place]
            while link != "identity" and abs(best[place] - guess[place]) > FAR:
                if not is_as_good(best + back):
                    break
                best = best + back
        return best


def _losses(family: Family, y: jax.Array, f: jax.Array) -> jax.Array:
    return family.loss(y, f, 1.0)
