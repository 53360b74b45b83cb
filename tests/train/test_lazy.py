"""`rules.lazy` steps a table only in the rows that were read, with every option of `train`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxgd
from jaxgd.rules import lazy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ROWS, WIDTH = 40, 3
OPTIONS = {"batch_size": 8, "sampling": "sequential", "epochs": 2}


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def ratings(seed=0, count=24, low=0, high=ROWS - 10):
    rng = np.random.default_rng(seed)
    ids = rng.integers(low, high, (2, count), np.int32)
    return {"user": ids[0], "item": ids[1], "y": normal(seed, count)}


X0 = {"users": normal(1, ROWS, WIDTH), "items": normal(2, ROWS, WIDTH), "mix": normal(3, WIDTH)}


def errors(p, batch):
    items = jnp.take(p["items"], batch["item"], axis=0, mode="clip")
    return ((p["users"][batch["user"]] * items) @ p["mix"] - batch["y"]) ** 2


def loss(p, batch):
    return errors(p, batch).mean()


def assert_close(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=2e-5, atol=2e-6), a, b)


def assert_as_dense(loss, x0, data, rule, **options):
    got, dense = (jaxgd.train(loss, x0, data, x, **OPTIONS | options) for x in (lazy(rule), rule))
    parts = (
        [x.params, x.rule_state, x.state, x.aux, x.value, x.history.value] for x in (got, dense)
    )
    assert_close(*parts)
    return got


def lazy_adam_by_hand(data, rate=0.05, decay=0.1):
    """AdamW in NumPy, row by row, with JAX's treatment of ids that are out of range."""
    p = {name: x.astype(float) for name, x in X0.items()}
    m, v = ({name: np.zeros_like(x) for name, x in p.items()} for _ in range(2))
    batches = [range(first, first + 8) for first in range(0, len(data["y"]), 8)]
    for t, batch in enumerate(2 * batches, 1):
        grads = {}
        for k in batch:
            user = data["user"][k] + ROWS * (data["user"][k] < 0)
            item = min(max(data["item"][k], 0), ROWS - 1)
            u, i = p["users"][min(max(user, 0), ROWS - 1)], p["items"][item]
            slope = 2 * ((u * i) @ p["mix"] - data["y"][k]) / len(batch)
            parts = {("items", item): u * p["mix"], ("mix", ...): u * i}
            if 0 <= user < ROWS:
                parts["users", user] = i * p["mix"]
            for place, part in parts.items():
                grads[place] = grads.get(place, 0) + slope * part
        for (name, row), g in grads.items():
            m[name][row] = 0.9 * m[name][row] + 0.1 * g
            v[name][row] = 0.999 * v[name][row] + 0.001 * g**2
            step = m[name][row] / (1 - 0.9**t) / (np.sqrt(v[name][row] / (1 - 0.999**t)) + 1e-8)
            p[name][row] -= rate * (step + decay * p[name][row])
    return p, m


@pytest.mark.parametrize(("row", "dtype"), [((32,), np.float32), ((3, 5), np.complex64)])
def test_a_table_larger_than_the_cache_trains_as_a_dense_one(row, dtype):
    length, rng = 30_000, np.random.default_rng(0)
    table = (normal(4, length, *row) * (1 + 1j if dtype is np.complex64 else 1)).astype(dtype)
    ids = rng.integers(-2 * length, 2 * length, 24, np.int32)
    ids[:3] = 0, 0, length - 1

    def size(table, ids):
        return jnp.mean(jnp.abs(table[ids] - 1) ** 2)

    with pytest.warns(RuntimeWarning, match="Each step updates all of x0"):  # the dense run
        result = assert_as_dense(size, table, ids, optax.adagrad(0.5))
    assert (result.params != table).any()


ADAMW = optax.adamw(0.05, weight_decay=0.1)
ID_RANGES = {"repeated": (0, 3), "negative": (-ROWS, 5), "out of range": (-2 * ROWS, 2 * ROWS)}


