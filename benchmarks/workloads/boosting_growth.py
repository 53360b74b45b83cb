"""How boosting's time, compilation and memory grow. Each case runs in a process of its own."""

import warnings

import jax

import jaxgd
from benchmarks import memory
from benchmarks.harness import table, timed, workload
from benchmarks.workloads.boosting import linear_data

FAMILIES = ("gaussian", "binomial")


def _measure(function, family, rows, columns, steps, repeats):
    """Peak memory counts everything beyond the imports, X included."""
    warnings.simplefilter("ignore", jaxgd.ConvergenceWarning)
    call, compiling = getattr(jaxgd.boosting, function), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, taken, **_: "/compile/" in event and compiling.append(taken)
    )
    with memory.watching() as readings:
        X, y = linear_data(rows, columns, family)
        first = timed(call, X, y, family=family, steps=steps).seconds
    again = [timed(call, X, y, family=family, steps=steps).seconds for _ in range(repeats)]
    return ({"seconds": min(again)} if again else {}) | {
        "first call": first,
        "compiling": sum(compiling),
        "peak MB": round((max(readings) - readings[0]) / 1e6),
    }


@workload("growth-boosting", "boosting.fit at ten times 20,000 rows, 100 columns or 300 steps")
def growth(options):
    sizes = {
        "base": (20_000, 100, 300),
        "10x rows": (200_000, 100, 300),
        "10x columns": (20_000, 1000, 300),
        "10x steps": (20_000, 100, 3000),
    }
    rows = []
    for family in FAMILIES:
        cases = {
            k: memory.in_fresh_process(_measure, "fit", family, *x, 3) for k, x in sizes.items()
        }
        for name, case in cases.items():
            slower = case["seconds"] / cases["base"]["seconds"]
            rows.append({"family": family, "size": name, "growth": slower, **case})
    return table(rows)


def _thousand_calls():
    def after(calls):
        for call in range(calls):
            jaxgd.boosting.fit(X, y, family=FAMILIES[call % 2], steps=100)
        return memory.footprint()

    X, y = linear_data(500, 30, "binomial")
    before = after(100)
    return after(1000) - before


@workload("memory-boosting", "boosting's peak memory on 200 x 50,000 and 1,000,000 x 50", False)
def peaks(options):
    rows = []
    for shape in ((200, 50_000), (1_000_000, 50)):
        limit = round(4 * 8 * shape[0] * shape[1] / 1e6 + 300)
        for family in FAMILIES:
            for function in ("fit", "cross_validate"):
                case = memory.in_fresh_process(_measure, function, family, *shape, 30, 0)
                labels = {"X": "{:,} x {:,}".format(*shape), "family": family, "call": function}
                rows.append({**labels, **case, "limit MB": limit})
    grown, arrays = memory.in_fresh_process(_thousand_calls)
    return table(
        rows,
        "Each fit takes 30 steps. The limit is four times X plus 300 MB.",
        f"1,000 more small fits added {grown / 1e6:.1f} MB and {arrays} live arrays.",
    )
