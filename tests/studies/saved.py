"""The study that is kept in `format-1/`. As a script, it resumes a folder on two devices."""

import sys

import jax
import numpy as np
import optax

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


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    study(checkpoint=sys.argv[1]).save(sys.argv[2])
