"""A run with tables checks, keeps and hands out its state without a second copy of a table."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from benchmarks import memory
from jaxgd import ConvergenceWarning, Status
from jaxgd._train import run
from jaxgd.rules import lazy

pytestmark = pytest.mark.usefixtures("on_the_cpu")

ROWS, READ, BATCH = 40_000, 64, 16  # 5 MB, of which the batches read the first few rows
X0 = np.random.default_rng(1).standard_normal((ROWS, 32), np.float32)
IDS = np.random.default_rng(0).integers(READ, size=(400, BATCH)).astype(np.int32)
RATE, JUMP = 0.01, 300
BLOWS_UP = lazy(optax.sgd(lambda step: jnp.where(step < JUMP, RATE, 1e6)))
IN_ORDER = {"batch_size": BATCH, "sampling": "sequential"}


def pull_to_zero(table, ids):
    return jnp.sum(table[ids] ** 2) / 2


def path_of_read_rows():
    path = [X0[:READ]]
    for ids in IDS:
        path.append(path[-1] * np.float32(1 - RATE * np.bincount(ids, minlength=READ))[:, None])
    return np.array(path)


def step_of(params):
    """The step of the healthy run at which it has these parameters."""
    assert_array_equal(params[READ:], X0[READ:])
    path = path_of_read_rows()
    step = abs(path - np.asarray(params[:READ])).max((1, 2)).argmin()
    assert_allclose(params[:READ], path[step], rtol=1e-4)
    return step


@pytest.mark.parametrize("kind", [jnp.asarray, np.array])
def test_a_blow_up_returns_a_point_from_shortly_before(kind):
    x0 = kind(X0)
    with pytest.warns(ConvergenceWarning):
        result = jaxgd.train(pull_to_zero, x0, IDS.ravel(), BLOWS_UP, **IN_ORDER)
    assert result.status == Status.DIVERGED and JUMP - 65 <= step_of(result.params) <= JUMP
    assert_array_equal(x0, X0)


@pytest.mark.parametrize("is_stream", [True, False])
def test_a_stream_or_a_long_run_falls_back_on_a_copy(monkeypatch, is_stream):
    options = {"record_every": 10, "callback": lambda _: None}
    if not is_stream:
        monkeypatch.setattr(run, "_RETAKEN_SECONDS", 0)
        options |= IN_ORDER
    data = iter(IDS) if is_stream else IDS.ravel()
    with pytest.warns(ConvergenceWarning):
        result = jaxgd.train(pull_to_zero, jnp.asarray(X0), data, BLOWS_UP, **options)
    assert JUMP - 81 <= step_of(result.params) <= JUMP


def test_a_row_that_goes_wrong_is_noticed_though_it_is_never_read_again():
    def loss(table, ids):  # finite, with an infinite slope in the last row
        rows = table[ids]
        kink = jnp.where(ids == ROWS - 1, rows[:, 0] - X0[-1, 0], 1)
        return jnp.sum(rows**2) / 2 + jnp.sqrt(kink).sum()

    ids = IDS.copy()
    ids[200, 0] = ROWS - 1
    with pytest.warns(ConvergenceWarning):
        result = jaxgd.train(loss, jnp.asarray(X0), ids.ravel(), BLOWS_UP, **IN_ORDER)
    assert (result.status, result.steps) == (Status.DIVERGED, 201)
    assert 200 - 65 <= step_of(result.params) <= 200


def test_nan_in_a_row_of_the_start_that_no_batch_reads_is_refused():
    x0 = jnp.asarray(X0).at[ROWS - 5, 3].set(np.nan)
    with pytest.raises(ValueError, match="x0 is not finite: 1 of"):
        jaxgd.train(pull_to_zero, x0, IDS.ravel(), BLOWS_UP, **IN_ORDER)


def test_numpy_tables_come_back_writable_and_a_callback_may_keep_them():
    kept, x0 = {}, X0.copy()
    options = {"steps": 30, "record_every": 10, **IN_ORDER}
    options["callback"] = lambda x: kept.update({x.steps: x.params})
    result = jaxgd.train(pull_to_zero, x0, IDS.ravel(), BLOWS_UP, **options)
    assert step_of(result.params) == 30
    result.params[:] = 0
    assert_array_equal(x0, X0)
    assert {step: step_of(x) for step, x in kept.items()} == {10: 10, 20: 20, 30: 30}


def test_patience_returns_the_best_point_with_its_rule_state():
    def distance(table, _):
        return jnp.sum((table[:READ] - path_of_read_rows()[20]) ** 2)

    options = {"validation": IDS[0], "validation_loss": distance, "validate_every": 10, **IN_ORDER}
    result = jaxgd.train(pull_to_zero, X0, IDS.ravel(), BLOWS_UP, patience=2, **options)
    assert (step_of(result.params), step_of(result.last_params)) == (20, 40)
    assert optax.tree.get(result.rule_state, "count") == 20


@pytest.mark.parametrize("kind", [jnp.asarray, np.asarray])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_run_needs_little_more_than_its_state(kind, is_stream):
    def train():
        options = {"validation": IDS[0], "validate_every": 100, "record_every": 50}
        data = iter(IDS) if is_stream else IDS.ravel()
        rule, size = lazy(optax.adagrad(0.01)), BATCH
        return jaxgd.train(pull_to_zero, x0, data, rule, batch_size=size, callback=id, **options)

    x0 = kind(np.tile(X0, (16, 1)))  # large enough to go straight back to the system when freed
    train()
    gc.collect()
    with memory.watching(every=0.001) as readings:
        jax.block_until_ready(train())
    assert x0.nbytes + max(readings) - readings[0] < 1.2 * 3 * x0.nbytes
