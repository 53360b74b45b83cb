"""What `sweep` and `compare` return."""

import dataclasses
import os

import numpy as np

from jaxgd._core import checks
from jaxgd._studies import files, leaderboard, summary, table
from jaxgd._studies.standings import Standings
from jaxgd._studies.table import Columns


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(Standings):
    """Every run of a study. `print(study)` shows its leaderboard.

    Attributes:
        candidates: Each rule with each choice of settings, in the order given.
        scored_on: "data" or "validation" for stochastic runs, and `None` for batch runs.
        target: The value that the runs raced to, if they did.
        tests: By name and best first, the score of each rule's best setting on the test seeds.
        errors: By name, what each rule raised that could not run in a benchmark.
        is_random: Whether the runs depend on their seeds.
    """

    def table(self, target: float | None = None, *, test: bool = False) -> Columns:
        """A row for each run, as columns that `pandas.DataFrame` and `polars.DataFrame` accept.

        Args:
            target: A value to reach; the default is the study's own. It adds `steps_to_target`,
                `evaluations_to_target` and `seconds_to_target`, which are infinite for a run that
                never got there. Stochastic runs are judged by their validation curves, or without
                those by the trend of their minibatch losses.
            test: Give the runs on the test seeds, instead of those that tuned the rules.

        Returns:
            The columns name, one for each setting, seed, value, status, steps, evaluations,
            seconds and compile_seconds. A setting that a rule lacks is NaN, or empty text. One
            with the name of another column gets the prefix `setting_`. A diverged run has the
            value of the best point that it kept. The times are a run's share of its group's
            running time and of its rule's compilation, and `seconds_to_target` assumes the
            group's mean pace.
        """
        if target is not None:
            target = checks.number_between("target", target, -np.inf, np.inf)
        return table.of_study(self, target, test)

    def summary(self) -> Columns:
        """A row for each rule and best first, as columns like those of `table`.

        Returns:
            The column name; one for each setting, with the rule's best; score, score_low and
            score_high, which are the median and its 95% interval on the test seeds, or without
            those the median on the tuning seeds and NaN; best, which marks the rules in `ties`;
            trials; value, failures, steps, evaluations and seconds, of the best setting's tuning
            runs; and compile_seconds, of the whole search.
        """
        return summary.of_study(self)

    def leaderboard(self) -> str:
        """The best setting of each rule, or the ten best of a single rule; then the test scores."""
        return leaderboard.of_study(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every run to one file, which `jaxgd.load` opens. It holds no code.

        A loaded study has NumPy arrays. An object such as an Equinox module or an optax state
        becomes a dict of its fields, and a setting such as a schedule becomes its label.
        """
        files.save(path, files.STUDY, {"": self})

    def __repr__(self) -> str:
        return self.leaderboard()
