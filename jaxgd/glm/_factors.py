"""Fit factors so that no level is special, and report them against a reference level.

A penalty on contrasts with the first level would pull the other levels towards that one. So a
penalised factor has a term for every level. With no intercept, a factor takes its place.
"""

import functools
from collections.abc import Collection

import numpy as np

from jaxgd._models.design.table import FeatureTable


class Coding:
    """The indicators of the factors.

    Attributes:
        table: X with the terms that are fitted.
        reported_table: X with the terms that a model reports.
    """

    def __init__(
        self,
        table: FeatureTable,
        weights: np.ndarray,
        *,
        penalised: Collection[str],
        intercept: bool,
    ) -> None:
        factors, self._intercept = list(table.design.levels), intercept
        self._seen = {name: table.seen(name, weights) for name in factors}
        if intercept:
            # Of two levels, one contrast is the other's negative, and a penalty treats them alike.
            complete = [x for x in factors if x in penalised and self._seen[x].sum() > 2]
        else:
            complete = [x for x in factors if x in penalised]
            complete += [x for x in factors if x not in penalised][:1]
        self.table = table.completed(complete)
        self._contrasts = table.design.completed(())
        self.reported_table = table.completed(() if intercept else factors[:1])

    @functools.cached_property
    def unseen(self) -> np.ndarray:
        """Which fitted terms are levels that have no row with weight."""
        design = self.table.design
        unseen = np.zeros(len(design.terms), bool)
        for name, seen in self._seen.items():
            unseen[design.span(name)] = ~seen[design.skipped(name) :]
        return unseen

    def reported_spreads(self, spreads: np.ndarray, share: np.ndarray) -> np.ndarray:
        """The standard deviation of each reported term, from those of the fitted ones."""
        fitted, design = self.table.design, self.reported_table.design
        if not self._seen:
            return spreads
        by_column = []
        for name in design.names:
            column = spreads[fitted.span(name)]
            if name in self._seen:
                means = np.bincount(self.table.column(name), share, len(self._seen[name]))
                column = np.sqrt(means * np.maximum(1 - means, 0))[design.skipped(name) :]
            by_column.append(column)
        return np.concatenate(by_column)

    def reported(self, intercept: float, slopes: np.ndarray) -> tuple[float, np.ndarray]:
        """The intercept and the slopes of `reported_table`, from those that were fitted."""
        if not self._seen:
            return intercept, slopes
        design, slopes = self.table.design, slopes.copy()
        for name, seen in self._seen.items():
            if not seen.all():  # a level with no weight is taken for a typical one
                effects = design.level_effects(name, slopes)
                effects[~seen] = np.median(effects[seen])
                slopes[design.span(name)] = effects[design.skipped(name) :]
        baseline, slopes = design.contrasts(intercept, slopes)
        if self._intercept:
            return baseline, slopes
        span = self._contrasts.span(next(iter(self._seen)))
        slopes[span] += baseline
        return 0.0, np.insert(slopes, span.start, baseline)
