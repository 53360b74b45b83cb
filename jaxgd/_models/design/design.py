"""What a model remembers of X: the names of its columns and the levels of its factors."""

import collections
import dataclasses
import difflib
import functools
from collections.abc import Iterable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Design:
    """The columns of X, and the terms that they give.

    A numeric column is one term. A factor has a term for each level but the first.

    Attributes:
        levels: Those of each factor.
        named: Whether X had names. An array's columns are called x0, x1 and so on.
        complete: The factors that have a term for the first level too.
        open: The factors that may meet new levels, which get the code -1 and have no effect.
    """

    names: tuple[str, ...]
    levels: dict[str, tuple[str, ...]]
    named: bool
    complete: frozenset[str] = frozenset()
    open: frozenset[str] = frozenset()

    @functools.cached_property
    def terms(self) -> tuple[str, ...]:
        """The name of each term, such as "age" or "town[Porto]"."""
        if not self.levels:
            return self.names
        terms = tuple(term for name in self.names for term in self._terms_of(name))
        refuse_duplicates(terms)
        return terms

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @functools.cached_property
    def first_terms(self) -> np.ndarray:
        """The position of each column's first term, and at the end the number of terms."""
        return np.cumsum([0, *(len(self._terms_of(name)) for name in self.names)])

    def _terms_of(self, name: str) -> list[str]:
        if name not in self.levels:
            return [name]
        return [f"{name}[{level}]" for level in self.levels[name][self.skipped(name) :]]

    def skipped(self, name: str) -> int:
        """How many of a factor's levels have no term."""
        return 0 if name in self.complete else 1

    def level_effects(self, name: str, slopes: np.ndarray) -> np.ndarray:
        """The effect of each of a factor's levels, given the slopes of all terms."""
        return np.append(np.zeros(self.skipped(name)), slopes[self.span(name)])

    def completed(self, names: Iterable[str]) -> "Design":
        """The design in which just these factors have a term for every level."""
        return dataclasses.replace(self, complete=frozenset(names))

    def contrasts(self, intercept: float, slopes: np.ndarray) -> tuple[float, np.ndarray]:
        """The same fit with no factor complete: each first level's effect joins the intercept."""
        slopes, spans = slopes.copy(), [self.span(x) for x in self.levels if x in self.complete]
        for span in spans:
            intercept += float(slopes[span.start])
            slopes[span] -= slopes[span.start]
        return intercept, np.delete(slopes, [span.start for span in spans])

    def place(self, name: str, purpose: str = "") -> int:
        """The position of a column. `purpose` says in an error what it was wanted for."""
        if name not in self._places:
            raise ValueError(f"there is no column {name!r}{purpose}{suggestion(name, self.names)}")
        return self._places[name]

    def span(self, name: str) -> slice:
        """The positions of a column's terms."""
        place = self.place(name)
        return slice(int(self.first_terms[place]), int(self.first_terms[place + 1]))

    def column_of(self, term: int) -> tuple[str, int]:
        """The column of the term at a position, and which of that column's terms it is."""
        place = int(np.searchsorted(self.first_terms, term, "right")) - 1
        return self.names[place], term - int(self.first_terms[place])


def refuse_duplicates(names: Iterable[str]) -> None:
    """Refuse names of columns or terms that occur twice."""
    for name, count in collections.Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"X has a duplicate name: {count} columns are called {name!r}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message, with the known name that is nearest to a wrong one, if any is near."""
    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; the nearest is {close[0]!r}" if close else ""
