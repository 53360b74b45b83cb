"""A split model with a validation function, a rule made from `steps` and a log. Prints JSON."""

import json
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from tests.train import job
from tests.train.problems import regression, squared_error

DATA, HELD_OUT = (regression(rows, 4, seed, np.float32) for rows, seed in ((100, 0), (20, 1)))


def lookahead(steps):
    return optax.lookahead(optax.sgd(optax.linear_schedule(0.3, 0.0, steps)), 3, 0.5)


def opaque_sam(steps):
    adversary = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))
    return optax.contrib.sam(optax.sgd(3 / steps), adversary, opaque_mode=True)


def score(w):
    """It is lowest on the way, and its metrics fill more than one vote."""
    error = jax.jit(squared_error)(w, HELD_OUT)
    return abs(error - 1), {f"error times {n}": n * error for n in range(6)}


def fit(x0, rule=lookahead, validation=score, **options):
    logged = []
    result = jaxgd.train(
        squared_error,
        x0,
        jaxgd.rows(list(zip(*DATA, strict=True))),
        rule,
        batch_size=10,
        epochs=5,
        validation=validation,
        validate_every=4,
        patience=4,
        log=lambda step, scalars: logged.append(scalars.get("rows_per_second", 1.0)),
        **options,
    )
    history = result.history
    return {
        "steps": int(result.steps),
        "score": float(score(result.params)[0]),
        "validation": history.validation.tolist(),
        "metric": history.validation_metrics["error times 5"].tolist(),
        "seconds": history.seconds.tolist(),
        "rates": logged,
    }


def split_zeros():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("a",)), jax.P("a"))
    return jax.make_array_from_callback((4,), sharding, lambda at: np.zeros(4, np.float32)[at])


def killed(folder):
    """On two devices, until the validation of step 12 kills the process."""
    jax.config.update("jax_num_cpu_devices", 2)
    calls = iter(range(4))

    def deadly(w):
        if next(calls) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return score(w)

    fit(split_zeros(), validation=deadly, checkpoint=folder, checkpoint_every=5)


def one_of_two(folder, port, rank):
    """Go on from there. The second process fails once, and then gives other answers."""
    job.join(port, rank)
    found = {}

    def failing(w):
        answer = score(w)
        if rank == "1":
            raise KeyError("label")
        return answer

    def dissenting(w):
        answer = score(w)
        return answer if rank == "0" else -1.0

    try:
        fit(split_zeros(), validation=failing, checkpoint=folder)
    except (KeyError, RuntimeError) as error:
        saved = jaxgd.restore(folder, jnp.zeros(4)).steps
        found["error"] = type(error).__name__, int(error.result.steps), saved
    found["resumed"] = fit(split_zeros(), validation=dissenting, checkpoint=folder)
    found["sam"] = fit(split_zeros(), opaque_sam)
    return found


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
