"""A new kind of update gets the rest of `train` with no other change."""

import dataclasses

import jax
import numpy as np
import optax
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._core.optax_rule import apply_rule
from tests.train.problems import assert_same_bits, batches_of, regression, squared_error


@dataclasses.dataclass(frozen=True)
class Extragradient:
    """Step by the gradient at the point that a trial step reaches."""

    rule: optax.GradientTransformation

    def __call__(self, old, loss, batch, key):
        def step_from_old(seen):
            return apply_rule(self.rule, old.rule_state, old.params, seen.value, seen.grad, None)

        seen = loss.value_and_grad(old.params, old.state, batch.whole(), key)
        trial, _ = step_from_old(seen)
        params, rule_state = step_from_old(
            loss.value_and_grad(trial, old.state, batch.whole(), key)
        )
        return old._replace(params=params, rule_state=rule_state, state=seen.state), seen


def test_an_update_is_averaged_resumed_and_mapped(monkeypatch, tmp_path):
    monkeypatch.setattr("jaxgd._train.step.choose_update", lambda rule, _: Extragradient(rule))
    x, y = data = regression()
    path = [np.zeros(3)]
    for rows in batches_of(len(y), 32, steps=9):
        trial = path[-1] - 0.1 * x[rows].T @ (x[rows] @ path[-1] - y[rows]) / len(rows)
        path.append(path[-1] - 0.1 * x[rows].T @ (x[rows] @ trial - y[rows]) / len(rows))

    def run(x0, steps=9, **options):
        return jaxgd.train(
            squared_error, x0, data, optax.sgd(0.1), steps=steps, average=True, **options
        )

    unbroken = run(np.zeros(3))
    assert_allclose(unbroken.params, np.mean(path[1:], axis=0))
    run(np.zeros(3), steps=5, checkpoint=tmp_path)
    assert_same_bits(run(np.zeros(3), checkpoint=tmp_path).params, unbroken.params)
    assert_allclose(jax.vmap(run)(np.zeros((1, 3))).params[0], unbroken.params, rtol=1e-5)
