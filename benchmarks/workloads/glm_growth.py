"""How the time and memory of `glm.fit` grow with X, and over many calls."""

import statistics

import jaxgd
from benchmarks import memory
from benchmarks.harness import table, timed, workload
from benchmarks.workloads.glm import (
    L2,
    correlated_logistic,
    counts_by_level,
    fit_logistic,
    sparse_logistic,
)


@workload("growth-glm", "glm.fit at ten times the rows and the columns", by_default=False)
def growth(options):
    rows = []
    for name, fit_options in [
        ("ridge", {"l2": L2}),
        ("lasso", {"l1": 1e-2}),
        ("stochastic", {"l2": L2, "method": "stochastic"}),
    ]:
        seconds = []
        for shape in [(50_000, 50), (500_000, 50), (50_000, 500)]:
            X, y = correlated_logistic(*shape)
            runs = [
                _measured(fit_logistic, X, y, **fit_options)
                for _ in range(1 + min(options.repeats, 3))
            ]
            seconds.append(statistics.median(time for time, _ in runs[1:]))
            rows.append(
                {
                    "fit": name,
                    "X": f"{shape[0]:,} x {shape[1]}",
                    "seconds": seconds[-1],
                    "growth": seconds[-1] / seconds[0],
                    "first call": runs[0][0],
                    "X, MB": round(X.nbytes / 1e6),
                    "extra MB": round(max(extra for _, extra in runs[1:]) / 1e6),
                }
            )
    return table(rows, _many_calls())


@workload("growth-sparse", "glm and boosting at ten times the stored entries", by_default=False)
def sparse_growth(options):
    glm, rows = jaxgd.glm, []
    for name, make, fit in [
        (
            "sparse ridge",
            sparse_logistic,
            lambda X, y: glm.fit(X, y, family="binomial", l2=1 / len(y)),
        ),
        (
            "sparse lasso path",
            sparse_logistic,
            lambda X, y: glm.path(X, y, family="binomial", penalties=10, min_ratio=0.1),
        ),
        (
            "sparse boosting",
            sparse_logistic,
            lambda X, y: jaxgd.boosting.fit(X, y, family="binomial", steps=100),
        ),
        ("factor, ridge", counts_by_level, lambda X, y: glm.fit(X, y, family="poisson", l2=L2)),
        (
            "factor, standard errors",
            counts_by_level,
            lambda X, y: glm.fit(X, y + 1, family="poisson").standard_errors,
        ),
    ]:
        first = None
        for scale in (1, 10):
            X, y = make(50_000 * scale, (25_000 if make is sparse_logistic else 2_000) * scale)
            runs = [_measured(fit, X, y) for _ in range(1 + min(options.repeats, 3))]
            seconds = statistics.median(time for time, _ in runs[1:])
            first, extra = first or seconds, round(max(extra for _, extra in runs) / 1e6)
            rows.append(
                {
                    "fit": name,
                    "rows": len(y),
                    "seconds": seconds,
                    "growth": seconds / first,
                    "extra MB": extra,
                }
            )
    return table(rows, "The columns or levels grow with the rows.")


def _measured(fit, X, y, **fit_options):
    """The time of a fit, and the most memory that it added to the process."""
    with memory.watching() as readings:
        seconds = timed(fit, X, y, **fit_options).seconds
    return seconds, max(readings) - readings[0]


def _many_calls():
    X, y = correlated_logistic(500, 10)

    def memory_after(calls):
        for call in range(calls):
            fit_logistic(X[call % 100 :], y[call % 100 :], l2=1e-3 * (1 + call))
        return memory.footprint()[0]

    before, later = memory_after(100), timed(memory_after, 1000)
    growth = (later.answer - before) / 1e6
    return (
        f"1,000 fits of about 500 x 10, with other rows and penalties each time: "
        f"{later.seconds:.1f} ms a fit, and the process grew by {growth:.1f} MB"
    )
