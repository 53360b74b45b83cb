"""Families by name, for callers and for files."""

import dataclasses
from typing import Any

from jaxgd.families._base import Family
from jaxgd.families._cox import Cox
from jaxgd.families._custom import Custom, loss_not_saved
from jaxgd.families._likelihood import Binomial, Gamma, NegativeBinomial, Poisson
from jaxgd.families._residual import Expectile, Gaussian, Huber, Laplace, Quantile

_LIKELIHOODS = (Gaussian, Binomial, Poisson, Gamma, NegativeBinomial, Cox)
BY_NAME: dict[str, type[Family]] = {
    family.name: family for family in (*_LIKELIHOODS, Laplace, Huber, Quantile, Expectile)
}


def resolve(family: Any) -> Family:
    """The family that a caller's `family` argument means."""
    if isinstance(family, Family):
        return family
    if isinstance(family, type) and family in BY_NAME.values():
        return family()
    if not isinstance(family, str):
        hint = "; wrap a loss as jaxgd.families.Custom(loss)" if callable(family) else ""
        raise TypeError(
            f"family must be a name or an object of jaxgd.families, got {family!r}{hint}"
        )
    for name, kind in BY_NAME.items():
        if family.lower() in (name, kind.__name__.lower()):
            return kind()
    raise ValueError(f"family must be one of {', '.join(map(repr, BY_NAME))}, got {family!r}")


def describe(family: Family) -> dict[str, Any]:
    """A family as JSON."""
    if isinstance(family, Custom):
        return {"name": family.name}
    if type(family) not in BY_NAME.values():
        raise TypeError(f"only jaxgd's own families can be saved, not {type(family).__name__}")
    return {"name": family.name, **dataclasses.asdict(family)}  # type: ignore[call-overload]


def restore(description: dict[str, Any]) -> Family:
    settings = dict(description)
    name = settings.pop("name")
    return Custom(loss_not_saved) if name == Custom.name else BY_NAME[name](**settings)
