"""A small network, split over simulated devices or real processes. Prints its results as JSON."""

import dataclasses
import json
import os
import signal
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import scipy.sparse
from jax.sharding import AxisType, NamedSharding

import jaxgd
from tests.train import job
from tests.train.problems import regression

DATA, HELD_OUT = regression(72, 64), regression(24, 64, seed=1)
_rng = np.random.default_rng(2)
X0 = {
    "frozen": _rng.normal(size=(64, 64)) / 8,
    "up": _rng.normal(size=(64, 128)) / 8,
    "down": _rng.normal(size=(128, 32)) / 8,
    "out": np.full(32, 0.1),
}
TENSOR_PARALLEL = {"frozen": (), "up": (None, "model"), "down": ("model",), "out": ()}


def error(p, batch, **where):
    hidden = jnp.tanh(batch[0] @ p["frozen"] @ p["up"])
    return jnp.dot(hidden, p["down"], **where) @ p["out"] - batch[1] / 300


def loss(p, batch, state, **where):
    return jnp.mean(error(p, batch, **where) ** 2), 0.9 * state + batch[1].mean()


def score(p, batch, state, **where):
    errors = error(p, batch, **where)
    return jnp.mean(errors**2), {"mae": jnp.mean(abs(errors))}


def fit(x0, data=DATA, loss=loss, score=score, **options):
    """A run with every option that holds or moves a copy of the model."""
    options = {"steps": 12, "sampling": "sequential", "validation": HELD_OUT, **options}
    options.setdefault("log", lambda step, scalars: None)
    return jaxgd.train(
        loss,
        x0,
        data,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.003)),
        batch_size=8,
        microbatch=4,
        state=0.0,
        trainable={name: name != "frozen" for name in X0},
        average=0.8,
        validation_loss=score,
        validate_every=4,
        patience=9,
        **options,
    )


@jax.enable_x64(True)
def numbers(result):
    sums = jax.jit(lambda tree: [jnp.sin(1e3 * x).sum() for x in jax.tree.leaves(tree)])
    history = result.history
    found = sums(result.params), result.state, history.value, history.validation_metrics["mae"]
    return np.hstack([np.asarray(x) for x in jax.tree.leaves(found)]).tolist()


def keeps_shardings(x0, result):
    adam = result.rule_state[1][0]
    trees = result.params, result.last_params, adam.mu, adam.nu
    return all(
        x.sharding == x0[name].sharding
        for tree in trees
        for name, x in tree.items()
        if x is not None
    )


class Loader:
    """Each process gives its own rows of each batch, and can say where it is."""

    def __init__(self, mesh):
        self.rows, self.next = NamedSharding(mesh, jax.P(mesh.axis_names[0])), 0

    def get_state(self):
        return {"next": self.next, "process": jax.process_index()}

    def set_state(self, state):
        assert state["process"] == jax.process_index()
        self.next = state["next"]

    def __iter__(self):
        return self

    def __next__(self):
        first, self.next = self.next % 9 * 8, self.next + 1
        return tuple(joined(self.rows, x[first : first + 8]) for x in DATA)


@jax.enable_x64(True)
def joined(sharding, whole):
    own = np.split(whole, jax.process_count())[jax.process_index()]
    return jax.make_array_from_process_local_data(sharding, own)


def other_inputs(x0):
    """Sparse rows, and no rows at all."""
    rows = scipy.sparse.csr_array(DATA[0] * (DATA[0] > 1)), DATA[1]
    plain = lambda p, batch: jnp.mean(error(p, batch) ** 2)  # noqa: E731
    drawn = lambda p, _, key: plain(p, (jax.random.normal(key, (8, 64)), 1.0))  # noqa: E731
    runs = (
        jaxgd.train(plain, x0, rows, optax.sgd(0.01), batch_size=10, drop_last=True),
        jaxgd.train(drawn, x0, None, optax.sgd(0.01), steps=5, keyed=True),
    )
    return np.hstack([run.history.value for run in runs]).tolist()


