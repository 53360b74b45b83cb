"""Time each case of `benchmarks/calls` at two sizes. `--only` picks cases, `--size` scales them."""

import re
import statistics
import sys
import time
import traceback
import warnings

import jax

from benchmarks.harness import Timed, table, timed, workload

GROWTH = 10  # the large size over the small one
TARGET = 0.5  # the least ratio to the peer, warm and at the large size
STEEP = 20  # a time that grows by more than this is far from linear
WARM_SECONDS = 0.3  # after which a contender's call is not repeated again
LISTED = 10
LEGEND = [
    "Times are in seconds. A ratio is the peer's time over jaxgd's; growth is jaxgd's warm time",
    "at the large size over that at the small one. 'first' is a case's first call at that size in",
    "this one process, where earlier cases may have compiled or imported some of what it needs.",
    f"'warm' is the median of the calls that follow it: at least one, for up to {WARM_SECONDS} s.",
]


@workload("calls", "every public call, family and learner, at two sizes", by_default=False)
def calls(options):
    from benchmarks.calls import CASES

    cases = [case for case in CASES if re.search(options.only or "", case.name)]
    if not cases:
        raise ValueError(f"no case's name matches {options.only!r}")
    rows, absent, failures, start = [], set(), [], time.monotonic()
    for number, case in enumerate(cases, 1):
        seconds = time.monotonic() - start
        print(f"  {number}/{len(cases)} at {seconds:.0f} s: {case.name}", file=sys.stderr)
        size = max(1, round(case.size * (options.size or 1)))
        try:
            small, large = (_row(case, x, options.repeats, absent) for x in (size, GROWTH * size))
        except Exception as error:  # the rest are still worth their time
            traceback.print_exc()
            failures.append(f"FAILED: {case.name}: {error!r}")
            continue
        large["growth"] = large["warm"] / small["warm"]
        large["missed"] = large.get("ratio", TARGET) < TARGET or large["growth"] > STEEP
        rows += [small, large]
    left_out = [f"{name} is not installed; left out" for name in sorted(absent)]
    notes = [*LEGEND, *left_out, *_worst(rows[1::2]), *failures]
    return table(rows, *notes) | {"failed": bool(failures)}


def _row(case, size, repeats, absent):
    """Time both contenders at one size, and add a peer that is not installed to `absent`."""
    row = {"case": case.name, "size": f"{size:,} {case.unit}"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # short searches and paths warn that they are short
        contest = case.prepare(size)
        ours, row["first"], row["warm"] = _first_and_warm(contest.ours, repeats)
        if contest.peer is None:
            return row
        if contest.peer.run is None:
            absent.add(contest.peer.name)
            return row
        theirs, first, warm = _first_and_warm(contest.peer.run, repeats)
    if not contest.agree(ours, theirs):
        raise AssertionError(f"at {row['size']}, {contest.peer.name} gave another answer")
    ratios = {"first ratio": first / row["first"], "ratio": warm / row["warm"]}
    return row | {"peer": contest.peer.name, "its first": first, "its warm": warm} | ratios


def _first_and_warm(run, repeats):
    first, warm = _call(run), []
    while len(warm) < repeats and sum(warm) < WARM_SECONDS:
        warm.append(_call(run).seconds)
    return first.answer, first.seconds, statistics.median(warm)


def _call(run):
    call = timed(lambda: jax.block_until_ready(run()))
    return call.answer if isinstance(call.answer, Timed) else call


def _worst(rows):
    """Lines that name the lowest ratios and the steepest growth at the large size."""
    lines = []
    for column, title, highest in [
        ("first ratio", "The lowest ratios of first calls", False),
        ("growth", f"The steepest growth for {GROWTH} times the size", True),
        ("ratio", "The lowest warm ratios", False),
    ]:
        ranked = sorted(((x[column], x["case"]) for x in rows if column in x), reverse=highest)
        lines += ["", f"{title}:", *(f"  {x:<7.3g}{name}" for x, name in ranked[:LISTED])]
    ratios = [row["ratio"] for row in rows if "ratio" in row]
    missed = sum(ratio < TARGET for ratio in ratios)
    return [
        *lines,
        f"Of {len(rows)} cases, {len(ratios)} have a peer, and {missed} are under {TARGET}.",
    ]
