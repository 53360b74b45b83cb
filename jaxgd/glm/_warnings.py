"""Name what kept a fit from being the one right answer."""

import warnings
from collections.abc import Sequence

from jaxgd._core.status import ConvergenceWarning
from jaxgd.families import Family
from jaxgd.glm._basis import Collinear

NAMED = 5
_CALLER = 4  # the stack level of whoever called `fit`


class CollinearityWarning(ConvergenceWarning):
    """Some columns are combinations of earlier ones, so they were left out, with slope 0."""


class SeparationWarning(ConvergenceWarning):
    """The deviance keeps falling as some slopes grow without bound, so they mean nothing."""


def warn_collinear(collinear: Collinear, terms: Sequence[str], rows: int) -> None:
    count = len(collinear.terms)
    causes = [
        f"{terms[term]!r} is a linear combination of {_listed([terms[x] for x in partners])}"
        if partners
        else f"{terms[term]!r} is constant but for rounding"
        for term, partners in zip(collinear.terms, collinear.partners, strict=False)
    ]
    if count > len(causes):
        causes.append(f"and so on for {count - len(causes):,} more")
    if len(terms) >= rows:
        causes = [f"{len(terms):,} terms are too many for {rows:,} row{'s' * (rows > 1)}"]
    message = (
        f"X has collinear columns: {'; '.join(causes)}. The fit leaves out "
        f"{_listed([terms[x] for x in collinear.terms])}, with slope 0. Drop such columns, or add "
        "a penalty with l2 or l1."
    )
    warnings.warn(message, CollinearityWarning, stacklevel=_CALLER)


def warn_separated(family: Family, names: Sequence[str]) -> None:
    what = family.separation
    message = (
        f"{what} by {_listed(names) or 'the intercept'}, so no finite fit exists: those slopes "
        "grow without bound, and their size means nothing. Add a penalty with l2 or l1, or drop "
        "those columns."
    )
    warnings.warn(message, SeparationWarning, stacklevel=_CALLER)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return ", ".join(map(repr, names[:NAMED])) + more
