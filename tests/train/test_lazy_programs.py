"""A compiled lazy step writes its tables in place: alone, in a study's run and on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from benchmarks import hlo, table_problems
from benchmarks.table_problems import LAZY_RUNS, ROWS
from tests.train import lazy_job
from tests.train.test_processes import answer, started


@pytest.mark.parametrize("name", LAZY_RUNS)
def test_the_loop_neither_copies_a_table_nor_passes_over_one(name):
    if name == "bfloat16 tables" and jax.__version_info__ < (0, 12, 2):
        pytest.skip("this XLA widens a whole bfloat16 array to scatter into it on a CPU")
    _, loops = lazy_job.compiled_loops(LAZY_RUNS[name])
    assert loops and not any(x.passes_over(ROWS) for x in loops)


def test_a_dense_step_is_seen_to_pass_over_its_table():
    def steps(table, ids):
        gradient = jax.grad(lambda x, i: jnp.sin(x[i]).sum())
        return jax.lax.scan(lambda x, i: (0.9 * x - gradient(x, i), None), table, ids)[0]

    compiled = jax.jit(steps).lower(jnp.zeros(ROWS), np.zeros((3, 2), int)).compile()
    assert hlo.Program(compiled.as_text()).passes_over(ROWS, in_steps=True)


def test_nor_do_mapped_runs_with_a_short_batch_and_an_uneven_length():
    def run(x0, rate):
        rule, data = jaxgd.rules.lazy(optax.sgd(rate)), table_problems.ratings(69, ROWS)
        return jaxgd.train(table_problems.rating_loss, x0, data, rule, steps=1009).params

    lowered = jax.jit(jax.vmap(run, (None, 0))).lower(table_problems.start(ROWS, 8), jnp.ones(2))
    program = hlo.Program(lowered.compile().as_text())
    assert program.passes_over(ROWS, in_steps=True) == []


def test_a_table_split_by_rows_and_a_whole_one_train_as_on_one_device():
    with started(module="lazy_job") as process:
        alone = lazy_job.changes(lazy_job.fit(table_problems.start(lazy_job.ROWS, 8)))
        found = answer(process)
    np.testing.assert_allclose(found["changes"], alone, rtol=1e-4)
    rows = lazy_job.ROWS
    assert found["rows on a device"] == {"users": [rows // 4] * 2, "items": [rows] * 2}
    assert found["passes"] and not any(found["passes"])
