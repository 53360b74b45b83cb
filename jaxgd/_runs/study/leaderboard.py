"""A study as text."""

from typing import TYPE_CHECKING

import numpy as np

from jaxgd._runs.study.runs import Candidate, StudyRun

if TYPE_CHECKING:
    from jaxgd._runs.study.study import Study

UNTESTED = "These differences may be noise. Pass test_seeds=10 to find out."
_LEADERS = 10


def of_study(study: "Study") -> str:
    errors = [f"{name} raised {cause}" for name, cause in study.errors.items()]
    if not study.leaders:
        return "\n".join(["A study with no finished runs", *errors])
    return "\n".join([*_tuning(study), *_verdict(study), *study.notes(), *errors])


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
    return [heading, *aligned([_row(study, each, least) for each in shown])]


def _row(study: "Study", candidate: Candidate, least: int | None) -> dict[str, str]:
    runs, failures, name = candidate.runs, candidate.failures, candidate.name
    row = {
        "rule": name,
        "trials": f"{study.trials[name]:,}" * (len(study.trials) > 1),
        "settings": candidate.settings_text,
        "to target": "" if study.target is None else count(candidate.score(study.target)),
        "value": f"{failures} of {len(runs)} diverged" if failures else f"{candidate.value:.6g}",
    }
    if least is not None:
        level = np.median([run.value_after(least, "evaluations") for run in runs])
        row[f"at {least:,} evaluations"] = "" if failures else f"{level:.6g}"
    every = [run for each in study.of(name) for run in each.runs]
    return row | {
        "steps": count(_median(runs, "steps")),
        "evaluations": count(_median(runs, "evaluations")),
        "seconds a run": f"{_median(runs, 'seconds'):.2g}",
        "compiling": f"{sum(run.compile_seconds for run in every):.2f} s",
    }


def _verdict(study: "Study") -> list[str]:
    lines, ties = [], study.ties
    if study.tests:
        seeds = len(next(iter(study.tests.values())).runs)
        lines = ["", f"Each rule's best, on {seeds} test seeds that did not choose it:"]
        lines += aligned([_test_row(study, name, ties) for name in study.tests])
    elif study.best and np.isinf(study.best.score(study.target)):
        lines = ["No setting reached the target on most of its seeds."]
    elif len(ties) > 1:
        lines = [f"A tie{', to rounding' * (study.target is None)}: {', '.join(ties)}."]
    elif study.is_random and len(study.trials) > 1:
        lines = [UNTESTED]
    return lines + unequal_budgets(study.trials)


def _test_row(study: "Study", name: str, ties: list[str]) -> dict[str, str]:
    score = study.tests[name]
    write = "{:.4g}".format if study.target is None else count
    failures = sum(run.failed for run in score.runs)
    return {
        "rule": name,
        "median": write(score.median),
        "95% interval": " to ".join(dict.fromkeys(map(write, score.interval))),
        "diverged": f"{failures} of {len(score.runs)}" * (failures > 0),
        "verdict": verdict(name, ties) * (len(study.tests) > 1),
    }


def verdict(name: str, ties: list[str]) -> str:
    return "behind" if name not in ties else "best" if len(ties) == 1 else "tie"


def unequal_budgets(trials: dict[str, int]) -> list[str]:
    """A rule that was given as it is has nothing to tune, so it is left out."""
    tuned = {name: n for name, n in trials.items() if n > 1}
    if len(set(tuned.values())) < 2:
        return []
    most, fewest = (pick(tuned, key=tuned.__getitem__) for pick in (max, min))
    return [
        f"The budgets differ: {most} had {tuned[most]:,} trials and {fewest} {tuned[fewest]:,}. "
        f"Pass trials={tuned[fewest]}, or give {fewest} more settings to try."
    ]


def count(cost: float) -> str:
    return f"{cost:,.0f}" if np.isfinite(cost) else "never"


def _median(runs: list[StudyRun], name: str) -> float:
    return float(np.median([getattr(run, name) for run in runs]))


def aligned(rows: list[dict[str, str]]) -> list[str]:
    """A table with a header, less its empty columns."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, *([row[name] for name in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
