"""Peers in R. One process serves them all, and times each call itself."""

import atexit
import functools
import shutil
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.calls.case import new_folder
from benchmarks.harness import Peer, Timed


def in_r(package, call, answer, setup="", **inputs):
    """The peer that times `fit <- call` and returns the numbers of `answer`.

    Those two and `setup`, which runs once and is not timed, are R code that sees `inputs`.
    """
    if not _loads(package):
        return Peer(package, None)
    folder = new_folder()

    @functools.cache
    def prepare():
        for name, values in inputs.items():
            np.ascontiguousarray(np.transpose(values), float).tofile(folder / name)
            _run(f"{name} <- read_input('{(folder / name).as_posix()}', {len(values)})")
        _run(setup)

    def run():
        prepare()
        file = folder / "answer"
        _run(f"seconds <- seconds_of(fit <- {call})")
        _run(f"writeBin(as.double(c(seconds, {answer})), '{file.as_posix()}')")
        numbers = np.fromfile(file)
        return Timed(numbers[1:], float(numbers[0]))

    return Peer(package, run)


@functools.cache
def _loads(package):
    if not shutil.which("Rscript"):
        return False
    try:
        _run(f"library({package})")
    except RuntimeError:
        return False
    return True


@functools.cache
def _process():
    command = ["Rscript", str(Path(__file__).with_name("serve.R"))]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)  # R ends when its input does
    return process


def _run(line):
    print(line, file=_process().stdin, flush=True)
    if (reply := _process().stdout.readline().strip()) != "done":
        raise RuntimeError(f"R could not run {line!r}: {reply}")
