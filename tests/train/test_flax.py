"""A Flax NNX module trains correctly, or is refused with the recipe."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from tests.test_docs import ROOT, code_of
from tests.train.problems import regression

try:
    from flax import nnx
except (ImportError, AttributeError) as error:  # each Flax suits only some releases of JAX
    pytest.skip(f"flax.nnx does not import: {error}", allow_module_level=True)

X, Y = regression(96, dtype=np.float32)
DATA, RULE = (X + 5, Y), optax.adamw(0.05, weight_decay=0.1)


def network(norm=True, dropout=True):
    rngs = nnx.Rngs(0)
    first = [nnx.BatchNorm(3, momentum=0.8, rngs=rngs)] * norm
    return nnx.Sequential(
        *first, *[nnx.Dropout(0.1, rngs=rngs)] * dropout, nnx.Linear(3, 1, rngs=rngs)
    )


def loss(model, batch):
    return jnp.mean((model(batch[0])[:, 0] - batch[1]) ** 2)


@pytest.mark.parametrize(
    "run",
    [
        lambda model: jaxgd.train(loss, model, DATA, RULE),
        lambda model: nnx.jit(lambda m: jaxgd.train(loss, m, DATA, RULE).steps)(model),
        lambda model: jaxgd.compare(loss, model, {"adamw": RULE}, data=DATA, steps=3),
    ],
)
@pytest.mark.parametrize("norm, words", [(True, "batch statistic"), (False, "count in place")])
def test_statistics_or_a_random_stream_in_x0_are_refused_with_the_recipe(run, norm, words):
    with pytest.raises(ValueError, match=rf"(?s){words}.*nnx\.split\(model, nnx\.Param"):
        run(network(norm))


def test_frozen_statistics_are_refused_only_if_the_loss_updates_them():
    model = network()
    options = {"trainable": lambda leaf: leaf.ndim == 2}
    with pytest.raises(ValueError, match="mean in place"):
        jaxgd.train(loss, model, DATA, RULE, **options)
    model.eval()
    assert jaxgd.train(loss, model, DATA, RULE, **options).steps == 3


def test_a_module_whose_dropout_is_seeded_by_the_key_trains_as_it_is():
    def reseeding(model, batch, key):
        nnx.reseed(model, default=key)
        return loss(model, batch)

    result = jaxgd.train(reseeding, network(norm=False), (X, Y), RULE, keyed=True, epochs=40)
    assert_allclose(result.params.layers[-1].kernel[:, 0], [1, 2, 3], rtol=0.3)


def test_the_recipe_matches_flaxs_own_loop(tmp_path):
    model, own = network(), network()
    graph, x0, state = nnx.split(model, nnx.Param, ...)

    def pure_loss(params, batch, *, state):
        model = nnx.merge(graph, params, state, copy=True)
        return loss(model, batch), nnx.state(model, nnx.Not(nnx.Param))

    for epochs in (2, 4):
        options = {"sampling": "sequential", "epochs": epochs, "checkpoint": tmp_path}
        result = jaxgd.train(pure_loss, x0, DATA, RULE, state=state, **options)
    nnx.update(model, result.params, result.state)

    optimizer = nnx.Optimizer(own, RULE, wrt=nnx.Param)
    step = nnx.jit(lambda m, optimizer, batch: optimizer.update(m, nnx.grad(loss)(m, batch)))
    for first in [0, 32, 64] * 4:
        step(own, optimizer, tuple(x[first : first + 32] for x in DATA))
    ours, theirs = (nnx.state(m, nnx.Not(nnx.RngKey)) for m in (model, own))
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-3, atol=1e-5)


def test_the_manuals_recipe_runs():
    blocks, names = code_of(ROOT / "docs/recipes.md"), {}
    exec(blocks[0][1] + dict(blocks)["flax.nnx"], names)
    assert names["result"].train_loss < 0.4
