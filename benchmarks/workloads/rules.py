"""Gradient evaluations that each step rule needs, beside optax's rules at their best settings."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.harness import table, workload

GAP = 1e-8
RATES = {"learning_rate": 2 ** np.arange(-7, 4.1, 0.5)}
MOMENTA = [0.5, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.96, 0.97, 0.98, 0.99]

# Plain descent is best just under 2 / (largest curvature), so its grid holds such a rate.
PLAIN_RATES = {"learning_rate": 1.98 * 2 ** np.arange(-1, 2, 0.125)}

# Each with the most steps that it may take on the quadratic. The logistic problem gets a quarter.
RULES = {
    "barzilai_borwein": (jaxgd.rules.barzilai_borwein(), 5000),
    "adaptive_descent": (jaxgd.rules.adaptive_descent(), 30_000),
    "restarted_nesterov": ((jaxgd.rules.restarted_nesterov, RATES), 2000),
    "conjugate_gradient": (jaxgd.rules.conjugate_gradient(), 1000),
    "optax.sgd": ((optax.sgd, PLAIN_RATES), 30_000),
    "optax.sgd, momentum": ((optax.sgd, RATES | {"momentum": MOMENTA}), 1500),
    "optax.adam": ((optax.adam, RATES | {"b1": MOMENTA}), 1500),
    "optax.lbfgs": (optax.lbfgs(), 1000),
}


def quadratic(rng):
    """100 unknowns, curvatures from 1e-4 to 1, on axes that no diagonal scaling lines up with."""
    axes = np.linalg.qr(rng.normal(size=(100, 100)))[0]
    hessian, centre = axes * np.geomspace(1e-4, 1, 100) @ axes.T, rng.normal(size=100)
    return lambda x: (x - centre) @ hessian @ (x - centre) / 2, 100, 0.0


def logistic(rng):
    """500 rows of 30 correlated columns, a ridge of 1e-4, and the minimum by Newton's method."""
    X = np.sqrt(0.2) * rng.normal(size=(500, 30)) + np.sqrt(0.8) * rng.normal(size=(500, 1))
    signs = np.sign(X @ rng.normal(size=30) / 2 + rng.logistic(size=500))
    A, w, ridge = X * signs[:, None], np.zeros(30), 1e-4
    for _ in range(30):
        wrong = 1 / (1 + np.exp(A @ w))
        hessian = A.T * (wrong * (1 - wrong)) @ A / 500 + ridge * np.eye(30)
        w -= np.linalg.solve(hessian, ridge * w - A.T @ wrong / 500)

    def loss(w, xp=jnp):
        return xp.logaddexp(0, -A @ w).mean() + ridge * w @ w / 2

    return loss, 30, loss(w, np)


@workload("rules", "step rules: gradient evaluations to a gap of 1e-8, float64", by_default=False)
def evaluations_to_a_gap(options):
    rows = {name: {"rule": name} for name in RULES}
    notes = []
    for problem, share in ((quadratic, 1), (logistic, 0.25)):
        fun, size, minimum = problem(np.random.default_rng(0))
        for name, (entry, most) in RULES.items():
            steps = int(share * most)
            # The best here is the first to reach the gap, so the study's own verdict is not used.
            with warnings.catch_warnings(action="ignore", category=jaxgd.ConvergenceWarning):
                study = jaxgd.compare(
                    fun, np.zeros(size), {name: entry}, steps=steps, record_every=1, progress=False
                )
            costs = study.table(target=minimum + GAP)["evaluations_to_target"]
            costs[[candidate.failures > 0 for candidate in study.candidates]] = np.inf
            best, reached = study.candidates[costs.argmin()], np.isfinite(costs.min())
            rows[name][problem.__name__] = int(costs.min()) if reached else f"over {steps}"
            rows[name][f"{problem.__name__} settings"] = best.settings_text if reached else ""
            notes += [f"{name} on {problem.__name__}: {edge}" for edge in best.edges if reached]
    return table(list(rows.values()), *notes)
