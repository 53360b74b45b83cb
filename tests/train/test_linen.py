import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from tests.train.problems import regression

try:
    import flax.linen as nn
except (ImportError, AttributeError) as error:  # each Flax suits only some releases of JAX
    pytest.skip(f"flax.linen does not import: {error}", allow_module_level=True)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, momentum=0.8)(x)
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=False)(x))[:, 0]


def test_batch_norm_and_dropout_match_a_plain_loop_through_a_resume_and_a_restore(tmp_path):
    def loss(params, batch, key, state):
        options = {"rngs": {"dropout": key}, "mutable": "batch_stats"}
        y, state = Network().apply({"params": params, **state}, batch[0], **options)
        return jnp.mean((y - batch[1]) ** 2), state

    @jax.jit
    def step(params, state, rule_state, batch, key):
        grad, state = jax.grad(loss, has_aux=True)(params, batch, key, state)
        updates, rule_state = rule.update(grad, rule_state)
        return optax.apply_updates(params, updates), state, rule_state

    data, rule, root = regression(96, dtype=np.float32), optax.adam(0.05), jax.random.key(0)
    state = Network().init(root, data[0])
    x0 = state.pop("params")
    for epochs in (2, 4):
        options = {"sampling": "sequential", "epochs": epochs, "checkpoint": tmp_path}
        jaxgd.train(loss, x0, data, rule, keyed=True, state=state, **options)
    ours = jaxgd.restore(tmp_path, x0, state=state)

    own = x0, state, rule.init(x0)
    for number, first in enumerate([0, 32, 64] * 4):
        own = step(*own, [x[first : first + 32] for x in data], jax.random.fold_in(root, number))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-3, 1e-5), (ours.params, ours.state), own[:2])
