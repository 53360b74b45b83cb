"""Name what kept a fit from being the one right answer."""

import warnings
from collections.abc import Iterable, Sequence

from jaxgd._core.status import ConvergenceWarning
from jaxgd.families import Family
from jaxgd.glm._solver.collinearity import Collinear

NAMED = 5


class CollinearityWarning(ConvergenceWarning):
    """Some columns are combinations of earlier ones, so they were left out, with slope 0."""


class SeparationWarning(ConvergenceWarning):
    """The deviance keeps falling as some slopes grow without bound, so they mean nothing."""


def warn(found: Iterable[Warning]) -> None:
    """For a public function to call, so that each warning points at its caller."""
    for warning in found:
        warnings.warn(warning, stacklevel=3)


def of_collinearity(
    collinear: Collinear, terms: Sequence[str], rows: int | None, stratified: bool
) -> list[Warning]:
    """`rows` are given if they are too few for the terms."""
    alone = "is constant within each stratum" if stratified else "is constant but for rounding"
    causes = [
        f"{terms[term]!r} is a linear combination of {_listed([terms[x] for x in partners])}"
        if partners
        else f"{terms[term]!r} {alone}"
        for term, partners in collinear.partners.items()
    ]
    if len(collinear.terms) > len(causes):
        causes.append(f"and so on for {len(collinear.terms) - len(causes):,} more")
    if rows is not None:
        causes = [f"{len(terms):,} terms are too many for {rows:,} row{'s' * (rows > 1)}"]
    left_out = (
        f"X has collinear columns: {'; '.join(causes)}. The fit leaves out "
        f"{_listed([terms[x] for x in collinear.terms])}, with slope 0."
    )
    unresolved = (
        f"X has collinear columns among {_listed([terms[x] for x in collinear.unresolved])}. With "
        f"{len(terms):,} terms none is left out, so their slopes are one choice of many."
    )
    remedy = "Drop such columns, or add a penalty with l2 or l1."
    found = [left_out] * bool(collinear.terms) + [unresolved] * bool(collinear.unresolved)
    return [CollinearityWarning(f"{text} {remedy}") for text in found]


def of_separation(family: Family, names: Sequence[str]) -> Warning:
    return SeparationWarning(
        f"{family.separation} by {_listed(names) or 'the intercept'}, so no finite fit exists: "
        "those slopes grow without bound, and their size means nothing. Add a penalty with l2 or "
        "l1, or drop those columns."
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return ", ".join(map(repr, names[:NAMED])) + more
