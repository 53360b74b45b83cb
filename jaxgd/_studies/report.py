"""What `benchmark` returns."""

import dataclasses
import os

from jaxgd._studies import files, leaderboard, summary, table
from jaxgd._studies.profiles import Profiles
from jaxgd._studies.study import Study
from jaxgd._studies.table import Columns


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Profiles):
    """The outcome of a benchmark. `print(report)` shows the scores and each problem's costs.

    Attributes:
        studies: The `Study` of each problem, by name.
    """

    studies: dict[str, Study]

    def table(self, *, test: bool = False) -> Columns:
        """The tables of the studies as one, with the column `problem`. See `Study.table`."""
        return table.of_studies(self.studies, test)

    def summary(self) -> Columns:
        """A row for each rule and best first, as columns like those of `table`.

        Returns:
            The columns name; score, score_low and score_high, with its 95% interval; best, which
            marks the rules in `ties`; trials; reached, the number of targets; and for each
            problem, the gradient evaluations to its target, or infinity.
        """
        return summary.of_report(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every study to one file, which `jaxgd.load` opens. It holds no code."""
        files.save(path, files.BENCHMARK, self.studies)

    def __repr__(self) -> str:
        return leaderboard.of_report(self)
