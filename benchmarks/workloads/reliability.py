"""How often `minimize` finds the minimum with its defaults, and whether its claims are true."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgd
from benchmarks import nist_problems
from benchmarks.classical_problems import PROBLEMS
from benchmarks.harness import Options, installed, table, workload


@dataclasses.dataclass(frozen=True)
class Case:
    """`objective(x, *args)` from `start`. It is solved within `rtol` of one of `minima`."""

    name: str
    objective: Callable[..., Any]
    args: tuple[Any, ...]
    start: np.ndarray
    minima: tuple[float, ...]
    rtol: float
    data_size: float  # the sum of squares that sets the rounding error of a perfect fit

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        with jax.enable_x64(True):
            value, grad = _value_and_grad(self.objective, np.asarray(x, float), *self.args)
        return float(value), np.array(grad)


@jax.jit(static_argnums=0)
def _value_and_grad(objective: Callable[..., Any], x: Any, *args: Any) -> Any:
    return jax.value_and_grad(objective)(x, *args)


Solver = Callable[[Case], tuple[np.ndarray, bool]]


def with_jaxgd(dtype: Any) -> Solver:
    def solve(case: Case) -> tuple[np.ndarray, bool]:
        with np.errstate(over="ignore"):
            args = tuple(np.asarray(x, dtype) for x in case.args)
        try:
            result = jaxgd.minimize(case.objective, case.start.astype(dtype), args=args)
        except ValueError:  # the value at the start overflows
            return case.start, False
        return result.params, result.converged

    return solve


def with_scipy(method: str, **options: Any) -> Solver:
    def solve(case: Case) -> tuple[np.ndarray, bool]:
        result = scipy.optimize.minimize(
            case.value_and_grad, case.start, jac=True, method=method, options=options
        )
        return result.x, bool(result.success)

    return solve


def with_optimistix(case: Case) -> tuple[np.ndarray, bool]:
    import optimistix

    with jax.enable_x64(True):
        solution = optimistix.minimise(
            _TakesArgs(case.objective),
            optimistix.BFGS(rtol=1e-10, atol=1e-10),
            jnp.asarray(case.start),
            tuple(map(jnp.asarray, case.args)),
            max_steps=10_000,
            throw=False,
        )
        return np.array(solution.value), bool(solution.result == optimistix.RESULTS.successful)


@dataclasses.dataclass(frozen=True)
class _TakesArgs:
    objective: Callable[..., Any]

    def __call__(self, x: Any, args: tuple[Any, ...]) -> Any:
        return self.objective(x, *args)


def judge(case: Case, x: np.ndarray, claimed: bool, eps: float) -> tuple[bool, bool]:
    """Whether the case is solved, and whether success was claimed where SciPy can go lower."""
    value, floor = case.value_and_grad(x)[0], (100 * eps) ** 2 * case.data_size
    rtol = max(case.rtol, 1000 * eps)
    solved = any(abs(value - known) <= rtol * known + floor for known in case.minima)
    if not claimed or solved:
        return solved, False
    polish = with_scipy("BFGS" if x.size < 100 else "CG", gtol=0, maxiter=2000)
    lower = case.value_and_grad(polish(dataclasses.replace(case, start=x.astype(float)))[0])[0]
    return False, not lower >= value * (1 - 1e-4) - floor


def score(cases: list[Case]) -> dict[str, Any]:
    solvers = {
        "jaxgd": with_jaxgd(np.float64),
        "jaxgd, float32": with_jaxgd(np.float32),
        "SciPy L-BFGS-B": with_scipy("L-BFGS-B"),
        "SciPy BFGS": with_scipy("BFGS"),
        "SciPy BFGS, gtol=1e-12": with_scipy("BFGS", gtol=1e-12),
    }
    notes = []
    if installed("optimistix"):
        solvers["optimistix BFGS, 1e-10"] = with_optimistix
    else:
        notes.append("optimistix is not installed; left out")
    rows = []
    for name, solve in solvers.items():
        eps = float(np.finfo(np.float32 if "float32" in name else np.float64).eps)
        outcomes = []
        for case in cases:
            with warnings.catch_warnings(action="ignore"):
                x, claimed = solve(case)
                outcomes.append((claimed, *judge(case, x, claimed, eps)))
        claimed, solved, false = np.array(outcomes).T
        rows.append(
            {
                "solver": name,
                "runs": len(cases),
                "solved": int(solved.sum()),
                "of those, claimed": int((solved & claimed).sum()),
                "claimed elsewhere": int((~solved & claimed).sum()),
                "false claims": int(false.sum()),
            }
        )
        if name.startswith("jaxgd"):
            # SciPy cannot lower a claim on a shelf, so every claim elsewhere is named.
            for verb, chosen in (
                ("did not solve", ~solved),
                ("claimed elsewhere", ~solved & claimed),
            ):
                if names := [case.name for case in itertools.compress(cases, chosen)]:
                    notes.append(f"{name} {verb}: {', '.join(names)}")
    return table(rows, "A claim is false if SciPy lowers the value by one part in 10,000.", *notes)


@workload("classical", "minimize: classical problems, far starts and other units", by_default=False)
def classical(options: Options) -> dict[str, Any]:
    return score([case for case in classical_cases() if case.start.size <= 100])


def classical_cases() -> Iterator[Case]:
    """Each problem from its start, from ten times that, and twice in random units."""
    random = np.random.default_rng(0)
    for name, problem in PROBLEMS.items():

        def objective(x: Any, units: Any, factor: Any, problem: Any = problem) -> Any:
            return factor * problem.objective(x / units)

        with jax.enable_x64(True):
            size = max(100.0, float(problem.objective(problem.start)))
        ones = np.ones_like(problem.start)
        variants = {"": (1, ones, 1.0), " from 10 x0": (10, ones, 1.0)}
        for factor in (1e-8, 1e8):
            variants[f" times {factor:g}"] = (1, 10 ** random.uniform(-4, 4, ones.size), factor)
        for label, (far, units, factor) in variants.items():
            start, minima = far * units * problem.start, tuple(factor * m for m in problem.minima)
            args = (units, np.float64(factor))
            yield Case(name + label, objective, args, start, minima, 1e-5, size * factor)


@workload("nist-nonlinear", "minimize: NIST's 54 nonlinear regressions", by_default=False)
def nist_nonlinear(options: Options) -> dict[str, Any]:
    if options.nist is None:
        return table([], nist_problems.NO_FOLDER)
    return score(list(nist_cases(options.nist / "nonlinear")))


def nist_cases(folder: Path) -> Iterator[Case]:
    for names, model in nist_problems.NONLINEAR_MODELS.items():

        def objective(b: Any, x: Any, y: Any, model: Any = model) -> Any:
            return jnp.sum((y - model(b, *x)) ** 2)

        for name in names.split():
            x, y, starts, certified = nist_problems.read_nonlinear(folder / f"{name}.dat")
            for number, start in enumerate(starts, 1):
                yield Case(f"{name} {number}", objective, (x, y), start, (certified,), 1e-6, y @ y)
