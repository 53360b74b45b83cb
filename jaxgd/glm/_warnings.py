"""Name what kept a fit from being the one right answer."""

from collections.abc import Iterable, Sequence

from jaxgd._core.status import ConvergenceWarning
from jaxgd._models.warn import warn_caller
from jaxgd.families import Family
from jaxgd.glm._solver.collinearity import Collinear

MOST_NAMED = 5


class CollinearityWarning(ConvergenceWarning):
    """Some columns are combinations of earlier ones, so they were left out, with slope 0."""


class SeparationWarning(ConvergenceWarning):
    """The deviance keeps falling as some slopes grow without bound, so they mean nothing."""


def warn(found: Iterable[Warning]) -> None:
    """Give the warnings that a fit has collected."""
    for warning in found:
        warn_caller(warning)


def collinearity_warnings(
    collinear: Collinear,
    terms: Sequence[str],
    *,
    too_few_rows: int | None,
    compared_within: str | None,
) -> list[Warning]:
    """What to say of the collinear terms. `too_few_rows` is their count, if that is the cause."""
    texts = []
    if collinear.terms:
        if too_few_rows is None:
            cause = _combinations(collinear, terms, compared_within)
        else:
            rows = "rows" if too_few_rows > 1 else "row"
            cause = f"{len(terms):,} terms are too many for {too_few_rows:,} {rows}"
        texts.append(
            f"X has collinear columns: {cause}. The fit leaves out "
            f"{_listed([terms[x] for x in collinear.terms])}, with slope 0."
        )
    if collinear.unresolved:
        texts.append(
            f"X has collinear columns among {_listed([terms[x] for x in collinear.unresolved])}. "
            f"With {len(terms):,} terms none is left out, so their slopes are one choice of many."
        )
    remedy = "Drop such columns, or add a penalty with l2 or l1."
    return [CollinearityWarning(f"{text} {remedy}") for text in texts]


def separation_warning(family: Family, names: Sequence[str]) -> Warning:
    """What to say of the terms that separate the rows."""
    return SeparationWarning(
        f"{family.separation} by {_listed(names) or 'the intercept'}, so no finite fit exists: "
        "those slopes grow without bound, and their size means nothing. Add a penalty with l2 or "
        "l1, or drop those columns."
    )


def _combinations(collinear: Collinear, terms: Sequence[str], compared_within: str | None) -> str:
    causes = []
    for term, partners in collinear.partners.items():
        if partners:
            cause = f"is a linear combination of {_listed([terms[x] for x in partners])}"
        elif compared_within:
            cause = f"is constant within each {compared_within}"
        else:
            cause = "is constant but for rounding"
        causes.append(f"{terms[term]!r} {cause}")
    if len(collinear.terms) > len(causes):
        causes.append(f"and so on for {len(collinear.terms) - len(causes):,} more")
    return "; ".join(causes)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(map(repr, names[:MOST_NAMED])) + more
