"""What `train` costs besides its steps: importing, memory, growth and the wait for Ctrl-C."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import jaxgd
from benchmarks import training_problems as problems
from benchmarks.harness import Peer, race, table, workload


@workload("import", "import jaxgd, beside import jax, optax")
def importing(options):
    def runs(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True).returncode

    peer = Peer("import jax, optax", runs("import jax, optax"), 1 / 1.2)
    return race(options, runs("import jaxgd"), [peer], lambda a, b: a == b)


@workload("memory-train", "train: one epoch over a 4 GB memory map", by_default=False)
def memory_map(options):
    with tempfile.TemporaryDirectory() as folder:
        paths, piece = (Path(folder, "x.npy"), Path(folder, "y.npy")), 2**16
        x = np.lib.format.open_memmap(paths[0], "w+", np.float32, (64 * piece, 256))
        y = np.lib.format.open_memmap(paths[1], "w+", np.float32, (64 * piece,))
        for at in range(0, len(x), piece):
            x[at : at + piece], y[at : at + piece] = problems.logistic_data(piece, 256, seed=at)
        x.flush()
        rows = [_in_new_process(_from_files, paths, name) for name in ("shuffle", "blocks")]
    return table(rows, "anonymous memory is the whole process's peak, imports included")


def _from_files(paths, sampling):
    data = tuple(np.load(path, mmap_mode="r") for path in paths)
    result, seconds, peak = _watched(lambda: _logistic(data, 4096, sampling=sampling))
    return {
        "sampling": sampling,
        "file GB": data[0].nbytes / 1e9,
        "seconds": seconds,
        "anonymous GB": peak / 1e9,
        "train loss": result.train_loss,
    }


@workload("growth-train", "train: ten times the rows, columns and steps", by_default=False)
def growth(options):
    cases = {
        "base": (2**17, 32, 1),
        "10 x rows": (10 * 2**17, 32, 1),
        "10 x columns": (2**17, 320, 1),
        "10 x steps": (2**17, 32, 10),
    }
    return table([{"case": name, **_in_new_process(_grown, *case)} for name, case in cases.items()])


def _grown(rows, columns, epochs):
    data = jax.block_until_ready(jax.device_put(problems.logistic_data(rows, columns)))
    before = _anonymous_bytes()
    runs = [_watched(lambda: _logistic(data, 32, epochs=epochs))[1:] for _ in range(6)]
    seconds = float(np.median([run[0] for run in runs[1:]]))
    return {
        "seconds": seconds,
        "compiling": runs[0][0] - seconds,
        "MB beyond the data": round((max(run[1] for run in runs) - before) / 1e6),
    }


@workload("leak-train", "train: memory over a thousand calls", by_default=False)
def leak(options):
    rows = []
    for call in range(1001):
        _logistic(problems.logistic_data(2000, 50, seed=call), 32, seed=call)
        if call in (100, 1000):
            gc.collect()
            megabytes, arrays = round(_anonymous_bytes() / 1e6), len(jax.live_arrays())
            rows.append({"after call": call, "MB": megabytes, "live arrays": arrays})
    return table(rows)


@workload("ctrl-c", "train: from Ctrl-C to a saved result, in workload 4", by_default=False)
def interruption(options):
    data, start = problems.classes_data(2**16, 64), problems.mlp_start([64, 128, 128, 10])
    waits = []
    for delay in np.linspace(4, 5, options.repeats):
        with tempfile.TemporaryDirectory() as folder:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            due, settings = time.perf_counter() + delay, {"epochs": 10**5, "checkpoint": folder}
            try:
                jaxgd.train(problems.mlp_loss, start, data, optax.adam(1e-3), **settings)
            except jaxgd.Interrupted:
                waits.append(time.perf_counter() - due)
    return table([{"median seconds": float(np.median(waits)), "longest": max(waits)}])


def _logistic(data, batch_size, **options):
    start, rule = jnp.zeros(data[0].shape[1]), optax.adam(2e-3)
    return jaxgd.train(problems.logistic_loss, start, data, rule, batch_size=batch_size, **options)


def _in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _anonymous_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _watched(run):
    """The answer of `run`, its seconds, and the peak of anonymous memory meanwhile."""
    done, seen = threading.Event(), [_anonymous_bytes()]

    def watch():
        while not done.wait(0.02):
            seen.append(_anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    answer = run()
    done.set()
    return answer, time.perf_counter() - start, max(*seen, _anonymous_bytes())
