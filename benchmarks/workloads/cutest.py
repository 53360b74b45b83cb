"""`minimize` beside SciPy and optimistix on CUTEst's problems, as sif2jax writes them."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgd
from benchmarks.harness import Options, installed, table, workload

MOST_PARAMETERS = 10_000
MOST_OPERATIONS = 1000  # a longer objective is a Python loop, which takes minutes to compile
MOST_SECONDS = 60  # of CPU time; a run that is stopped counts as unclaimed, and as endless
FEASIBLE = 1e-6
MISSING = "sif2jax is not installed; left out"


class Answer(NamedTuple):
    x: np.ndarray
    claimed: bool
    evaluations: float


class Case:
    """A problem of sif2jax's, with its constraints as `equal(x) = 0` and `above(x) >= 0`."""

    def __init__(self, problem: Any) -> None:
        self.name, self.start = problem.name, np.array(problem.y0, float)
        self.objective = lambda x: problem.objective(x, problem.args)
        sides = getattr(problem, "bounds", None)
        self.bounds = None if sides is None else tuple(np.array(side, float) for side in sides)
        if self.bounds is not None and not np.isfinite(self.bounds).any():
            self.bounds = None
        self.constraints: dict[str, Callable[[Any], Any]] = {}
        for index, kind in enumerate(("eq", "ineq") if hasattr(problem, "constraint") else ()):
            if any(x.size for x in jax.tree.leaves(problem.constraint(problem.y0)[index])):
                self.constraints[kind] = lambda x, i=index: jnp.hstack(
                    jax.tree.leaves(problem.constraint(x)[i])
                )
        self._value_and_grad = jax.jit(jax.value_and_grad(self.objective))

    def value(self, x: np.ndarray) -> float:
        """Infinite where the constraints do not hold."""
        gaps = [abs(g(x)) if kind == "eq" else -g(x) for kind, g in self.constraints.items()]
        value = float(self._value_and_grad(x)[0])
        return value if all(np.all(gap <= FEASIBLE) for gap in gaps) and value == value else np.inf

    def by_jaxgd(self) -> Answer:
        limits = [
            jaxgd.Constraint(g, 0, 0 if kind == "eq" else None)
            for kind, g in self.constraints.items()
        ]
        deadline = time.process_time() + MOST_SECONDS
        result = jaxgd.minimize(
            self.objective,
            self.start,
            bounds=self.bounds,
            constraints=limits,
            callback=lambda _: time.process_time() > deadline,
        )
        stopped = result.status == jaxgd.Status.STOPPED
        return Answer(
            result.params, result.converged, np.inf if stopped else int(result.evaluations)
        )

    def by_scipy(self, start: np.ndarray | None = None, **options: Any) -> Answer:
        result = scipy.optimize.minimize(
            lambda x: tuple(map(np.array, self._value_and_grad(x))),
            self.start if start is None else start,
            jac=True,
            method="SLSQP" if self.constraints else "L-BFGS-B",
            bounds=self.bounds and scipy.optimize.Bounds(*self.bounds),
            constraints=[
                {"type": kind, "fun": g, "jac": jax.jit(jax.jacfwd(g))}
                for kind, g in self.constraints.items()
            ],
            options=options,
        )
        return Answer(result.x, bool(result.success), result.nfev)

    def by_optimistix(self) -> Answer:
        import optimistix

        kind = optimistix.BFGS if self.start.size <= 256 else optimistix.LBFGS
        solution = optimistix.minimise(
            lambda x, _: self.objective(x),
            kind(1e-10, 1e-10),
            self.start,
            max_steps=10_000,
            throw=False,
        )
        claimed = solution.result == optimistix.RESULTS.successful
        return Answer(np.array(solution.value), bool(claimed), int(solution.stats["num_steps"]))


def is_above(value: float, other: float) -> bool:
    return not value <= other + 1e-4 * abs(other) + 1e-8


def outcomes(case: Case) -> dict[str, dict[str, Any]]:
    solvers = {"jaxgd": case.by_jaxgd, "SciPy": case.by_scipy}
    if installed("optimistix") and case.bounds is None and not case.constraints:
        solvers["optimistix, unbounded only"] = case.by_optimistix
    answers = {}
    for name, solve in solvers.items():
        try:
            answers[name] = solve()
        except ValueError:  # the start is not finite
            answers[name] = Answer(case.start, False, 0)
    values = {name: case.value(answer.x) for name, answer in answers.items()}
    polished = {
        name: case.value(case.by_scipy(answer.x, ftol=1e-14, maxiter=300).x)
        for name, answer in answers.items()
        if answer.claimed
    }
    best = min(*values.values(), *polished.values())
    return {
        name: {
            "runs": True,
            "best value": values[name] < np.inf and not is_above(values[name], best),
            "claimed": answer.claimed,
            "false claims": answer.claimed and is_above(values[name], min(polished[name], 1e300)),
            "evaluations": answer.evaluations / max(answers["SciPy"].evaluations, 1),
        }
        for name, answer in answers.items()
    }


def score(choose: Callable[[Any], list[Any]], options: Options) -> dict[str, Any]:
    if not installed("sif2jax"):
        return table([], MISSING)
    seen: dict[str, dict[str, dict[str, Any]]] = {}
    large = []
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        import sif2jax

        by_name = {x.name: x for x in choose(sif2jax)}  # it lists a few of them twice
        problems = [x for x in by_name.values() if x.y0.size <= MOST_PARAMETERS]
        for problem in problems[:: round(1 / (options.size or 1))]:
            case = Case(problem)
            if len(jax.make_jaxpr(case.objective)(case.start).eqns) > MOST_OPERATIONS:
                continue
            for solver, outcome in outcomes(case).items():
                seen.setdefault(solver, {})[case.name] = outcome
            print(f"  {case.name}, {case.start.size}: {seen['jaxgd'][case.name]}", flush=True)
            if case.start.size > 256:
                large.append(seen["jaxgd"][case.name]["evaluations"])
    counts = ("runs", "best value", "claimed", "false claims")
    rows = [
        {"solver": solver} | {key: sum(x[key] for x in runs.values()) for key in counts}
        for solver, runs in seen.items()
    ]
    notes = ["A claim is false if it is infeasible, or SciPy can lower it by one part in 10,000."]
    for key, wanted in zip(counts[1:], (True, True, False), strict=True):
        if names := [name for name, x in seen["jaxgd"].items() if x[key] != wanted]:
            notes.append(f"jaxgd, {'not ' * wanted}{key}: {', '.join(names)}")
    if large:
        notes.append(
            f"Above 256 parameters, {statistics.median(large):.1f} times SciPy's evaluations."
        )
    return table(rows, *notes)


@workload("23", "minimize: CUTEst, unconstrained and bounded, beside L-BFGS-B", by_default=False)
def unconstrained(options: Options) -> dict[str, Any]:
    return score(
        lambda x: [*x.unconstrained_minimisation_problems, *x.bounded_minimisation_problems],
        options,
    )


@workload("hock-schittkowski", "minimize: with constraints, beside SLSQP", by_default=False)
def constrained(options: Options) -> dict[str, Any]:
    return score(
        lambda x: [p for p in x.constrained_minimisation_problems if p.name[:2] == "HS"], options
    )
