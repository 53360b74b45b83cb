"""`train` on models of real size, beside a jitted optax loop that donates its buffers."""

import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import memory
from benchmarks import training_problems as problems
from benchmarks.by_hand import step_function
from benchmarks.harness import Peer, Timed, race, table, workload
from benchmarks.transformer import Transformer

RULE = optax.adam(1e-3)


def _loop(loss, x0, batches):
    """It uses up `x0`, and also gives the time at which the first step was done."""
    step, carry = jax.jit(step_function(loss, RULE), donate_argnums=0), (x0, RULE.init(x0))
    carry, _ = jax.block_until_ready(step(carry, next(batches)))
    first = time.perf_counter()
    for batch in batches:
        carry, _ = step(carry, batch)
    return jax.block_until_ready(carry[0]), first


def _batches(data, size):
    return ([x[i : i + size] for x in data] for i in range(0, len(data[0]), size))


def _peak_over_parameters(contender, width):
    data = problems.classes_data(8 * 12, width)
    jaxgd.train(
        problems.mlp_loss, problems.mlp_start([width, 10]), data, RULE
    )  # loads the compiler
    before, key = memory.resident_bytes(), jax.random.key(0)
    draw = jax.jit(
        lambda i: (
            jax.random.normal(jax.random.fold_in(key, i), (width, width)) / width**0.5,
            jnp.zeros(width),
        )
    )
    x0 = jax.block_until_ready([draw(i) for i in range(12)])
    size = sum(x.nbytes for x in jax.tree.leaves(x0))
    with tempfile.TemporaryDirectory() as folder, memory.watching() as readings:
        options = {
            "checkpoint": folder,
            "checkpoint_every": 5,
            "validation": data,
            "validate_every": 4,
            "patience": 9,
        }
        if contender == "optax loop":
            _loop(problems.mlp_loss, x0, _batches(data, 8))
        else:
            options = options if "checkpoint" in contender else {}
            jaxgd.train(problems.mlp_loss, x0, data, optax.adam(1e-5), batch_size=8, **options)
    return (max(readings) - before) / size


@workload(
    "16", "train: peak memory of Adam on 50 million parameters, over their size", by_default=False
)
def peak_memory(options):
    width = round(2048 * (options.size or 1) ** 0.5)
    limits = {"optax loop": None, "jaxgd": None, "with checkpoint, validation and patience": 7}
    peaks = {name: memory.in_fresh_process(_peak_over_parameters, name, width) for name in limits}
    return table(
        [
            {
                "contender": name,
                "peak": x,
                "at most": limits[name],
                "missed": x > (limits[name] or x),
            }
            for name, x in peaks.items()
        ]
    )


def _first_call(contender, model, steps):
    """The seconds to the first step and to the end, in a process that has compiled nothing else."""
    if model == "transformer":
        loss, x0, data = Transformer().loss, Transformer().start(), Transformer().text(32 * steps)
    else:
        loss, data = problems.residual_loss, problems.classes_data(32 * steps, 32)
        x0 = jax.device_put(
            [(np.asarray(w) / 12, np.asarray(b)) for w, b in problems.mlp_start([32] * 151)]
        )
    stamps, began = [], time.perf_counter()
    if contender == "optax loop":
        params, first = _loop(loss, x0, _batches(data, 32))
    else:
        with tempfile.TemporaryDirectory() as folder:
            options = {"checkpoint": folder} if contender == "checkpoint" else {}
            if model == "transformer":
                options["callback"] = lambda _: stamps.append(time.perf_counter())
            params = jaxgd.train(loss, x0, data, RULE, sampling="sequential", **options).params
    ended = time.perf_counter()
    first = first if contender == "optax loop" else min(stamps, default=ended)
    return float(loss(params, [x[:32] for x in data])), first - began, ended - began


def _race_of_first_calls(options, contender, model, steps, which, target):
    def first_call(contender):
        answer, *seconds = memory.in_fresh_process(_first_call, contender, model, steps)
        return Timed(answer, seconds[which])

    peer = Peer("optax loop", lambda: first_call("optax loop"), target)
    return race(options, lambda: first_call(contender), [peer], lambda a, b: np.isclose(a, b, 1e-2))


@workload(
    "17-first", "train: a transformer with checkpoint, time to the first step", by_default=False
)
def first_step(options):
    return _race_of_first_calls(options, "checkpoint", "transformer", 2, 0, 0.75)


def _from_first_step(loss, x0, data):
    stamps = []
    with tempfile.TemporaryDirectory() as folder:
        options = {"checkpoint": folder, "log": lambda *_: stamps.append(time.perf_counter())}
        params = jaxgd.train(loss, x0, data, RULE, **options).params
        return Timed(params, time.perf_counter() - stamps[0])


@workload(
    "17", "train: a transformer of 4 layers of width 128, with checkpoint and log", by_default=False
)
def transformer(options):
    """Each is timed from the end of its first step, to the end of the call."""
    model, steps = Transformer(), max(2, options.scaled(150))
    x0, data = model.start(), model.text(32 * steps)

    def ours():
        return _from_first_step(model.loss, x0, data)

    def loop():
        params, first = _loop(model.loss, jax.tree.map(jnp.copy, x0), _batches(data, 32))
        return Timed(params, time.perf_counter() - first)

    agree = problems.equally_good(model.loss, x0, [data[0][:64]], 0.1)
    return race(options, ours, [Peer("optax loop", loop, 0.97)], agree)


@workload("17-rows", "train: the same through jaxgd.rows, beside arrays", by_default=False)
def transformer_by_rows(options):
    """The rows are those of a Hugging Face data set. Each run is timed from its first step."""
    import datasets

    model, steps = Transformer(), max(2, options.scaled(150))
    x0, (text,) = model.start(), model.text(32 * steps)
    rows = jaxgd.rows(datasets.Dataset.from_dict({"text": text}))

    def loss(params, batch):
        return model.loss(params, (batch["text"],))

    def fed(data):
        return _from_first_step(loss, x0, data)

    arrays = Peer("arrays", lambda: fed({"text": text}), 0.91)
    return race(
        options,
        lambda: fed(rows),
        [arrays],
        problems.equally_good(model.loss, x0, [text[:64]], 0.1),
    )


@workload("18", "train: the first call for a model of 300 leaves", by_default=False)
def many_leaves(options):
    return _race_of_first_calls(options, "plain", "leaves", 20, 1, 0.5)


@workload("18-checkpoint", "train: the same with checkpoint", by_default=False)
def many_leaves_saved(options):
    return _race_of_first_calls(options, "checkpoint", "leaves", 20, 1, 0.5)
