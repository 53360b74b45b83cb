"""Write a step rule, race it against six of optax's, and draw the performance profiles."""

from pathlib import Path

import jax.numpy as jnp
import optax
from scipy.stats import loguniform

import jaxgd


def softened(learning_rate, knee, steps):
    """Momentum on tanh(gradient / knee): sign descent far away, gradient descent near a minimum."""
    squash = optax.stateless_with_tree_map(lambda grad, _: jnp.tanh(grad / knee))
    rate = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 20, steps)
    return optax.chain(squash, optax.sgd(rate, momentum=0.9))


space = {"learning_rate": loguniform(1e-4, 0.1), "knee": loguniform(1e-3, 0.1)}
rules = {"softened": (softened, space)} | jaxgd.problems.baselines()
problems = jaxgd.problems.suite("valley", "logistic", "factorisation", "mlp")  # no names: all eight
report = jaxgd.benchmark(rules, problems)
print(report)
(output := Path(__file__).parent.parent / "output").mkdir(exist_ok=True)
jaxgd.plot.profile(report).figure.savefig(output / "new_rule.png")
