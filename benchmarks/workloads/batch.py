"""The speed of `minimize`: a long run of small steps, and the fixed cost of a call."""

import functools
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import memory
from benchmarks.harness import Options, Peer, Timed, installed, race, table, timed, workload

RATE = 0.01
STEPS_BY_ROWS = {300: 100_000, 3_000: 100_000, 30_000: 10_000}


def cost(theta: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((X @ theta - y) ** 2) / 2


@workload("6", "minimize: gradient steps on least squares with 2 columns, at three sizes")
def gradient_steps(options: Options) -> dict[str, Any]:
    rows, notes = [], {}
    for size, steps in STEPS_BY_ROWS.items():
        outcome = _race_descent(options, size, steps)
        rows += [{"rows": size, "steps": steps} | row for row in outcome["rows"]]
        notes |= dict.fromkeys(outcome["notes"])
    return table(rows, *notes)


def _race_descent(options: Options, size: int, steps: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    x = random.uniform(-5, 5, size)
    X, y = np.column_stack([np.ones_like(x), x]), x + 3 + random.normal(size=x.size)

    def ours() -> Any:
        rule = optax.sgd(RATE)
        return jaxgd.minimize(cost, np.zeros(2), rule, args=(X, y), max_steps=steps, tol=0).params

    def with_numpy() -> Any:
        theta = np.zeros(2)
        for _ in range(steps):
            theta -= RATE / len(y) * ((X @ theta - y) @ X)
        return theta

    peers = [
        Peer(name, _compiled(solve, X, y, steps) if installed(name.lower()) else None, target=1.0)
        for name, solve in (("optimistix", _optimistix), ("JAXopt", _jaxopt))
    ]
    peers.append(Peer("NumPy", with_numpy))
    return race(options, ours, peers, lambda a, b: np.allclose(a, b, rtol=1e-10))


def _compiled(
    solve: Callable[..., Any], X: np.ndarray, y: np.ndarray, steps: int
) -> Callable[[], np.ndarray]:
    with jax.enable_x64(True):
        inputs = jnp.zeros(2), jnp.asarray(X), jnp.asarray(y)
    compiled = jax.jit(functools.partial(solve, steps=steps))

    def run() -> Any:
        with jax.enable_x64(True):
            theta, taken = compiled(*inputs)
        assert int(np.asarray(taken)) == steps
        return np.asarray(theta)

    return run


def _optimistix(
    start: jax.Array, X: jax.Array, y: jax.Array, steps: int
) -> tuple[jax.Array, jax.Array]:
    import optimistix

    solver = optimistix.GradientDescent(RATE, rtol=0, atol=0)
    solution = optimistix.minimise(
        lambda theta, data: cost(theta, *data), solver, start, (X, y), max_steps=steps, throw=False
    )
    return solution.value, solution.stats["num_steps"]


def _jaxopt(
    start: jax.Array, X: jax.Array, y: jax.Array, steps: int
) -> tuple[jax.Array, jax.Array]:
    with warnings.catch_warnings(action="ignore"):  # it announces that it is not maintained
        import jaxopt

    solver = jaxopt.GradientDescent(cost, stepsize=RATE, maxiter=steps, tol=-1, acceleration=False)
    params, state = solver.run(start, X, y)
    return params, state.iter_num


FIRST_CALL = """
import time, jax, jax.numpy as jnp, {package}
jax.config.update("jax_enable_x64", True)
start, valley = jnp.array([-1.2, 1]), lambda p, *_: 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2
before = time.perf_counter()
print(*{call}.tolist(), time.perf_counter() - before)
"""


@workload("21", "minimize: the first call of a fresh process, on Rosenbrock's function")
def first_call(options: Options) -> dict[str, Any]:
    def in_a_fresh_process(package: str, call: str) -> Callable[[], Timed]:
        def run() -> Timed:
            script = FIRST_CALL.format(package=package, call=call)
            *answer, seconds = map(
                float, subprocess.check_output([sys.executable, "-c", script]).split()
            )
            return Timed(answer, seconds)

        return run

    ours = in_a_fresh_process("jaxgd", "jaxgd.minimize(valley, start).params")
    bfgs = "optimistix.minimise(valley, optimistix.BFGS(1e-10, 1e-10), start).value"
    theirs = in_a_fresh_process("optimistix", bfgs) if installed("optimistix") else None
    return race(options, ours, [Peer("optimistix", theirs, 0.4)], np.allclose)


@workload("22", "minimize: extended Rosenbrock, 1,000,000 parameters")
def large_problem(options: Options) -> dict[str, Any]:
    def valleys(x: jax.Array) -> jax.Array:
        return jnp.sum(100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2)

    call = timed(jaxgd.minimize, valleys, np.tile([-1.2, 1], 500_000))
    result, seconds = call.answer, call.seconds
    assert result.converged and np.allclose(result.params, 1)
    return table(
        [{"steps": int(result.steps), "evaluations": int(result.evaluations), "seconds": seconds}]
    )


@workload("repeat-call", "minimize: a toy problem again, with a fresh lambda and a fresh rule")
def repeat_call(options: Options) -> dict[str, Any]:
    compilations: list[str] = []

    def listen(event: str, *_: Any, **__: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compilations.append(event)

    def seconds(rule: Callable[[], Any], **settings: Any) -> float:
        return timed(
            lambda: jaxgd.minimize(lambda p: jnp.sum((p - 3) ** 2), np.zeros(2), rule(), **settings)
        ).seconds

    calls: dict[str, tuple[Callable[[], Any], dict[str, Any]]] = {
        "optax.adam(0.1)": (lambda: optax.adam(0.1), {}),
        "the default method": (lambda: None, {}),
        "adam, 100 steps": (lambda: optax.adam(0.1), {"tol": 0, "max_steps": 100}),
        "adam, 10,000 steps": (lambda: optax.adam(0.1), {"tol": 0, "max_steps": 10_000}),
    }
    jax.monitoring.register_event_duration_secs_listener(listen)
    rows = []
    for name, (rule, settings) in calls.items():
        first = seconds(rule, **settings)
        compilations.clear()
        again = statistics.median(seconds(rule, **settings) for _ in range(5 * options.repeats))
        row = {"call": name, "ms": 1e3 * again, "first call": first}
        rows.append(row | {"compilations after the first": len(compilations)})
    jax.monitoring.unregister_event_duration_listener(listen)
    rows[0] |= {"ratio": 15 / rows[0]["ms"], "target": 1.0}

    before = memory.footprint()
    for _ in range(1000):
        seconds(calls["optax.adam(0.1)"][0])
    grown, arrays = memory.footprint() - before
    leak = f"1,000 more calls added {grown / 1e6:.1f} MB of memory and {arrays} live arrays."
    return table(rows, "The ratio is 15 ms over the time taken.", leak)