@pytest.mark.parametrize("kind", ID_RANGES)
def test_lazy_adam_is_a_numpy_loop_over_rows(kind):
    for seed in range(4):
        data = ratings(seed, 24, *ID_RANGES[kind])
        result = jaxgd.train(loss, X0, data, lazy(ADAMW), **OPTIONS)
        params, mean = lazy_adam_by_hand(data)
        for name in X0:
            np.testing.assert_allclose(result.params[name], params[name], atol=2e-5)
            np.testing.assert_allclose(result.rule_state[0].mu[name], mean[name], atol=2e-5)


@pytest.mark.parametrize("rule", [optax.sgd(0.02), optax.adagrad(0.1)], ids=["sgd", "adagrad"])
def test_sgd_and_adagrad_take_the_dense_steps_whatever_the_ids(rule):
    for seed, limits in enumerate([*ID_RANGES.values(), (ROWS, 2 * ROWS), (0, ROWS)]):
        assert_as_dense(loss, X0, ratings(seed, 24, *limits), rule)


def test_clipping_schedules_partitions_validation_and_a_short_batch():
    labels = {"users": "table", "items": "table", "mix": "rest"}
    rules = {"table": optax.adagrad(optax.linear_schedule(0.3, 0.01, 5)), "rest": optax.lamb(0.1)}
    rule = optax.chain(optax.clip_by_global_norm(0.5), optax.partition(rules, labels))
    logs = []
    options = {"validation": ratings(1), "log": lambda _, x: logs.append(x.get("grad_l2"))}
    assert_as_dense(loss, X0, ratings(count=17), rule, **options)
    assert_close(logs[: len(logs) // 2], logs[len(logs) // 2 :])


def test_microbatches_with_weights_state_and_aux():
    def masked(p, batch, state):
        mask = batch["y"] > 0
        each = errors(p, batch)
        return (each * mask).sum() / mask.sum(), (state + 1, {"each": each})

    data = ratings()
    data["y"][:3] = data["y"][8:16] = -1  # a piece and a batch whose mean is 0/0
    options = {"weight": lambda batch: (batch["y"] > 0).sum(), "state": 0, "has_aux": True}
    assert_as_dense(masked, X0, data, optax.adagrad(0.1), microbatch=3, **options)


DECAYING = lazy(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1)))


def after_decaying(x, grad):
    """One step of `DECAYING`, which shows the rows that it took to be read."""
    is_read = np.any(grad, axis=tuple(range(1, x.ndim)), keepdims=True)
    return x - 0.1 * np.where(is_read, grad + 0.5 * x, 0)


GATHERS = {
    "index": lambda table, ids: table[ids],
    "index by a matrix": lambda table, ids: table[ids.reshape(2, 4)],
    "small integers": lambda table, ids: table[ids.astype(jnp.uint8)],
    "one row": lambda table, ids: table[ids[0]],
    "twice and a fixed row": lambda table, ids: table[ids] * table[ids[::-1]] + table[1],
    "take": lambda table, ids: jnp.take(table, ids, axis=0, fill_value=0.5),
    "take, wrapped": lambda table, ids: jnp.take(table, ids, axis=0, mode="wrap"),
    "take_along_axis": lambda table, ids: jnp.take_along_axis(table, ids[:, None] % ROWS, 0),
    "mapped to the last axis": lambda table, ids: jax.vmap(lambda i: table[i], out_axes=1)(ids),
    "jitted": jax.jit(lambda table, ids: table[ids]),
    "ids from rows": lambda table, ids: table[table[ids].argmax(1)],
    "partly stopped": lambda table, ids: table[ids] * jax.lax.stop_gradient(table)[ids + 1],
    "equinox": lambda table, ids: jax.vmap(eqx.nn.Embedding(weight=table))(ids),
    "linen": lambda table, ids: nn.Embed(ROWS, WIDTH).apply(
        {"params": {"embedding": table}}, ids % ROWS
    ),
}


def test_every_kind_of_gather_moves_the_rows_that_have_a_gradient_and_no_others():
    weights = normal(5, 8 * WIDTH)

    def total(tables, ids):
        rows = (gather(tables[name], ids).ravel() for name, gather in GATHERS.items())
        return sum(jnp.sin(x) @ weights[: len(x)] for x in rows)

    x0, gradient = dict.fromkeys(GATHERS, X0["users"]), jax.jit(jax.grad(total))
    for seed, limits in enumerate(ID_RANGES.values()):
        ids = ratings(seed, 8, *limits)["user"]
        got = jaxgd.train(total, x0, ids, DECAYING, sampling="sequential", steps=1).params
        for name, grad in gradient(x0, ids).items():
            expected = after_decaying(x0[name], grad)
            np.testing.assert_allclose(got[name], expected, atol=1e-6, err_msg=name)


