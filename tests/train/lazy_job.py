"""Lazy runs on four simulated devices. Prints what they gave as JSON."""

import json
from unittest import mock

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding

import jaxgd
from benchmarks import hlo, table_problems
from jaxgd._jax import launch

ROWS = 40_012  # no other array has an axis of this length, or of a quarter of it


def fit(x0, **options):
    rule = jaxgd.rules.lazy(optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.05)))
    data = table_problems.ratings(48, ROWS)
    loss = table_problems.rating_loss
    return jaxgd.train(loss, x0, data, rule, batch_size=16, epochs=2, **options)


def compiled_loops(run):
    """What `run()` returns, and each loop of steps that it launches."""
    texts, compile_ = [], jax.stages.Lowered.compile

    def keeping_text(*args, **options):
        compiled = compile_(*args, **options)
        texts.append(compiled.as_text())
        return compiled

    with (
        mock.patch.dict(launch._executables, clear=True),
        mock.patch.object(jax.stages.Lowered, "compile", keeping_text),
    ):
        result = run()
    return result, [hlo.Program(x) for x in texts if x.startswith("HloModule jit_take_steps")]


def changes(result):
    x0 = table_problems.start(ROWS, 8)
    return [np.abs(result.params[name] - np.asarray(x)).sum(0).tolist() for name, x in x0.items()]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    mesh, x0 = jax.make_mesh((4,), ("rows",)), table_problems.start(ROWS, 8)
    specs = {"users": jax.P("rows"), "items": jax.P()}
    x0 = {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in x0.items()}
    result, loops = compiled_loops(lambda: fit(x0))
    found = {
        "changes": changes(jax.device_get(result)),
        "rows on a device": {
            name: [
                len(tree[name].addressable_data(0))
                for tree in (result.params, result.rule_state[1][0].mu)
            ]
            for name in x0
        },
        "passes": [x.passes_over(ROWS, True) + x.passes_over(ROWS // 4, True) for x in loops],
    }
    print("\n" + json.dumps(found))
