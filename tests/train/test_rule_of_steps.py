"""`rule` as a function of `steps`, which gets the run's length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
DATA = X, X @ np.float32([1, 2, 3])
BATCHES = [(X[i : i + 8], DATA[1][i : i + 8]) for i in range(0, 40, 8)]


def loss(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def decaying(steps, rate=0.1):
    return optax.sgd(optax.linear_schedule(rate, 0.0, steps))


def by_hand(rates):
    w = np.zeros(3)
    for step, rate in enumerate(rates):
        x, y = BATCHES[step % 5]
        w -= rate * 2 * x.T @ (x @ w - y) / 8
    return w


def schedule(steps):
    return 0.1 * (1 - np.arange(steps) / steps)


class Loader:
    def __init__(self, length=5):
        self.length = length

    def __iter__(self):
        return iter(BATCHES)

    def __len__(self):
        return self.length


def train(data=DATA, rule=decaying, **options):
    return jaxgd.train(
        loss, jnp.zeros(3), data, rule, batch_size=8, sampling="sequential", **options
    )


@pytest.mark.parametrize("budget", [{"epochs": 2}, {"steps": 10}])
@pytest.mark.parametrize("data", [DATA, jaxgd.rows(list(zip(*DATA, strict=True))), Loader()])
def test_the_rule_gets_the_length_of_the_run(data, budget):
    np.testing.assert_allclose(train(data, **budget).params, by_hand(schedule(10)), rtol=1e-5)


def test_the_rule_gets_the_length_under_a_transformation():
    def run(rate):
        return train(rule=functools.partial(decaying, rate=rate), epochs=2).params

    expected = [by_hand(schedule(10)), by_hand(schedule(10) / 2)]
    np.testing.assert_allclose(jax.vmap(run)(jnp.array([0.1, 0.05])), expected, rtol=1e-5)


def test_steps_that_the_caller_has_set_are_kept():
    result = train(iter(BATCHES), functools.partial(decaying, steps=10))
    np.testing.assert_allclose(result.params, by_hand(schedule(10)[:5]), rtol=1e-5)


def test_a_wrong_len_is_reported():
    with pytest.warns(
        jaxgd.ConvergenceWarning, match="made for 10 steps, from len.data., but the run took 5"
    ):
        train(Loader(length=10))


def test_more_epochs_change_the_schedule_and_so_need_force(tmp_path):
    train(epochs=2, checkpoint=tmp_path)
    assert train(epochs=2, checkpoint=tmp_path).steps == 10
    with pytest.raises(ValueError, match="made from the run's length"):
        train(epochs=4, checkpoint=tmp_path)
    longer = train(epochs=4, checkpoint=tmp_path, resume="force")
    expected = by_hand([*schedule(10), *schedule(20)[10:]])
    np.testing.assert_allclose(longer.params, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (batch for batch in BATCHES)}, "no len. Give steps"),
        ({"data": Loader(), "drop_last": True}, "drop_last leaves out. Give steps"),
        ({"rule": optax.adam}, "call it first"),
        ({"rule": lambda n: decaying(n)}, "a parameter named steps"),
        ({"rule": lambda steps, rate: decaying(steps, rate)}, "'rate'.*functools.partial"),
        ({"rule": lambda steps: 0.1}, "must return an optax GradientTransformation, got 0.1"),
        ({"rule_state": decaying(5).init(jnp.zeros(3))}, "schedule would end too soon"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**options)
