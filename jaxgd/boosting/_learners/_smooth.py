"""What splines and surfaces share."""

import dataclasses
from typing import ClassVar, Self

from jaxgd._models.additive.term import Term
from jaxgd._models.design.table import FeatureTable


class Smooth(Term):
    """A penalised term whose `df`, if the caller gives none, is settled once `by` is known."""

    default_df: ClassVar[float]

    def on(self, table: FeatureTable, columns: tuple[str, ...]) -> Self:
        term = super().on(table, columns)
        if term.df is not None:
            return term
        # The curves of a factor's levels share the default, unless their lines would use it up.
        can_share = self.default_df > term.free * term.copies
        return dataclasses.replace(term, df=self.default_df * (1 if can_share else term.copies))
