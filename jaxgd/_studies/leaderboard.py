"""A study or a benchmark as text."""

from collections.abc import Iterable

import numpy as np

from jaxgd._studies.candidates import Candidate
from jaxgd._studies.profiles import Profiles
from jaxgd._studies.standings import Standings

_UNTESTED = "These differences may be noise. Pass test_seeds=10 to find out."
_SETTINGS_SHOWN = 10
_LONGEST_CAUSE = 200  # characters
_UNEVEN_COSTS = 1.05  # the ratio from which values are also compared at equal cost

_Row = dict[str, str]  # by the column's heading. A column that is empty in every row is left out.


def of_study(study: Standings) -> str:
    """The best settings, their scores on the test seeds, and what makes those doubtful."""
    errors = [f"{name} raised {cause}" for name, cause in study.errors.items()]
    if not study.leaders:
        return "\n".join(["A study with no finished runs", *errors])
    lines = [_heading(study), *_tuning_table(study), *_outcome(study)]
    return "\n".join([*lines, *_unequal_budgets(study.trials), *study.notes(), *errors])


def of_report(report: Profiles) -> str:
    """Each rule's score, its cost on each problem, and its failures."""
    if not report.studies:
        return "A benchmark with no finished problems"
    trials, is_tested = report.trials, report.is_tested
    seeds = "test seeds" if is_tested else "seeds"
    lines = [
        *_score_table(report, trials, is_tested),
        "",
        f"Gradient evaluations to each target, median over the {seeds}:",
        *_cost_table(report),
    ]
    if not is_tested:
        lines.append(_UNTESTED)
    return "\n".join([*lines, *_unequal_budgets(trials), *_report_notes(report)])


def _heading(study: Standings) -> str:
    runs = [run for candidate in study.candidates for run in candidate.runs]
    seeds = len(study.candidates[0].runs)
    heading = f"Ranked by {study.score_name}"
    if seeds > 1:
        heading += f", median of {seeds} seeds"
    if len(study.leaders) == 1:
        heading += f". Trials: {len(study.candidates):,}"
    return f"{heading}. Runs: {len(runs):,}, diverged: {sum(run.failed for run in runs):,}."


def _tuning_table(study: Standings) -> list[str]:
    """The best setting of each rule, or the few best of a single rule."""
    shown = list(study.leaders.values())
    if len(shown) == 1:
        shown = study.ranking[:_SETTINGS_SHOWN]
    common_cost = _common_cost(study, shown)
    return _aligned([_tuning_row(study, each, common_cost) for each in shown])


def _common_cost(study: Standings, shown: list[Candidate]) -> int | None:
    """The evaluations that all have made, if some made many more, as a line search does."""
    spent = [_median(x.evaluations for x in each.runs) for each in shown if not each.failures]
    if not spent or study.target is not None or study.is_noisy:
        return None
    return int(min(spent)) if max(spent) > _UNEVEN_COSTS * min(spent) else None


def _tuning_row(study: Standings, candidate: Candidate, common_cost: int | None) -> _Row:
    runs, failures, name = candidate.runs, candidate.failures, candidate.name
    row = {
        "rule": name,
        "trials": f"{study.trials[name]:,}" if len(study.trials) > 1 else "",
        "settings": candidate.settings_text,
        "to target": "" if study.target is None else _count(candidate.score(study.target)),
        "value": f"{failures} of {len(runs)} diverged" if failures else f"{candidate.value:.6g}",
    }
    if common_cost is not None:
        value = _median(float(run.value_after(common_cost, "evaluations")) for run in runs)
        row[f"at {common_cost:,} evaluations"] = "" if failures else f"{value:.6g}"
    compiling = sum(run.compile_seconds for each in study.of(name) for run in each.runs)
    return row | {
        "steps": _count(_median(run.steps for run in runs)),
        "evaluations": _count(_median(run.evaluations for run in runs)),
        "seconds a run": f"{_median(run.seconds for run in runs):.2g}",
        "compiling": f"{compiling:.2f} s",
    }