def test_an_nnx_embedding_that_computes_in_half_precision():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Embed(ROWS, WIDTH, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    ids, before = np.array([3, 5, 3]), np.array(model.embedding[...])
    rule = lazy(optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.5)))
    after = jaxgd.train(lambda m, x: m(x).astype(float).sum(), model, ids, rule, steps=1).params
    expected = before.copy()
    expected[[3, 5]] = 0.5 * before[[3, 5]] - [[1.0], [0.5]]
    assert_close(after.embedding[...], expected)


def test_a_sparse_batch_times_a_vector_and_a_matrix():
    x = scipy.sparse.random(
        24, ROWS - 10, density=0.1, random_state=0, dtype=np.float32, format="csr"
    )
    x.resize(24, ROWS)

    def squares(p, batch):
        x, y = batch
        return jnp.mean((x @ p["w"] + jnp.tanh(x @ p["v"]).sum(1) + p["b"] - y) ** 2)

    x0, data = {"w": normal(0, ROWS), "v": X0["users"], "b": np.float32(0)}, (x, normal(1, 24))
    options = {"batch_size": 24, "steps": 1, "microbatch": 12, "weight": lambda batch: 12}
    got = jaxgd.train(squares, x0, data, DECAYING, **options).params
    for name, grad in jax.jit(jax.grad(squares))(x0, (x.toarray(), data[1])).items():
        assert_close(got[name], after_decaying(x0[name], grad))


def test_a_run_resumes_bit_for_bit_and_not_as_a_dense_one(tmp_path):
    def run(rule, steps, **options):
        return jaxgd.train(loss, X0, ratings(), rule, batch_size=8, steps=steps, **options)

    whole = run(lazy(ADAMW), 11)
    run(lazy(ADAMW), 4, checkpoint=tmp_path)
    resumed = run(lazy(ADAMW), 11, checkpoint=tmp_path)
    pair = ([x.params, x.rule_state, x.history.value] for x in (whole, resumed))
    jax.tree.map(np.testing.assert_array_equal, *pair)
    with pytest.raises(ValueError, match="the kind of update is 'dense', but was 'lazy'"):
        run(ADAMW, 12, checkpoint=tmp_path)


@pytest.mark.filterwarnings("ignore:.*edge of its grid")
def test_a_study_maps_lazy_runs():
    def rule(rate):
        return lazy(optax.adamw(rate, weight_decay=0.1))

    study = jaxgd.sweep(loss, X0, rule, {"rate": [0.05, 0.01]}, data=ratings(), **OPTIONS)
    rate = study.best.settings["rate"]
    expected = lazy_adam_by_hand(ratings(), rate)[0]
    np.testing.assert_allclose(study.best.result.params["users"], expected["users"], atol=2e-5)


def test_a_traced_run_has_a_derivative():
    def read_row(rate):
        rule, ids = lazy(optax.sgd(rate)), np.array([1, 1, 1])
        run = jaxgd.train(
            lambda t, i: jnp.mean(t[i] ** 2) / 2, jnp.ones(4), ids, rule, batch_size=2, epochs=2
        )
        return run.params[1]

    assert_close(jax.jit(jax.value_and_grad(read_row))(0.1), (0.9**4, -4 * 0.9**3))


def test_a_jitted_loss_sees_the_value_that_it_captures_now():
    scale = [1.0]

    @jax.jit
    def scaled(table, ids):
        return scale[0] * table[ids].sum()

    for scale[0] in (1.0, 2.0):
        result = jaxgd.train(scaled, np.zeros(5), np.array([2]), lazy(optax.sgd(1.0)), steps=1)
        assert list(result.params) == [0, 0, -scale[0], 0, 0]


def test_elsewhere_it_is_the_rule_itself():
    grad = jax.grad(loss)(X0, ratings())
    got, expected = (x.update(grad, x.init(X0), X0) for x in (lazy(ADAMW), ADAMW))
    jax.tree.map(np.testing.assert_array_equal, got, expected)
