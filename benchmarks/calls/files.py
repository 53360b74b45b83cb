"""Saving and loading, beside safetensors' own calls on the same arrays."""

from functools import cache, partial

import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.calls import data, studies
from benchmarks.calls.case import Case, Contest, close, from_module, new_folder


@cache
def _run(numbers):
    """A step of SGD on four leaves, and the folder of its checkpoint."""
    x0 = {name: np.linspace(0, 1, numbers // 4, dtype=np.float32) for name in "abcd"}

    def loss(params, batch):
        return jnp.mean(batch) * sum(jnp.mean(x**2) for x in params.values())

    folder, rows = new_folder(), np.ones(4, np.float32)
    given = {"batch_size": 4, "steps": 1, "checkpoint": folder}
    return jaxgd.train(loss, x0, rows, optax.sgd(0.1), **given), folder


def saved(numbers):
    (result, _), folder = _run(numbers), new_folder()
    ours, theirs = folder / "ours", folder / "theirs"
    return Contest(
        partial(result.save, ours),
        from_module("safetensors.numpy", lambda module: module.save_file(result.params, theirs)),
        lambda *_: close(ours.stat().st_size, theirs.stat().st_size, 0.05),
    )


def loaded(numbers, from_checkpoint=False):
    (result, folder), file = _run(numbers), new_folder() / "result"
    result.save(file)
    restore, load = partial(jaxgd.restore, folder, result.params), partial(jaxgd.load, file)
    return Contest(
        restore if from_checkpoint else load,
        from_module("safetensors.numpy", lambda module: module.load_file(file)),
        lambda ours, theirs: np.array_equal(ours.params["d"], theirs["params.d"]),
    )


def saved_and_loaded(make, size):
    made, file = make(size), new_folder() / "file"

    def ours():
        made.save(file)
        return jaxgd.load(file)

    return Contest(ours)


def _glm(columns):
    return jaxgd.glm.fit(*data.regression(2000, columns=columns))


def _boosted(steps):
    return jaxgd.boosting.fit(*data.regression(2000), steps=steps)


CASES = [
    Case("Result.save", 1_000_000, "numbers", saved),
    Case("load", 1_000_000, "numbers", loaded),
    Case("restore", 1_000_000, "numbers", partial(loaded, from_checkpoint=True)),
    Case("GLM.save load", 50, "columns", partial(saved_and_loaded, _glm)),
    Case("BoostedModel.save load", 1000, "steps", partial(saved_and_loaded, _boosted)),
    Case("Study.save load", 20, "settings", partial(saved_and_loaded, studies.study)),
    Case("Report.save load", 20, "settings", partial(saved_and_loaded, studies.report)),
]
