"""Tune AdamW on `problems.realistic()` to set the targets, and race other rules to them.

For Muon, SOAP and untuned KL-Shampoo it finds the shortest run that reaches each target. All of it
goes to `tuned.json`, beside this file, and workload 31 times those runs.
"""

import argparse
import bisect
import decimal
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
from scipy.stats import loguniform, uniform

import jaxgd

TUNED = Path(__file__).with_name("tuned.json")
TEST_SEEDS = (1, 2, 3)  # settings are tried on seed 0
SHARES = (0.3, 0.35, 0.4, 0.5, 0.6, 0.75, 1)  # of the budget: the lengths that a run may have
OVERFITS = "diabetes"  # its runs are scored at their best validation loss, and not at their last


def cosine(peak, steps):
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, max(1, steps // 20), max(2, steps))
    return lambda step: peak * shape(step + 1)


def adamw(learning_rate, momentum, forgetting, weight_decay, steps):
    rate = cosine(learning_rate, steps)
    return optax.adamw(rate, momentum, 1 - forgetting, weight_decay=weight_decay)


def soap(learning_rate, weight_decay, steps):
    return jaxgd.rules.soap(cosine(learning_rate, steps), 0.9, weight_decay=weight_decay)


def muon(learning_rate, weight_decay, steps):
    make, _ = jaxgd.problems.baselines()["muon"]
    return make(learning_rate, 0.9, weight_decay, steps)


class Baseline(NamedTuple):
    make: Callable
    space: dict
    trials: int


_SPACE = {"learning_rate": loguniform(2e-3, 0.2), "weight_decay": loguniform(1e-3, 1)}
_MOMENTS = {"momentum": uniform(0.8, 0.18), "forgetting": loguniform(1e-3, 0.05)}
BASELINES = {
    "AdamW": Baseline(adamw, _SPACE | _MOMENTS, 20),
    "Muon": Baseline(muon, _SPACE, 6),
    "SOAP": Baseline(soap, _SPACE, 6),
    "kl_shampoo": Baseline(jaxgd.rules.kl_shampoo, {"rate": 1.0}, 1),
}


def score(problem, result):
    """A run's validation loss: the last, or on the problem that overfits the lowest."""
    curve = np.asarray(result.history.validation)
    return float(np.nanmin(curve) if problem.name == OVERFITS else curve[-1])


def sweep(problem, make, settings, steps, **options):
    """Each setting that was tried, with the median of its scores."""
    scoring = {} if problem.name == OVERFITS else {"validate_every": steps}
    options = problem.options | scoring | {"data": problem.data, "test_seeds": 0} | options
    study = jaxgd.sweep(problem.objective, problem.start, make, settings, steps=steps, **options)
    return [
        (x.settings, float(np.median([score(problem, run.result) for run in x.runs])))
        for x in study.candidates
        if not x.failures
    ]


def best_settings(problem, baseline, steps):
    if baseline.trials == 1:
        return baseline.space
    space = baseline.space
    if problem.name == OVERFITS:  # where a run that crawls finds the best point
        space = space | {"learning_rate": loguniform(1e-5, 1e-2)}
    tried = sweep(problem, baseline.make, space, steps, trials=baseline.trials)
    best, _ = min(tried, key=lambda pair: pair[1])
    return {name: float(f"{value:.3g}") for name, value in best.items()}


def loss_on_test_seeds(problem, baseline, settings, steps):
    """The median, rounded up to four digits."""
    runs = sweep(problem, baseline.make, settings, steps, seeds=TEST_SEEDS)
    loss = runs[0][1] if runs else np.inf
    return float(decimal.Context(4, decimal.ROUND_CEILING).create_decimal(loss))


def tune(problem, baseline):
    """The best settings for the whole budget, and the loss that they reach on other seeds."""
    settings = best_settings(problem, baseline, problem.budget)
    loss = loss_on_test_seeds(problem, baseline, settings, problem.budget)
    return {"settings": settings, "steps": problem.budget, "loss": loss}


def shortest_run(problem, baseline):
    """The best settings for half of the budget, and the fewest steps that reach the target."""
    settings = best_settings(problem, baseline, problem.budget // 2)
    losses = {}

    def falls_short(share):
        steps = round(share * problem.budget)
        losses[steps] = loss_on_test_seeds(problem, baseline, settings, steps)
        return losses[steps] > problem.target

    # Bisection, which starts at a half. If no length is enough, it ends at the whole budget.
    index = bisect.bisect_left(SHARES, True, key=lambda share: not falls_short(share))
    steps = round(SHARES[min(index, len(SHARES) - 1)] * problem.budget)
    return {"settings": settings, "steps": steps, "loss": losses[steps], "by steps": losses}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--rules", nargs="+", choices=BASELINES, default=list(BASELINES))
    given = parser.parse_args()
    for problem in jaxgd.problems.realistic(*given.problems):
        for name in given.rules:
            is_raced = name != "AdamW" and problem.name != OVERFITS
            found = (shortest_run if is_raced else tune)(problem, BASELINES[name])
            print(problem.name, name, found, flush=True)
            tuned = json.loads(TUNED.read_text())
            tuned.setdefault(problem.name, {})[name] = found
            TUNED.write_text(json.dumps(tuned, indent=1) + "\n")


if __name__ == "__main__":
    main()
