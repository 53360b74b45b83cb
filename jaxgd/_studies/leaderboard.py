"""A study or a benchmark as text."""

from typing import TYPE_CHECKING

import numpy as np

from jaxgd._studies.runs import Candidate, StudyRun

if TYPE_CHECKING:
    from jaxgd._studies.report import Report
    from jaxgd._studies.study import Study

_UNTESTED = "These differences may be noise. Pass test_seeds=10 to find out."
_LEADERS = 10


def of_study(study: "Study") -> str:
    errors = [f"{name} raised {cause}" for name, cause in study.errors.items()]
    if not study.leaders:
        return "\n".join(["A study with no finished runs", *errors])
    return "\n".join([*_tuning(study), *_tests(study), *study.notes(), *errors])


def of_report(report: "Report") -> str:
    studies = report.studies.values()
    if not studies:
        return "A benchmark with no finished problems"
    costs, failures = report.costs(), report.failures
    ties, intervals = report.ties, report.intervals
    trials = {name: max(x.trials.get(name, 0) for x in studies) for name in report.scores}
    # The seeds that chose a setting say nothing of its luck.
    is_tested = all(x.tests or not x.is_random or x.best is None for x in studies)
    standings = [
        {
            "rule": name,
            "trials": f"{trials[name]:,}",
            "score": f"{score:.3f}",
            "95% interval": "{:.3f} to {:.3f}".format(*intervals[name]) * is_tested,
            "reached": f"{np.isfinite(list(costs[name].values())).sum()} of {len(studies)}",
            "verdict": _verdict(name, ties) * (is_tested and len(trials) > 1),
        }
        for name, score in report.scores.items()
    ]

    def outcome(rule: str, problem: str) -> str:
        return "failed" if (rule, problem) in failures else _count(costs[rule][problem])

    races = [{"": problem} | {x: outcome(x, problem) for x in trials} for problem in report.studies]
    notes = [f"{x} on {problem} {_brief(cause)}" for (x, problem), cause in failures.items()]
    notes += [
        f"{name} on {problem} is at an edge of its search: {' and '.join(best.edges)}."
        for problem, study in report.studies.items()
        for name, best in study.leaders.items()
        if best.edges and not best.failures
    ]
    return "\n".join(
        [
            *_aligned(standings),
            "",
            f"Gradient evaluations to each target, median over the {'test ' * is_tested}seeds:",
            *_aligned(races),
            *([] if is_tested else [_UNTESTED]),
            *_unequal_budgets(trials),
            *notes,
        ]
    )


def _tuning(study: "Study") -> list[str]:
    runs = [run for candidate in study.candidates for run in candidate.runs]
    seeds, is_sweep = len(study.candidates[0].runs), len(study.leaders) == 1
    heading = (
        f"Ranked by {study.score_name}{f', median of {seeds} seeds' * (seeds > 1)}. "
        + f"Trials: {len(study.candidates):,}. " * is_sweep
        + f"Runs: {len(runs):,}, diverged: {sum(run.failed for run in runs):,}."
    )
    shown = study.ranking[:_LEADERS] if is_sweep else list(study.leaders.values())
    spent = [_median(each.runs, "evaluations") for each in shown if not each.failures]
    # Rules with a line search get more evaluations out of a step, so level them too.
    uneven = spent and max(spent) > 1.05 * min(spent)
    least = int(min(spent)) if uneven and study.target is None and not study.is_noisy else None
    return [heading, *_aligned([_row(study, each, least) for each in shown])]


def _row(study: "Study", candidate: Candidate, least: int | None) -> dict[str, str]:
    runs, failures, name = candidate.runs, candidate.failures, candidate.name
    row = {
        "rule": name,
        "trials": f"{study.trials[name]:,}" * (len(study.trials) > 1),
        "settings": candidate.settings_text,
        "to target": "" if study.target is None else _count(candidate.score(study.target)),
        "value": f"{failures} of {len(runs)} diverged" if failures else f"{candidate.value:.6g}",
    }
    if least is not None:
        level = np.median([run.value_after(least, "evaluations") for run in runs])
        row[f"at {least:,} evaluations"] = "" if failures else f"{level:.6g}"
    every = [run for each in study.of(name) for run in each.runs]
    return row | {
        "steps": _count(_median(runs, "steps")),
        "evaluations": _count(_median(runs, "evaluations")),
        "seconds a run": f"{_median(runs, 'seconds'):.2g}",
        "compiling": f"{sum(run.compile_seconds for run in every):.2f} s",
    }


def _tests(study: "Study") -> list[str]:
    lines, ties = [], study.ties
    if study.tests:
        seeds = len(next(iter(study.tests.values())).runs)
        lines = ["", f"Each rule's best, on {seeds} test seeds that did not choose it:"]
        lines += _aligned([_test_row(study, name, ties) for name in study.tests])
    elif study.best and np.isinf(study.best.score(study.target)):
        lines = ["No setting reached the target on most of its seeds."]
    elif len(ties) > 1:
        lines = [f"A tie{', to rounding' * (study.target is None)}: {', '.join(ties)}."]
    elif study.is_random and len(study.trials) > 1:
        lines = [_UNTESTED]
    return lines + _unequal_budgets(study.trials)


def _test_row(study: "Study", name: str, ties: list[str]) -> dict[str, str]:
    score = study.tests[name]
    write = "{:.4g}".format if study.target is None else _count
    failures = sum(run.failed for run in score.runs)
    return {
        "rule": name,
        "median": write(score.median),
        "95% interval": " to ".join(dict.fromkeys(map(write, score.interval))),
        "diverged": f"{failures} of {len(score.runs)}" * (failures > 0),
        "verdict": _verdict(name, ties) * (len(study.tests) > 1),
    }


def _verdict(name: str, ties: list[str]) -> str:
    return "behind" if name not in ties else "best" if len(ties) == 1 else "tie"


def _unequal_budgets(trials: dict[str, int]) -> list[str]:
    """A rule that was given as it is has nothing to tune, so it is left out."""
    tuned = {name: n for name, n in trials.items() if n > 1}
    if len(set(tuned.values())) < 2:
        return []
    most, fewest = (pick(tuned, key=tuned.__getitem__) for pick in (max, min))
    return [
        f"The budgets differ: {most} had {tuned[most]:,} trials and {fewest} {tuned[fewest]:,}. "
        f"Pass trials={tuned[fewest]}, or give {fewest} more settings to try."
    ]


def _count(cost: float) -> str:
    return f"{cost:,.0f}" if np.isfinite(cost) else "never"


def _brief(cause: str) -> str:
    line = cause.splitlines()[0]
    return line if len(line) <= 200 else line[:197] + "..."


def _median(runs: list[StudyRun], name: str) -> float:
    return float(np.median([getattr(run, name) for run in runs]))


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    """A table with a header, less its empty columns."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, *([row[name] for name in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
