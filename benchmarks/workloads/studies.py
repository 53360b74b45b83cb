"""A sweep beside the `vmap` and the loop that a user would write; the suite's baselines."""

import decimal
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.harness import Peer, race, table, workload

STEPS, SEEDS = 500, 4


@workload("13", "sweep: 64 rates x 4 seeds of Adam, logistic 2,000 x 20, 500 steps")
def sweep_of_adam(options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 20))
    y = rng.random(2000) < 1 / (1 + np.exp(-X @ rng.normal(size=20)))
    X, y = jnp.asarray(X, jnp.float32), jnp.asarray(y, jnp.float32)
    rates = np.geomspace(1e-4, 3, 64)

    def loss(w, X, y):
        return optax.sigmoid_binary_cross_entropy(X @ w, y).mean()

    def start(key):
        return 0.1 * jax.random.normal(key, (20,))

    def ours():
        grid = {"learning_rate": rates}
        study = jaxgd.sweep(loss, start, optax.adam, grid, args=(X, y), steps=STEPS, seeds=SEEDS)
        return study.table()["value"]

    def scan(rate, seed, X, y):
        rule, w = optax.adam(rate), start(jax.random.key(seed))

        def step(carry, _):
            w, state = carry
            value, grad = jax.value_and_grad(loss)(w, X, y)
            updates, state = rule.update(grad, state)
            return (optax.apply_updates(w, updates), state), value

        (w, _), curve = jax.lax.scan(step, (w, rule.init(w)), length=STEPS)
        return jnp.append(curve, loss(w, X, y))

    cells = np.repeat(rates, SEEDS).astype(np.float32), np.tile(np.arange(SEEDS), len(rates))
    mapped, alone = jax.jit(jax.vmap(scan, (0, 0, None, None))), jax.jit(scan)
    # With no use for the curves, XLA never computes the loss: about half of the work of a step.
    ends_only = jax.jit(lambda *inputs: mapped(*inputs)[:, -1])

    def loop():
        return np.array([alone(*cell, X, y) for cell in zip(*cells, strict=True)])[:, -1]

    def agree(ours, theirs):
        # The highest rates never settle, so rounding decides where they end.
        return np.allclose(ours[cells[0] < 0.3], theirs[cells[0] < 0.3], rtol=1e-3)

    peers = [
        Peer("vmap of an optax scan", lambda: np.asarray(mapped(*cells, X, y))[:, -1], 0.9),
        Peer("the same, keeping no curves", lambda: np.asarray(ends_only(*cells, X, y))),
        Peer("loop of optax scans", loop),
    ]
    return race(options, ours, peers, agree)


@workload("baselines", "tune the baselines on the suite, set its targets, and score them", False)
def baselines(options):
    rules, problems = jaxgd.problems.baselines(), jaxgd.problems.suite()
    began = time.perf_counter()
    # A checkpoint does not depend on the targets, so the second race reuses the tuning runs.
    with tempfile.TemporaryDirectory() as folder:
        # No loss is negative, and settings that never reach a target are ranked by where they end.
        endless = [problem.replace(target=-1) for problem in problems]
        tuned = jaxgd.benchmark(rules, endless, checkpoint=folder)
        seconds = time.perf_counter() - began
        ends = {name: _final_values(study) for name, study in tuned.studies.items()}
        targets = {name: _rounded_up(np.median(list(x.values()))) for name, x in ends.items()}
        raced = [problem.replace(target=targets[problem.name]) for problem in problems]
        report = jaxgd.benchmark(rules, raced, checkpoint=folder)
    rows = [
        {"problem": x.name, "new target": f"{targets[x.name]:g}", "in the suite": f"{x.target:g}"}
        | ends[x.name]
        for x in problems
    ]
    by_seconds = ", ".join(f"{name} {area:.2f}" for name, area in report.areas("seconds").items())
    return table(
        rows,
        *str(report).splitlines(),
        f"Scores by seconds: {by_seconds}.",
        f"Tuning and testing took {seconds / len(rules):.0f} s a rule.",
    )


def _final_values(study):
    scores = study.tests.items()
    return {name: float(np.median([run.score(None) for run in x.runs])) for name, x in scores}


def _rounded_up(value):
    return float(decimal.Context(3, decimal.ROUND_CEILING).create_decimal(float(value)))
