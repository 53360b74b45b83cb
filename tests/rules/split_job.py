"""Train a model that is split over four devices with each preconditioner. Prints JSON."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd

RULES = {"kl_shampoo": jaxgd.rules.kl_shampoo(40), "soap": jaxgd.rules.soap(0.003)}
rng = np.random.default_rng(0)
START = [np.float32(rng.normal(size=(64, 64)) / 8) for _ in range(2)]
DATA = np.float32(rng.normal(size=(256, 64)))


def loss(layers, rows):
    return jnp.mean((jnp.tanh(rows @ layers[0]) @ layers[1] - rows) ** 2)


def fit(name, x0, **options):
    return jaxgd.train(loss, x0, DATA, RULES[name], steps=40, batch_size=128, **options)


def half_of_a_split_run(name, folder):
    split = jaxgd.shard(START, jax.devices())
    result = fit(name, split, checkpoint=folder, record_every=1, callback=lambda x: x.steps >= 20)
    state = jax.tree.leaves(result.rule_state)
    on_one_device = sum(x.addressable_data(0).size for x in state)
    return {"steps": int(result.steps), "share": on_one_device / sum(x.size for x in state)}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    print(json.dumps({x: half_of_a_split_run(x, Path(sys.argv[1], x)) for x in RULES}))
