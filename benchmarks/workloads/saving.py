"""How long training stands still for a checkpoint."""

import statistics
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.harness import Peer, Timed, installed, race, timed, workload

LEAVES, COLUMNS = 8, 32
SAVED_STEP, STEPS = 8, 10


@workload("34", "train: the pause while 256 MB is saved")
def pause(options):
    rows = int(2**28 * (options.size or 1)) // (4 * LEAVES * COLUMNS)
    x0 = {f"table {i}": jnp.zeros((rows, COLUMNS)) for i in range(LEAVES)}
    trained = jax.tree.map(lambda x: x - SAVED_STEP, x0)

    def dense():
        return _paused(x0, jnp.sum, optax.sgd(1.0))

    def lazy():
        return _paused(x0, lambda x: x[jnp.arange(4)].sum(), jaxgd.rules.lazy(optax.sgd(1.0)))

    def copy():
        call = timed(jax.tree.map, np.array, trained)
        return Timed(_digest(call.answer), call.seconds)

    peers = [
        Peer("a copy in memory", copy, 0.5),
        Peer("orbax, asynchronous", (lambda: _by_orbax(trained)) if installed("orbax") else None),
        Peer("jaxgd with rules.lazy, which makes no copy", lazy),
    ]
    return race(options, dense, peers, lambda a, b: a == b)


def _paused(x0, term, rule):
    """What was saved, and how much longer than the others the step with the save took."""
    starts = []

    def loss(params, batch):
        jax.debug.callback(lambda: starts.append(time.perf_counter()))
        return sum(map(term, params.values()))

    with tempfile.TemporaryDirectory() as folder:
        jaxgd.train(
            loss, x0, None, rule, steps=STEPS, checkpoint=folder, checkpoint_every=SAVED_STEP
        )
        saved = jaxgd.restore(folder, x0, which=SAVED_STEP).params
    gaps = np.diff(starts[:STEPS])
    return Timed(_digest(saved), gaps[SAVED_STEP - 1] - statistics.median(gaps[: SAVED_STEP - 1]))


def _by_orbax(tree):
    import orbax.checkpoint as ocp

    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        seconds = timed(checkpointer.save, Path(folder, "step"), tree).seconds
        checkpointer.wait_until_finished()
        return Timed(_digest(checkpointer.restore(Path(folder, "step"), tree)), seconds)


def _digest(tree):
    return [(x.nbytes, float(x[0, 0])) for x in jax.tree.leaves(tree)]
