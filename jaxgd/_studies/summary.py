"""The outcome of a study or a benchmark as columns, with a row for each rule."""

import numpy as np

from jaxgd._studies.profiles import Profiles
from jaxgd._studies.standings import Standings
from jaxgd._studies.table import Columns, setting_columns

# The columns that describe a rule of a study, each with its entry for one that raised.
_STUDY_COLUMNS = {
    "score": np.inf,
    "score_low": np.nan,
    "score_high": np.nan,
    "best": False,
    "trials": 0,
    "value": np.nan,
    "failures": 0,
    "steps": np.nan,
    "evaluations": np.nan,
    "seconds": np.nan,
    "compile_seconds": np.nan,
}


def of_study(study: Standings) -> Columns:
    """Each rule's best setting and its score, best first."""
    names = list(dict.fromkeys((*study.tests, *study.leaders)))
    ties = study.ties
    rows = [_row(study, name, ties) for name in names] + [_STUDY_COLUMNS] * len(study.errors)
    settings = [study.leaders[name].settings for name in names] + [{}] * len(study.errors)
    return {
        "name": np.array([*names, *study.errors], str),
        **setting_columns(settings, taken=("name", *_STUDY_COLUMNS)),
        **{key: np.array([x[key] for x in rows], type(y)) for key, y in _STUDY_COLUMNS.items()},
    }


def _row(study: Standings, name: str, ties: list[str]) -> dict[str, float]:
    leader, test = study.leaders[name], study.tests.get(name)
    low, high = test.interval if test else (np.nan, np.nan)
    every_run = [run for each in study.of(name) for run in each.runs]
    return {
        "score": test.median if test else leader.score(study.target),
        "score_low": low,
        "score_high": high,
        "best": name in ties,
        "trials": study.trials[name],
        "value": leader.value,
        "failures": leader.failures,
        "steps": float(np.median([run.steps for run in leader.runs])),
        "evaluations": float(np.median([run.evaluations for run in leader.runs])),
        "seconds": float(np.median([run.seconds for run in leader.runs])),
        "compile_seconds": sum(run.compile_seconds for run in every_run),
    }


def of_report(report: Profiles) -> Columns:
    """Each rule's score and its cost on each problem, best first."""
    names, costs, ties = list(report.scores), report.costs(), report.ties
    intervals = report.intervals if names and report.is_tested else {}
    low, high = np.reshape([intervals.get(x, (np.nan, np.nan)) for x in names], (-1, 2)).T
    columns = {
        "name": np.array(names, str),
        "score": np.array(list(report.scores.values()), float),
        "score_low": low,
        "score_high": high,
        "best": np.array([name in ties for name in names], bool),
        "trials": np.array(list(report.trials.values()), int),
        "reached": np.array([np.isfinite(list(costs[x].values())).sum() for x in names], int),
    }
    for problem in report.studies:
        key = f"problem_{problem}" if problem in columns else problem
        columns[key] = np.array([costs[name][problem] for name in names], float)
    return columns
