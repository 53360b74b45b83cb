"""A training job for tests that need processes of their own. Prints its results as JSON."""

import contextlib
import errno
import functools
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxlib import _jax

import jaxgd
from tests.train.problems import regression, squared_error

DATA = regression()


def loss(w, batch, *, key, state):
    x, y = batch
    kept = jax.random.bernoulli(key, 0.9, x.shape)
    return squared_error(w, (x * kept - 0.1 * x.mean(0), y)), (0.9 * state + x.mean(0), y.mean())


def fit(data=DATA, **options):
    result = jaxgd.train(
        loss,
        np.zeros(3),
        data,
        optax.adam(0.05),
        batch_size=10,
        keyed=True,
        state=np.zeros(3),
        has_aux=True,
        validation=regression(21, seed=1),
        validation_loss=lambda w, batch, state: squared_error(w, batch),
        **options,
    )
    return numbers(result)


def numbers(result):
    ends = result.params, result.state, result.value, result.aux, result.steps
    return np.hstack(ends).tolist()


def long_fit(folder, **options):
    return fit(steps=3000, validate_every=500, checkpoint=folder, **options)


def several_fits(folder, devices=None):
    fit(steps=13, devices=devices, checkpoint=folder)
    batches = [(DATA[0][i : i + 7], DATA[1][i : i + 7]) for i in range(0, 103, 7)]
    return {
        "resumed": fit(epochs=3, devices=devices, checkpoint=folder),
        "iterable": fit(iter(batches), devices=devices),
    }


def varied_fit(folder, steps):
    """Its trace holds functions, sets and other things whose text differs between processes."""

    def loss(w, batch, key):
        x, y = batch
        mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:1]).reshape(1, 1), ("rows", "cols"))
        w = jax.shard_map(jnp.tanh, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(w)
        x = jax.vmap(lambda row: row - jax.lax.pmean(row, "batch"), axis_name="batch")(x)
        w = jax.checkpoint(jax.nn.gelu, policy=lambda *_, **__: False)(w)
        w = jax.lax.scan(lambda c, v: (c + v, jax.nn.relu(c) + v), 0.0, w)[1]
        w = jnp.linalg.solve(2 * np.eye(3), w)[np.array([2, 0, 1])]
        return squared_error(w + 0.01 * jax.random.normal(key, (3,)), (x, y))

    rule = optax.chain(optax.adamw(0.1), optax.scale_by_backtracking_linesearch(2))
    options = {"steps": int(steps), "keyed": True, "checkpoint": folder, "sampling": "replace"}
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        return jaxgd.train(loss, np.zeros(3), DATA, rule, **options).steps


def killable(folder, kill_at_flush):
    """With `kill_at_flush` above 0, the process is killed in the middle of a save."""
    flush, left = os.fsync, [int(kill_at_flush)]

    def flush_or_die(descriptor):
        left[0] -= 1
        if left[0] == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        flush(descriptor)

    os.fsync = flush_or_die
    return long_fit(folder, checkpoint_every=7)


def simulated_devices(folder):
    jax.config.update("jax_num_cpu_devices", 4)
    found = several_fits(folder, jax.make_mesh((2, 2), ("a", "b")))
    result = jaxgd.train(squared_error, jnp.zeros(3), DATA, optax.sgd(0.1), devices=jax.devices())
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("batch",))):
        x0 = jax.device_put(jnp.zeros(3), jax.P())
        on_mesh = jaxgd.train(squared_error, x0, DATA, optax.sgd(0.1), devices=mesh)
    return found | {"float32": result.params.tolist(), "on a mesh": on_mesh.params.tolist()}


def join(port, rank):
    address = f"127.0.0.1:{port}"
    # Gloo would listen on whichever address the host's name has, and JAX has no option for it.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def one_of_two(folder, port, rank):
    join(port, rank)
    found = several_fits(folder, jax.devices())

    # Rows that belong to the other process are NaN here, which would be refused if they were read.
    x, y = (array[:100].copy() for array in DATA)
    x[np.arange(100) % 10 // 5 != int(rank)] = np.nan
    found["own rows"] = fit((x, y), sampling="sequential", devices=jax.devices())

    def interrupt_one(result):
        if rank == "1":
            os.kill(os.getpid(), signal.SIGINT)

    try:
        fit(steps=10**9, devices=jax.devices(), record_every=5, callback=interrupt_one)
    except jaxgd.Interrupted as interrupted:
        found["interrupted at"] = interrupted.result.steps
    return found, failures_of_one(Path(folder), int(rank))


def failures_of_one(folder, rank):
    """Each error's type, message and steps, where only one of two processes meets its cause."""
    x, y = DATA
    holed = x, np.where(np.arange(103) == 57, np.nan, y)  # in the second half of its batch

    def failure(data=DATA, x0=None, **options):
        options = {"batch_size": 10, "sampling": "sequential", "devices": jax.devices(), **options}
        try:
            jaxgd.train(
                squared_error, np.zeros(3) if x0 is None else x0, data, optax.sgd(0.05), **options
            )
        except Exception as error:
            steps = error.result.steps if hasattr(error, "result") else None
            return type(error).__name__, str(error), steps

    def batches(count, broken=False):
        yield from ((x[i : i + 10], y[i : i + 10]) for i in range(count))
        if broken:
            raise OSError("the share is gone")

    with mock.patch("jaxgd._train.data.block.MAX_BLOCK_STEPS", 2):
        found = {
            "row": failure(holed, checkpoint=folder / "row"),
            "validation": failure(validation=holed),
            "callback": failure(record_every=3, callback=(lambda _: 1 / 0) if rank else None),
            "columns": failure(validation=(x[:, : 3 - rank], y)),
            "source": failure(batches(5, broken=True) if rank else batches(9)),
            "length": failure(batches(3 + 4 * rank)),
            "loaders": failure(iter([(x[10 * rank :][:4], y[10 * rank :][:4])]), batch_size=4),
            "later": failure(iter([(x[:10], y[:10] + rank * (i == 4)) for i in range(6)])),
            "parts": failure((x[50 * rank :][:50], y[50 * rank :][:50])),
        }
        found["seed"] = failure(seed=rank)
        found["x0"] = failure(x0=np.full(3, float(rank)))
        found["checkpoint"] = failure(checkpoint=None if rank else folder / "alone")
        with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
            found["disk"] = failure(checkpoint=folder / "disk", checkpoint_every=7, steps=8)
        # The first process is still writing step 2 when the second fails.
        with mock.patch("os.fsync", lambda _: time.sleep(0.2)):
            found["amid a save"] = failure(
                checkpoint=folder / "amid",
                checkpoint_every=2,
                record_every=3,
                callback=(lambda _: 1 / 0) if rank else None,
            )
        with contextlib.nullcontext() if rank else filelock.FileLock(folder / ".lock"):
            found["lock"] = failure(checkpoint=folder)
        failure(checkpoint=folder / "resume")
        found["resume"] = failure((x, y + rank), checkpoint=folder / "resume")
    return found


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
