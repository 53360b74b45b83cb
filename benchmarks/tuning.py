"""Tune AdamW, Muon and SOAP on `problems.realistic()`, and print AdamW's losses: the targets.

The best settings go to `tuned.json`, beside this file, from where workload 31 reads them.
"""

import argparse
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
OVERFITS = "diabetes"  # its runs are scored at their best validation loss, and not at their last


def cosine(peak, steps):
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, max(1, steps // 20), max(2, steps))
    return lambda step: peak * shape(step + 1)


def adamw(learning_rate, momentum, forgetting, weight_decay, steps):
    rate = cosine(learning_rate, steps)
    return optax.adamw(rate, momentum, 1 - forgetting, weight_decay=weight_decay)


def soap(learning_rate, weight_decay, steps):
    return jaxgd.rules.soap(cosine(learning_rate, steps), weight_decay=weight_decay)


def muon(learning_rate, weight_decay, steps):
    make, _ = jaxgd.problems.baselines()["muon"]
    return make(learning_rate, 0.9, weight_decay, steps)


class Baseline(NamedTuple):
    make: Callable
    space: dict
    trials: int
    share_of_budget: float  # the length of its trials


_SPACE = {"learning_rate": loguniform(2e-3, 0.2), "weight_decay": loguniform(1e-3, 1)}
_MOMENTS = {"momentum": uniform(0.8, 0.18), "forgetting": loguniform(1e-3, 0.05)}
BASELINES = {
    "AdamW": Baseline(adamw, _SPACE | _MOMENTS, 20, 1),
    "Muon": Baseline(muon, _SPACE, 8, 0.5),
    "SOAP": Baseline(soap, _SPACE, 8, 0.5),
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


def tune(problem, baseline):
    """The best settings, and the loss that they reach on other seeds, rounded up."""
    steps = round(baseline.share_of_budget * problem.budget)
    tried = sweep(problem, baseline.make, baseline.space, steps, trials=baseline.trials)
    best, _ = min(tried, key=lambda pair: pair[1])
    best = {name: float(f"{value:.3g}") for name, value in best.items()}
    ((_, loss),) = sweep(problem, baseline.make, best, steps, seeds=TEST_SEEDS)
    rounded = float(decimal.Context(4, decimal.ROUND_CEILING).create_decimal(loss))
    return {"settings": best, "steps": steps, "loss": rounded}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--rules", nargs="+", choices=BASELINES, default=list(BASELINES))
    given = parser.parse_args()
    for problem in jaxgd.problems.realistic(*given.problems):
        for name in given.rules:
            found = tune(problem, BASELINES[name])
            print(problem.name, name, found, flush=True)
            tuned = json.loads(TUNED.read_text())
            tuned.setdefault(problem.name, {})[name] = found
            TUNED.write_text(json.dumps(tuned, indent=1) + "\n")


if __name__ == "__main__":
    main()
