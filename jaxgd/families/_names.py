"""Families by name, for callers and for files."""

from typing import Any

from jaxgd import families
from jaxgd.families import Custom, Distribution, Family

_EXPORTED = (getattr(families, name) for name in families.__all__)
SAVED: dict[str, type[Family]] = {kind.name: kind for kind in _EXPORTED if kind is not Family}
BY_NAME = {name: kind for name, kind in SAVED.items() if kind not in (Custom, Distribution)}


def resolve(family: object) -> Family:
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
    if type(family) not in SAVED.values():
        raise TypeError(f"only jaxgd's own families can be saved, not {type(family).__name__}")
    return {"name": family.name, **family.settings()}


def restore(description: dict[str, Any]) -> Family:
    """The family that `describe` wrote."""
    settings = dict(description)
    return SAVED[settings.pop("name")].from_settings(**settings)
