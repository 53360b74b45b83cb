"""Rules, models and meshes that must behave in `train` as they do in a hand-written loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from tests.train.problems import regression, squared_error

DATA = regression(rows=16, dtype=np.float32)
PLATEAU = optax.chain(optax.adam(0.5), optax.contrib.reduce_on_plateau(factor=0.5, patience=1))
MEASURES = {"norm": optax.tree.norm, "mean": optax.measure_with_ema(optax.tree.norm, 0.9)}


@pytest.mark.parametrize(
    "rule",
    [
        optax.MultiSteps(PLATEAU, 2),
        optax.MultiSteps(optax.apply_if_finite(PLATEAU, 1), 3),
        optax.chain(optax.monitor(MEASURES), PLATEAU),
    ],
    ids=["accumulated", "guarded", "monitored"],
)
def test_a_wrapped_rule_takes_the_steps_of_a_plain_loop(rule):
    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(squared_error)(params, DATA)
        updates, state = rule.update(grad, state, params, value=value)
        return optax.apply_updates(params, updates), state

    expected = jnp.zeros(3), rule.init(jnp.zeros(3))
    for _ in range(30):
        expected = step(*expected)
    result = jaxgd.train(squared_error, jnp.zeros(3), DATA, rule, steps=30, sampling="sequential")
    found = result.params, result.rule_state
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_a_monitored_rule_also_minimises():
    rule = optax.chain(optax.monitor(MEASURES), optax.sgd(0.3))
    result = jaxgd.minimize(lambda p: jnp.sum((p - 2) ** 2), np.zeros(2), rule)
    assert result.converged
    assert_allclose(result.params, 2, rtol=1e-5)


def test_a_rule_whose_state_grows_is_refused():
    rule = optax.GradientTransformation(lambda _: None, lambda grad, *_: (grad, grad))
    with pytest.raises(ValueError, match="keep its structure"):
        jaxgd.train(squared_error, jnp.zeros(3), DATA, rule)


def test_the_log_and_the_callback_run_under_the_callers_mesh():
    mesh, placed = jax.make_mesh((1,), ("data",)), []

    def place(*_):
        placed.append(jax.device_put(np.ones(2), jax.P("data")).sharding.mesh)

    with jax.set_mesh(mesh):
        for option in ("log", "callback"):
            jaxgd.train(squared_error, np.zeros(3), DATA, optax.sgd(0.1), **{option: place})
    assert placed == [mesh] * 3


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def model_loss(model, batch):
    return jnp.mean((model(batch[0]).sum(1) - batch[1]) ** 2)


def by_flax(nnx, model, steps):
    optimiser = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
    for _ in range(steps):
        optimiser.update(model, nnx.grad(model_loss)(model, DATA))
    return model


def test_only_the_params_of_an_nnx_model_are_trained(nnx):
    class Scaled(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
            self.scale, self.shift = nnx.Variable(jnp.full(3, 2.0)), jnp.ones(3)

        def __call__(self, x):
            return self.linear(x) * self.scale[...] + self.shift

    trained = jaxgd.train(model_loss, Scaled(), DATA, optax.sgd(0.01), steps=3).params
    expected = by_flax(nnx, Scaled(), 3)
    for a, b in zip(jax.tree.leaves(trained), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("shares", ["layer", "kernel"])
def test_tied_nnx_layers_are_refused_with_a_recipe_that_keeps_them_tied(nnx, shares):
    class Tied(nnx.Module):
        def __init__(self):
            self.a = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
            self.b = self.a if shares == "layer" else nnx.Linear(3, 3, rngs=nnx.Rngs(1))
            self.b.kernel = self.a.kernel

        def __call__(self, x):
            return self.b(jnp.tanh(self.a(x)))

    with pytest.raises(ValueError, match=r"(?s)x0\.a.*x0\.b.*nnx\.split"):
        jaxgd.train(model_loss, Tied(), DATA, optax.sgd(0.01))

    graph, x0 = nnx.split(model := Tied(), nnx.Param)

    def loss(params, batch):
        return model_loss(nnx.merge(graph, params), batch)

    nnx.update(model, jaxgd.train(loss, x0, DATA, optax.sgd(0.01), steps=3).params)
    assert_allclose(model.b.kernel[...], by_flax(nnx, Tied(), 3).a.kernel[...], atol=1e-5)
