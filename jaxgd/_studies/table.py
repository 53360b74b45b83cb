"""The runs of a study as columns."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd._studies.runs import COSTS, StudyRun
from jaxgd._studies.settings import Settings, is_number, labels

Columns = dict[str, np.ndarray]

# Each with its entry in the row of a rule that raised.
_RUN_COLUMNS = {"seed": -1, "value": np.nan, "status": "ERROR", "steps": 0, "evaluations": 0}
_RUN_COLUMNS |= {"seconds": 0.0, "compile_seconds": 0.0}
_TAKEN = ("problem", "name", *_RUN_COLUMNS, *(f"{cost}_to_target" for cost in COSTS))


class RunRow(NamedTuple):
    name: str
    settings: Settings
    run: StudyRun | None  # `None` if the rule raised
    target: float | None
    is_race: bool  # a run that diverged is then out, whatever it had reached

    def entry(self, column: str) -> Any:
        if self.run is None:
            return _RUN_COLUMNS[column]
        return self.run.status.name if column == "status" else getattr(self.run, column)

    def cost(self, against: str) -> float:
        if self.run is None or self.target is None or (self.is_race and self.run.failed):
            return np.inf
        return self.run.cost_to(self.target, against)


def table_of(rows: list[RunRow], timed: bool) -> Columns:
    columns = {"name": np.array([row.name for row in rows], str)}
    for key in dict.fromkeys(key for row in rows for key in row.settings):
        name = f"setting_{key}" if key in _TAKEN else key
        columns[name] = _column([row.settings.get(key) for row in rows])
    for name, example in _RUN_COLUMNS.items():
        columns[name] = np.array([row.entry(name) for row in rows], type(example))
    for cost in COSTS if timed else ():
        columns[f"{cost}_to_target"] = np.array([row.cost(cost) for row in rows])
    return columns


def _column(values: list[Any]) -> np.ndarray:
    """Numbers, booleans or text, but never a mixture. `None` stands for a missing entry."""
    if all(isinstance(x, bool) for x in values):
        return np.array(values)
    if all(x is None or is_number(x) for x in values):
        return np.array([np.nan if x is None else x for x in values])
    texts = zip(values, labels(values), strict=True)
    return np.array(["" if x is None else text for x, text in texts])
