"""A lazy step, compiled for an H100, must write its tables in place."""

from benchmarks import h100
from benchmarks.table_problems import LAZY_RUNS, ROWS


def lazy_steps():
    for name, run in LAZY_RUNS.items():
        loop = h100.programs_of(run, until=lambda x: x.name == "take_steps")[-1]
        passes = loop.program.passes_over(ROWS)
        yield {
            "lazy run": name,
            "copies of a table, or passes over one": len(passes),
            "seconds to compile": loop.seconds,
            "missed": bool(passes),
        }
