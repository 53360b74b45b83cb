"""Text that would be fitted as a factor, though it holds numbers, dates or identifiers."""

import re

import numpy as np

from jaxgd._models.design.columns import NUMBER, Factor

_BAND = re.compile(
    rf"(?:[<>]=?|[≤≥])\s?{NUMBER.pattern}|{NUMBER.pattern}(?:\+|(?:[-–]|to)\s?{NUMBER.pattern})"
)
_DAY, _MONTH = r"[0-3]?\d", r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATES = (
    rf"(?:1[89]|2[01])\d\d[-/.]\s?[01]?\d[-/.]\s?{_DAY}",
    r"(?:1[89]|2[01])\d\d[-/](?:0\d|1[0-2])",
    rf"{_DAY}[-/.]\s?{_DAY}[-/.]\s?(?:\d\d){{1,2}}",
    rf"(?:{_DAY}(?:st|nd|rd|th|\.)?[-/ ]?)?{_MONTH}[-/ ]?(?:\d\d){{1,2}}",
    rf"{_MONTH} {_DAY}(?:st|nd|rd|th)?,? \d{{4}}",
)
_TIME = r"\d\d?:\d\d.*"
_DATE = re.compile(rf"(?:[a-z]+,? )?(?:{'|'.join(_DATES)})(?:,?[T ]{_TIME})?", re.IGNORECASE)

MOST_LABELS = 12  # so many counts or dates may well be meant as labels
FEWEST_ROWS = 20  # in a smaller table, true levels may happen not to repeat
FEWEST_IDENTIFIERS = 10  # fewer texts with one row each are rare levels, unless the rows are few


def refuse_false_factor(label: str, factor: Factor) -> None:
    """Refuse text that holds numbers, dates or identifiers, unless its dtype is categorical.

    Each would make a factor of very many levels. With identifiers, a saved model would also give
    away the y of every row that has a level to itself.
    """
    if not factor.declared:
        _refuse_dates(label, factor)
        _refuse_numbers(label, factor)
        _refuse_identifiers(label, factor)


def _matching(pattern: re.Pattern[str], factor: Factor) -> np.ndarray:
    """Whether each level matches."""
    return np.array([bool(pattern.fullmatch(level)) for level in factor.levels])


def _refuse_dates(label: str, factor: Factor) -> None:
    """Refuse text in which most levels are dates, unless they are few and repeat."""
    dates = _matching(_DATE, factor)
    if dates.mean() > 0.5 and dates.sum() > min(MOST_LABELS, len(factor.codes) / 2):
        raise ValueError(
            f"{label} holds dates stored as text, such as {factor.levels[np.argmax(dates)]!r}. "
            "Convert it to numbers, such as days since the first, or give it a categorical dtype "
            f"to fit {len(dates):,} levels."
        )


def _refuse_numbers(label: str, factor: Factor) -> None:
    """Refuse text that is mostly numbers. Bands such as "25-29" and "3+" are labels."""
    levels, plain = np.array(factor.levels, object), _matching(NUMBER, factor)
    bands = _matching(_BAND, factor)
    if bands.any() and _are_counts(levels[plain].tolist()):
        return
    numeric = plain | bands  # among measurements, "<0.1" is one that could not be made exactly
    if not plain.any() or (numeric.mean() < 0.5 and numeric[factor.codes].mean() <= 0.5):
        return
    beside = f" beside {levels[~plain][0]!r}" if not plain.all() else ""
    example = next((x for x in levels[plain] if "," in x), levels[plain][0])
    raise ValueError(
        f"{label} holds numbers stored as text, such as {example!r}{beside}. Convert it to "
        "numbers, or give it a categorical dtype if these are labels."
    )


def _are_counts(levels: list[str]) -> bool:
    """Whether these are a short run of whole numbers, as those before "3+" are."""
    if len(levels) > MOST_LABELS or not all(level.isdecimal() for level in levels):
        return False
    counts = list(map(int, levels))
    return max(counts, default=0) - min(counts, default=0) <= 1.5 * len(counts)


def _refuse_identifiers(label: str, factor: Factor) -> None:
    """Refuse text in which most levels have one row. A saved model would give those rows' y."""
    counts = np.bincount(factor.codes[factor.codes >= 0])
    levels, rows, singles = len(factor.values), len(factor.codes), np.count_nonzero(counts == 1)
    are_many = rows >= FEWEST_ROWS and singles >= min(FEWEST_IDENTIFIERS, rows / 4)
    if are_many and singles > levels / 2:
        raise ValueError(
            f"{label} holds {levels:,} different texts in {rows:,} rows, and {singles:,} of them "
            "occur once, as names and identifiers do. Leave it out, merge its rare levels, or give "
            "it a categorical dtype to fit that many levels."
        )