@jax.enable_x64(True)
def on_mesh(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    specs = {name: NamedSharding(mesh, jax.P(*spec)) for name, spec in TENSOR_PARALLEL.items()}
    return mesh, jax.device_put(X0, specs)


def saved_in_pieces(result, file):
    """What becomes of a model of 40 MB, split in every way, that is saved and loaded."""
    mesh = jax.make_mesh((jax.device_count() // 2, 2), ("data", "model"))
    whole = np.arange(2**23, dtype=np.float32).reshape(2**12, -1)
    values = {
        "rows": (whole, jax.P(("data", "model"))),
        "columns": (-whole[:700], jax.P(None, "model")),
        "both": (whole[:2, :6].astype(jnp.bfloat16) * -1, jax.P("data", "model")),
        "odd bytes": (np.arange(6, dtype=np.int8), jax.P("model")),
        "copied": (whole[0], jax.P()),
    }
    params = {
        name: jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
        for name, (x, spec) in values.items()
    }
    result = dataclasses.replace(result, params=params)
    with mock.patch("jaxgd._core.gathering.PIECE_BYTES", 2**20), jax.set_mesh(mesh):
        tracemalloc.start()
        result.save(file)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    stored, loaded = safetensors.numpy.load_file(file), jaxgd.load(file, params).params
    try:
        result.save(Path(file, "no folder"))
    except (OSError, RuntimeError) as error:
        refusal = type(error).__name__
    return {
        "peak": peak,
        "stored": all(
            stored[f"params.{k}"].tobytes() == x.tobytes() for k, (x, _) in values.items()
        ),
        "loaded": all(
            loaded[k].sharding == x.sharding and bool((loaded[k] == x).all())
            for k, x in params.items()
        ),
        "refusal": refusal,
    }


def comes_back(result, x0, file):
    result.save(file)
    loaded = jaxgd.load(file, x0)
    is_placed = all(loaded.params[name].sharding == x.sharding for name, x in x0.items())
    return is_placed and numbers(loaded) == numbers(result)


def four_devices(folder):
    jax.config.update("jax_num_cpu_devices", 4)
    split = jaxgd.shard(X0, jax.devices())
    (auto, on_auto), (explicit, on_explicit) = on_mesh(AxisType.Auto), on_mesh(AxisType.Explicit)

    def mapped(p, batch, state):
        same = jax.shard_map(jnp.negative, in_specs=jax.P("data"), out_specs=jax.P("data"))
        return loss(p, (-same(batch[0]), batch[1]), state)

    def typed(fun):
        captured = {"frozen": on_explicit["frozen"]}
        return lambda p, batch, state: fun(p | captured, batch, state, out_sharding=jax.P("data"))

    whole = tuple(joined(NamedSharding(explicit, jax.P("data")), x) for x in DATA)
    fit(split, steps=6, checkpoint=folder)
    runs = {
        "fsdp": (split, fit(split)),
        "automatic": (on_auto, fit(on_auto, Loader(auto), mapped, checkpoint=Path(folder, "map"))),
        "explicit": (on_explicit, fit(on_explicit, whole)),
    }
    with jax.set_mesh(explicit):
        runs["typed"] = on_explicit, fit(on_explicit, DATA, typed(loss), typed(score))
    restored = jaxgd.restore(folder, on_explicit, which="average").params
    return {
        "numbers": {name: numbers(result) for name, (_, result) in runs.items()},
        "kept": {name: keeps_shardings(*run) for name, run in runs.items()},
        "shards": {name: x.addressable_data(0).shape for name, x in split.items()},
        "restored": all(restored[name].sharding == x.sharding for name, x in on_explicit.items()),
        "other inputs": other_inputs(split),
        "comes back": comes_back(runs["explicit"][1], on_explicit, Path(folder, "../result")),
        "pieces": saved_in_pieces(runs["fsdp"][1], Path(folder, "../result")),
    }


def killed_in_a_save(folder, port, rank):
    """The first process has written its shards of step 8 when the second dies amid its own."""
    job.join(port, rank)
    x0, flush = jaxgd.shard(X0, jax.devices()), os.fsync

    def flush_or_die(descriptor):
        if rank == "1" and list(Path(folder).glob(".shards-0000000008-*-1.*.partial")):
            while not list(Path(folder).glob("shards-0000000008-*-0.safetensors")):
                pass
            os.kill(os.getpid(), signal.SIGKILL)
        flush(descriptor)

    with mock.patch("os.fsync", flush_or_die):
        fit(x0, Loader(x0["up"].sharding.mesh), checkpoint=folder, checkpoint_every=2)


def resumed(folder, port, rank):
    job.join(port, rank)
    x0 = jaxgd.shard(X0, jax.devices())
    mesh = x0["up"].sharding.mesh
    whole = tuple(joined(NamedSharding(mesh, jax.P(mesh.axis_names)), x) for x in DATA)
    results = {
        "resumed": fit(x0, Loader(mesh), checkpoint=folder, checkpoint_every=2),
        "unbroken": fit(x0, Loader(mesh)),
        "global arrays": fit(x0, whole),
        "from four devices": fit(x0, checkpoint=Path(folder, "../four")),
    }
    with mock.patch("jaxgd._train.stepper._REPLAYED_BYTES", 0):
        watchers = {"log": None} if rank == "1" else {"callback": (seen := []).append}
        results["watched by one"] = fit(x0, **watchers)
    assert rank == "1" or not any(x.is_deleted() for x in jax.tree.leaves(seen[0].params))
    fit(x0, whole, steps=6, checkpoint=Path(folder, "../arrays"))
    best = jaxgd.restore(folder, x0, state=0.0, which="best")
    try:
        fit(x0, steps=-1 if rank == "1" else 5)
    except Exception as error:
        refusal = str(error)
    return {
        "numbers": {name: numbers(result) for name, result in (results | {"best": best}).items()},
        "kept": all(keeps_shardings(x0, result) for result in results.values()),
        "refusal": refusal,
        "comes back": comes_back(results["resumed"], x0, Path(folder, "../result")),
        "pieces": saved_in_pieces(best, Path(folder, "../large")),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
