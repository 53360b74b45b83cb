"""The first check of a card, and a transformer of GPT-2's size."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import small_runs
from benchmarks import training_problems as problems
from benchmarks.by_hand import python_loop
from benchmarks.harness import Peer, race, table, workload
from benchmarks.transformer import GPT_2
from benchmarks.workloads.training_large import best_seconds, share_of_peak


@workload("agreement", "each kind of run on the default device, against the CPU", by_default=False)
def agreement(options):
    rows = []
    for name, run in small_runs.RUNS.items():
        first, again = np.asarray(run()), np.asarray(run())
        with jax.default_device(jax.devices("cpu")[0]):
            expected = np.asarray(run())
        error = float(np.abs(first - expected).max() / np.abs(expected).max())
        repeats = np.array_equal(first, again)
        is_met = error < 1e-4 and repeats
        rows.append({"run": name, "error": error, "repeats": repeats, "missed": not is_met})
    return table(rows)


@workload("17-gpt2", "train: a transformer of GPT-2's size, in bfloat16", by_default=False)
def gpt_2(options):
    model, batch, steps = GPT_2, 8, 40
    if options.size or jax.default_backend() == "cpu":
        model = dataclasses.replace(GPT_2, layers=1, width=24, length=16, tokens=64)
    x0, data, rule = model.start(), jax.device_put(model.text(batch * steps)), optax.adam(3e-4)

    def ours():
        return jaxgd.train(model.loss, x0, data, rule, batch_size=batch).params

    peer = Peer("optax Python loop", python_loop(model.loss, rule, x0, data, batch), 1)
    agree = problems.equally_good(jax.jit(model.loss), x0, [data[0][:batch]], share=0.2)
    outcome = race(options, ours, [peer], agree)
    square = jnp.ones((8 * model.width,) * 2, model.dtype)
    peak = 2 * len(square) ** 3 / best_seconds(jax.jit(lambda x: x @ x), square)
    reached = model.operations(batch * steps) / outcome["rows"][0]["seconds"]
    outcome["notes"].append(share_of_peak(reached, peak, "GFLOP/s", "one matrix product"))
    return outcome
