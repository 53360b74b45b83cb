"""The study that is kept in `format-1/`. As a script, it resumes a folder on two devices."""

import sys

import jax
import numpy as np
import optax
from scipy import stats

import jaxgd
from tests.studies.problems import CURVATURES, bowl, rates

RULES = {"sgd": (optax.sgd, rates(0.5, 1.5, 1e12)), "heavy": optax.sgd(0.1, momentum=0.5)}
SEEDS = 2


def start(key):
    """It is the same under every JAX, which a random one need not be."""
    seed = int(jax.random.key_data(key)[-1])
    return {"x": CURVATURES + seed, "count": np.arange(2)}


def study(rules=RULES, **changes):
    options = {"fun": lambda p: bowl(p["x"]), "x0": start, "steps": 20, "seeds": SEEDS}
    return jaxgd.compare(rules=rules, **options | {"test_seeds": 6, "runs_at_once": 2} | changes)


def halved(times):
    return optax.sgd(2.0**-times)


def decayed(steps=1000):
    return optax.sgd(optax.linear_schedule(0.5, 0, steps))


def small_study(rules, **changes):
    return jaxgd.compare(bowl, np.ones(3), rules, steps=20, trials=10, runs_at_once=3, **changes)


# `format-1/release-0.2/` has what that release made of these: ten draws, and a decay over 1,000.
DRAWN = {"halved": (halved, {"times": stats.randint(1, 4)})}
DECAYED = {"decayed": decayed}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    study(checkpoint=sys.argv[1]).save(sys.argv[2])
