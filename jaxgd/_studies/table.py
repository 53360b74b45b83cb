"""The runs of studies as columns."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxgd._studies.run import COSTS, StudyRun
from jaxgd._studies.settings import Settings, is_number, labels
from jaxgd._studies.standings import Standings

Columns: TypeAlias = dict[str, np.ndarray]

# The columns that describe a run, each with its entry for a rule that raised and so has no run.
_RUN_COLUMNS = {
    "seed": -1,
    "value": np.nan,
    "status": "ERROR",
    "steps": 0,
    "evaluations": 0,
    "seconds": 0.0,
    "compile_seconds": 0.0,
}
_TAKEN = ("problem", "name", *_RUN_COLUMNS, *(f"{cost}_to_target" for cost in COSTS))


class _Row(NamedTuple):
    name: str
    settings: Settings
    run: StudyRun | None  # `None` if the rule raised
    target: float | None
    is_race: bool  # a run that diverged is then out, whatever it had reached

    def entry(self, column: str) -> object:
        if self.run is None:
            return _RUN_COLUMNS[column]
        return self.run.status.name if column == "status" else getattr(self.run, column)

    def cost(self, against: str) -> float:
        if self.run is None or self.target is None or (self.is_race and self.run.failed):
            return np.inf
        return self.run.cost_to(self.target, against)


def of_study(study: Standings, target: float | None, test: bool) -> Columns:
    """A row for each tuning run or `test` run, with the costs to `target` or to the study's own."""
    if target is None:
        target = study.target
    return _columns(_rows(study, target, test), with_costs=target is not None)


def of_studies(studies: Mapping[str, Standings], test: bool) -> Columns:
    """The rows of all the studies, with each one's name in the column "problem"."""
    problems, rows = [], []
    for name, study in studies.items():
        own = _rows(study, study.target, test)
        problems += [name] * len(own)
        rows += own
    return {"problem": np.array(problems, str)} | _columns(rows, with_costs=True)


def _rows(study: Standings, target: float | None, test: bool) -> list[_Row]:
    if test:
        owners = [(study.leaders[name], score.runs) for name, score in study.tests.items()]
    else:
        owners = [(each, each.runs) for each in study.candidates]
    is_race = study.target is not None
    rows = [_Row(x.name, x.settings, run, target, is_race) for x, runs in owners for run in runs]
    return rows + [_Row(name, {}, None, target, is_race) for name in study.errors]


def _columns(rows: list[_Row], with_costs: bool) -> Columns:
    columns = {"name": np.array([row.name for row in rows], str)}
    columns |= setting_columns([row.settings for row in rows], _TAKEN)
    for name, example in _RUN_COLUMNS.items():
        columns[name] = np.array([row.entry(name) for row in rows], type(example))
    if with_costs:
        for cost in COSTS:
            columns[f"{cost}_to_target"] = np.array([row.cost(cost) for row in rows])
    return columns


def setting_columns(points: list[Settings], taken: Collection[str]) -> Columns:
    """A column for each setting. One whose name is `taken` gets the prefix "setting_"."""
    columns = {}
    for key in dict.fromkeys(key for point in points for key in point):
        name = f"setting_{key}" if key in taken else key
        columns[name] = _setting_column([point.get(key) for point in points])
    return columns


def _setting_column(values: list[object]) -> np.ndarray:
    """An array of numbers, booleans or text, but never a mixture. `None` is a missing entry."""
    if all(isinstance(x, bool) for x in values):
        return np.array(values)
    if all(x is None or is_number(x) for x in values):
        return np.array([np.nan if x is None else x for x in values])
    texts = zip(values, labels(values), strict=True)
    return np.array(["" if x is None else text for x, text in texts])
