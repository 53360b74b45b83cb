"""One of two processes that train on a data set of rows. Prints its results as JSON."""

import json
import sys

import jax
from jax.sharding import Mesh

import jaxgd
from jaxgd._train.devices.lockstep import Lockstep
from tests.train import job
from tests.train.test_rows import PAIRS, Counting, run


def one_of_two(port, rank):
    job.join(port, rank)
    dataset, devices = Counting(), jax.devices()
    result = run(jaxgd.rows(dataset), devices=devices, steps=10)
    found = {"params": result.params.tolist(), "read": dataset.calls[-50:]}
    try:
        run(jaxgd.rows(PAIRS[int(rank) : 100 : 2]), devices=devices, steps=10)
    except ValueError as error:
        found["parts"] = str(error)
    try:
        Lockstep(Mesh(devices, ("rows",))).vote(1, tag=f"place {rank}")
    except RuntimeError as error:
        found["tags"] = str(error)
    return found


if __name__ == "__main__":
    print("\n" + json.dumps(one_of_two(*sys.argv[1:])))
