"""A new kind of update gets the rest of `train` with no other change."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._core.optax_rule import apply_rule
from tests.train.problems import assert_same_bits, batches_of, regression, squared_error


@dataclasses.dataclass(frozen=True)
class Extragradient:
    """Step by the gradient at the point that a trial step reaches."""

    rule: optax.GradientTransformation
    kind = "extragradient"

    def __call__(self, old, loss, batch, key):
        def value_at(params):
            return loss.value(params, old.state, batch.whole(), key).value

        def step_from_old(seen):
            return apply_rule(
                self.rule, old.rule_state, old.params, seen.value, seen.grad, value_at
            )

        seen = loss.value_and_grad(old.params, old.state, batch.whole(), key)
        trial, _ = step_from_old(seen)
        params, rule_state = step_from_old(
            loss.value_and_grad(trial, old.state, batch.whole(), key)
        )
        return old._replace(params=params, rule_state=rule_state, state=seen.state), seen


class ExtragradientRule(optax.GradientTransformationExtraArgs):
    def train_update(self, microbatch):
        if microbatch is not None:
            raise ValueError("an extragradient step takes no microbatch")
        return Extragradient(self)


def test_an_update_is_averaged_resumed_and_mapped(tmp_path):
    rule = ExtragradientRule(*optax.sgd(0.1))
    x, y = data = regression()
    path = [np.zeros(3)]
    for rows in batches_of(len(y), 32, steps=9):
        trial = path[-1] - 0.1 * x[rows].T @ (x[rows] @ path[-1] - y[rows]) / len(rows)
        path.append(path[-1] - 0.1 * x[rows].T @ (x[rows] @ trial - y[rows]) / len(rows))

    def run(x0, steps=9, rule=rule, **options):
        return jaxgd.train(squared_error, x0, data, rule, steps=steps, average=True, **options)

    unbroken = run(np.zeros(3))
    assert_allclose(unbroken.params, np.mean(path[1:], axis=0))
    run(np.zeros(3), steps=5, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="the kind of update"):
        run(np.zeros(3), rule=optax.sgd(0.1), checkpoint=tmp_path)
    assert_same_bits(run(np.zeros(3), checkpoint=tmp_path).params, unbroken.params)
    assert_allclose(jax.vmap(run)(np.zeros((1, 3))).params[0], unbroken.params, rtol=1e-5)
