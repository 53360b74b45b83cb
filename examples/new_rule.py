"""Write a step rule, tune it beside four of optax's, and draw the race."""

from pathlib import Path

import jax
import numpy as np
import optax

import jaxgd


def softened(learning_rate, knee=0.1):
    """Momentum on tanh(gradient / knee): sign descent far away, gradient descent near a minimum."""
    squash = optax.stateless_with_tree_map(lambda grad, _: jax.numpy.tanh(grad / knee))
    return optax.chain(squash, optax.sgd(learning_rate, momentum=0.9))


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


rates = {"learning_rate": np.geomspace(1e-6, 10, 22)}
rules = {make.__name__: (make, rates) for make in (softened, optax.sgd, optax.adam, optax.rmsprop)}
rules["lbfgs"] = optax.lbfgs()
study = jaxgd.compare(rosenbrock, lambda key: jax.random.normal(key, 3), rules, steps=500, seeds=9)
print(study)
(output := Path(__file__).parent.parent / "output").mkdir(exist_ok=True)
jaxgd.plot.study(study, "evaluations").figure.savefig(output / "new_rule.png")
