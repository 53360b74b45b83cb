"""The levels of a factor as text: one spelling for labels that look the same."""

import collections
import re
import unicodedata
from collections.abc import Hashable, Sequence

import numpy as np

from jaxgd._models.warn import warn_caller

# Fillers and variation selectors, which show nothing though Unicode counts them as printable.
_BLANK = re.compile("[\u034f\u115f\u1160\u3164\ufe00-\ufe0f\uffa0]")
_CONTROL_AND_FORMAT = ("Cc", "Cf")


def level_name(value: Hashable) -> str:
    """A level as text. 1 and 1.0 are one level, as a null elsewhere can turn one to the other."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def first_few(values: Sequence[object], count: int = 5) -> str:
    """Levels or classes, listed for a message."""
    listed = ", ".join(map(repr, values[:count]))
    return f"{listed}, ..." if len(values) > count else listed


def tidy(text: str) -> str:
    """Text with no invisible characters or outer spaces, and one spelling for each accent."""
    if not text.isprintable():
        text = "".join(map(_as_seen, text))
    if not text.isascii():
        text = unicodedata.normalize("NFC", _BLANK.sub("", text))
    return text.strip()


def _as_seen(character: str) -> str:
    if character.isspace():
        return " "
    return "" if unicodedata.category(character) in _CONTROL_AND_FORMAT else character


def warn_of_case(label: str, levels: Sequence[str]) -> None:
    """Warn of levels that differ only in case. They stay apart, as "AA" and "Aa" may be meant."""
    by_letters = collections.defaultdict(list)
    for level in levels:
        by_letters[level.casefold()].append(level)
    groups = [" and ".join(map(repr, alike)) for alike in by_letters.values() if len(alike) > 1]
    if not groups:
        return
    more = f"; and {len(groups) - 5:,} more such sets" if len(groups) > 5 else ""
    warn_caller(
        UserWarning(
            f"{label} has labels that differ only in case: {'; '.join(groups[:5])}{more}. They "
            "are fitted as different levels. If they mean the same, spell them alike."
        )
    )