def _outcome(study: Standings) -> list[str]:
    """The scores on the test seeds, or else what can be said without them."""
    ties = study.ties
    if study.tests:
        seeds = len(next(iter(study.tests.values())).runs)
        table = _aligned([_test_row(study, name, ties) for name in study.tests])
        return ["", f"Each rule's best, on {seeds} test seeds that did not choose it:", *table]
    if study.best and np.isinf(study.best.score(study.target)):
        return ["No setting reached the target on most of its seeds."]
    if len(ties) > 1:
        tie = "A tie, to rounding" if study.target is None else "A tie"
        return [f"{tie}: {', '.join(ties)}."]
    return [_UNTESTED] if study.is_random and len(study.trials) > 1 else []


def _test_row(study: Standings, name: str, ties: list[str]) -> _Row:
    score = study.tests[name]
    write = "{:.4g}".format if study.target is None else _count
    low, high = map(write, score.interval)
    failures = sum(run.failed for run in score.runs)
    return {
        "rule": name,
        "median": write(score.median),
        "95% interval": low if low == high else f"{low} to {high}",
        "diverged": f"{failures} of {len(score.runs)}" if failures else "",
        "verdict": _verdict(name, ties) if len(study.tests) > 1 else "",
    }


def _score_table(report: Profiles, trials: dict[str, int], is_tested: bool) -> list[str]:
    costs, ties, intervals = report.costs(), report.ties, report.intervals
    rows = []
    for name, score in report.scores.items():
        low, high = intervals[name]
        reached = np.isfinite(list(costs[name].values())).sum()
        row = {
            "rule": name,
            "trials": f"{trials[name]:,}",
            "score": f"{score:.3f}",
            "95% interval": f"{low:.3f} to {high:.3f}" if is_tested else "",
            "reached": f"{reached} of {len(report.studies)}",
            "verdict": _verdict(name, ties) if is_tested and len(trials) > 1 else "",
        }
        rows.append(row)
    return _aligned(rows)


def _cost_table(report: Profiles) -> list[str]:
    costs, failures = report.costs(), report.failures
    rows = []
    for problem in report.studies:
        row = {"": problem}
        for rule in report.scores:
            row[rule] = "failed" if (rule, problem) in failures else _count(costs[rule][problem])
        rows.append(row)
    return _aligned(rows)


def _report_notes(report: Profiles) -> list[str]:
    failures = [
        f"{rule} on {problem} {_first_line(cause)}"
        for (rule, problem), cause in report.failures.items()
    ]
    edges = [
        f"{name} on {problem} is at an edge of its search: {' and '.join(best.edges)}."
        for problem, study in report.studies.items()
        for name, best in study.leaders.items()
        if best.edges and not best.failures
    ]
    return failures + edges


def _verdict(name: str, ties: list[str]) -> str:
    if name not in ties:
        return "behind"
    return "best" if len(ties) == 1 else "tie"


def _unequal_budgets(trials: dict[str, int]) -> list[str]:
    """A line if the rules had unequal trials, leaving out those that have nothing to tune."""
    tuned = {name: n for name, n in trials.items() if n > 1}
    if len(set(tuned.values())) < 2:
        return []
    most = max(tuned, key=lambda name: tuned[name])
    fewest = min(tuned, key=lambda name: tuned[name])
    return [
        f"The budgets differ: {most} had {tuned[most]:,} trials and {fewest} {tuned[fewest]:,}. "
        f"Pass trials={tuned[fewest]}, or give {fewest} more settings to try."
    ]


def _count(cost: float) -> str:
    return f"{cost:,.0f}" if np.isfinite(cost) else "never"


def _first_line(cause: str) -> str:
    line = cause.splitlines()[0]
    return line if len(line) <= _LONGEST_CAUSE else line[: _LONGEST_CAUSE - 3] + "..."


def _median(values: Iterable[float]) -> float:
    return float(np.median(list(values)))


def _aligned(rows: list[_Row]) -> list[str]:
    """The lines of a table with a header, less its empty columns."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, *([row[name] for name in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
