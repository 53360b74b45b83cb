"""`least_squares` against NIST's certified answers, and many small fits at once."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks import nist_problems
from benchmarks.harness import Options, Peer, installed, race, table, workload

FITS, POINTS = 10_000, 50


@workload(
    "nist-errors", "least_squares: NIST's 54 runs and their standard errors", by_default=False
)
def nist_errors(options: Options) -> dict[str, Any]:
    if options.nist is None:
        return table([], nist_problems.NO_FOLDER)
    rows = []
    for names, model in nist_problems.NONLINEAR_MODELS.items():
        for name in names.split():
            path = options.nist / "nonlinear" / f"{name}.dat"
            x, y, starts, lowest = nist_problems.read_nonlinear(path)
            errors = nist_problems.read_standard_errors(path)[1]
            for number, start in enumerate(starts, 1):
                with warnings.catch_warnings(action="ignore"):
                    fit = jaxgd.least_squares(
                        lambda b, x, y, f=model: f(b, *x) - y, start, args=(x, y)
                    )
                rounding = (100 * np.finfo(float).eps) ** 2 * (y @ y)
                # Terms that can swap places, as in a sum of exponentials, are compared in order.
                ratios = np.sort(fit.standard_errors) / np.sort(errors)
                rows.append(
                    {
                        "run": f"{name} {number}",
                        "status": fit.status.name,
                        "solved": bool(abs(fit.value - lowest) <= 1e-6 * lowest + rounding),
                        "digits of the errors": -np.log10(abs(ratios - 1).max()),
                        "steps": int(fit.steps),
                    }
                )
    return table(rows, f"{sum(row['solved'] for row in rows)} of {len(rows)} solved.")


def decay(p: jax.Array, data: tuple[np.ndarray, jax.Array]) -> jax.Array:
    t, y = data
    return p[0] * jnp.exp(-p[1] * t) + p[2] - y


@workload("24", "least_squares: 10,000 fits of an exponential to 50 points, under vmap")
def many_fits(options: Options) -> dict[str, Any]:
    random = np.random.default_rng(0)
    t, (a, b, c) = np.linspace(0, 4, POINTS), random.uniform(0.5, 2, (3, FITS, 1))
    ys = a * np.exp(-b * t) + c + 0.02 * random.normal(size=(FITS, POINTS))

    def ours(y: jax.Array) -> jax.Array:
        return jaxgd.least_squares(decay, jnp.ones(3), args=((t, y),)).params

    def theirs(y: jax.Array) -> jax.Array:
        import optimistix

        solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
        return optimistix.least_squares(decay, solver, jnp.ones(3), (t, y), throw=False).value

    def mapped(fit: Callable[[jax.Array], jax.Array]) -> Callable[[], np.ndarray]:
        compiled = jax.jit(jax.vmap(fit))
        return lambda: np.asarray(compiled(ys))

    peer = Peer("optimistix", mapped(theirs) if installed("optimistix") else None, 3)
    if peer.run:
        import optimistix  # noqa: F401  so that its first call does not include the import
    with jax.enable_x64(True):
        return race(options, mapped(ours), [peer], lambda a, b: np.allclose(a, b, atol=1e-5))
