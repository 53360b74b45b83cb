"""A run in which one process gets SIGTERM at step 30.

The arguments are the folder and "plain" or "handler", or the folder, a port and a process number.
"""

import json
import os
import signal
import sys

import jax
import numpy as np
import optax

import jaxgd
from tests.train.problems import regression, squared_error


def fit(folder, **options):
    options |= {"steps": 200, "record_every": 10, "checkpoint": folder}
    return jaxgd.train(squared_error, np.zeros(3), regression(), optax.adam(0.01), **options)


def terminate_at_step_30(result):
    if result.steps == 30 and jax.process_index() == jax.process_count() - 1:
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    folder, kind, *process = sys.argv[1:]
    devices, handled = None, []
    if process:
        address = f"127.0.0.1:{kind}"
        jax.distributed.initialize(
            address,
            2,
            int(process[0]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        devices = jax.devices()
    if kind == "handler":
        signal.signal(signal.SIGTERM, lambda *_: handled.append(sorted(os.listdir(folder))))
    print("started")
    try:
        fit(folder, devices=devices, callback=terminate_at_step_30)
    except jaxgd.Interrupted as error:
        print(json.dumps({"steps": error.result.steps, "handled": handled}))
