"""A scientist's fits against SciPy: through an ODE solver, a large sparse one, and many starts."""

import json
import os
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.optimize
import scipy.sparse

import jaxgd
from benchmarks.harness import Options, Peer, installed, race, table, timed, workload


def fit_ode(contender: str, points: int) -> None:
    """Fit Lotka and Volterra's model twice, and print the times and the answer as JSON."""
    import diffrax

    ts, start = np.linspace(0, 10, points), np.array([1.0, 0.35, 0.45, 0.12])

    def growth(_: Any, y: Any, p: Any, xp: Any = jnp) -> Any:
        return y * xp.stack([p[0] - p[1] * y[1], p[3] * y[0] - p[2]])

    truth = [1.1, 0.4, 0.4, 0.1]
    observed = scipy.integrate.odeint(growth, [10, 5], ts, (truth, np), tfirst=True)
    observed += 0.1 * np.random.default_rng(0).normal(size=observed.shape)

    def residuals(p: jax.Array) -> jax.Array:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(growth),
            diffrax.Tsit5(),
            t0=0.0,
            t1=10.0,
            dt0=0.1,
            y0=jnp.array([10.0, 5.0]),
            args=p,
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(1e-8, 1e-8),
        )
        return (solution.ys - observed).ravel()

    jitted, jacobian = jax.jit(residuals), jax.jit(jax.jacrev(residuals))

    def fit() -> np.ndarray:
        if contender == "jaxgd":
            return jaxgd.least_squares(residuals, start).params
        with jax.enable_x64(True):
            return scipy.optimize.least_squares(jitted, start, jacobian).x

    first, later = timed(fit), timed(fit)
    print(json.dumps([first.seconds, later.seconds, later.answer.tolist()]))


@workload("35", "least_squares through diffrax: the first call in a process, and a later one")
def ode_fit(options: Options) -> dict[str, Any]:
    if not installed("diffrax"):
        return table([], "diffrax is not installed; left out")
    points, runs = options.scaled(40), {"jaxgd": [], "SciPy": []}
    environment = {k: x for k, x in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    for _ in range(min(options.repeats, 5)):
        for name, done in runs.items():
            code = f"from {__name__} import fit_ode; fit_ode({name!r}, {points})"
            output = subprocess.check_output([sys.executable, "-c", code], env=environment)
            done.append(json.loads(output))
    np.testing.assert_allclose(runs["jaxgd"][0][2], runs["SciPy"][0][2], 1e-5)
    ours, theirs = (np.median([x[:2] for x in done], axis=0).tolist() for done in runs.values())
    rows = [
        {
            "contender": "jaxgd",
            "first call": ours[0],
            "later": ours[1],
            "missed": ours[1] > ours[0] / 4,
        },
        {"contender": "SciPy", "first call": theirs[0], "later": theirs[1]},
    ]
    rows[1] |= {"ratio": theirs[0] / ours[0], "target": 0.5}
    return table(rows, "The ratio is of first calls. A later call may take a quarter of the first.")


@workload("36", "least_squares with a sparse Jacobian: 500 peaks, 1,500 parameters")
def sparse_fit(options: Options) -> dict[str, Any]:
    peaks, t = options.scaled(500), np.linspace(-3, 3, 20)
    random = np.random.default_rng(0)
    truth = random.uniform([1, -0.5, 0.6], [3, 0.5, 1.2], (peaks, 3))

    def model(p: Any, xp: Any) -> Any:
        height, centre, width = p.reshape(peaks, 3).T[..., None]
        return height * xp.exp(-(((t - centre) / width) ** 2) / 2)

    y = model(truth, np) + 0.05 * random.normal(size=(peaks, t.size))
    start = np.tile([2.0, 0.0, 1.0], peaks)
    pattern = scipy.sparse.kron(scipy.sparse.eye(peaks), np.ones((t.size, 3)), format="csr")

    def ours() -> float:
        return jaxgd.least_squares(lambda p: model(p, jnp) - y, start).value

    def theirs() -> float:
        fit = scipy.optimize.least_squares(
            lambda p: (model(p, np) - y).ravel(), start, jac_sparsity=pattern
        )
        return 2 * fit.cost

    return race(options, ours, [Peer("SciPy", theirs, 0.5)], lambda a, b: np.isclose(a, b, 1e-6))


@workload("37", "multistart: 200 starts of a sinusoid's fit to 100 points")
def many_starts(options: Options) -> dict[str, Any]:
    count, random = options.scaled(200), np.random.default_rng(0)
    t = np.sort(random.uniform(0, 10, 100))
    y = 2 * np.sin(3.1 * t + 1) + 0.3 * random.normal(size=t.size)
    lower, upper = np.array([0, 0.1, -2 * np.pi]), np.array([5, 6, 2 * np.pi])
    starts = np.vstack([[1.0, 3.0, 1.0], random.uniform(lower, upper, (count - 1, 3))])

    def residuals(p: Any, xp: Any = jnp) -> Any:
        return p[0] * xp.sin(p[1] * t + p[2]) - y

    def ours() -> float:
        settings = {"starts": count, "solver": jaxgd.least_squares, "bounds": (lower, upper)}
        return jaxgd.multistart(residuals, starts[0], **settings).best.value

    def theirs() -> float:
        settings = {"args": (np,), "bounds": (lower, upper)}
        return 2 * min(scipy.optimize.least_squares(residuals, x, **settings).cost for x in starts)

    return race(options, ours, [Peer("SciPy", theirs, 1)], lambda a, b: np.isclose(a, b, 1e-6))
