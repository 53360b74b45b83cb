import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from tests.train.problems import assert_same_bits, batches_of, regression, squared_error

DATA = regression(96, dtype=np.float32)


class Network(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    output: eqx.nn.Linear
    activation: callable

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.hidden = eqx.nn.Linear(3, 16, key=first)
        self.norm = eqx.nn.BatchNorm(16, "batch", momentum=0.8, mode="batch")
        self.dropout = eqx.nn.Dropout(0.1)
        self.output = eqx.nn.Linear(16, "scalar", key=second)
        self.activation = jax.nn.relu

    def __call__(self, x, state, key=None):
        x, state = self.norm(self.hidden(x), state)
        return self.output(self.dropout(self.activation(x), key=key)), state


def network_loss(model, batch, *, state, key=None):
    x, y = batch
    keys = None if key is None else jax.random.split(key, len(x))
    forward = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
    prediction, state = forward(x, state, keys)
    return jnp.mean((prediction - y) ** 2), state


def held_out_loss(model, batch, *, state):
    return network_loss(eqx.nn.inference_mode(model), batch, state=state)[0]


def test_an_equinox_model_with_dropout_and_batch_norm_trains_as_it_is():
    model, state = eqx.nn.make_with_state(Network)(jax.random.key(0))
    held_out = regression(32, seed=1, dtype=np.float32)
    result = jaxgd.train(
        network_loss,
        model,
        DATA,
        optax.adamw(0.03, weight_decay=0.1),
        epochs=40,
        keyed=True,
        state=state,
        validation=held_out,
        validation_loss=held_out_loss,
        patience=10,
    )
    assert result.params.dropout.p == 0.1 and result.params.activation is jax.nn.relu
    assert result.value < 0.05 * result.history.validation[0]
    recomputed = eqx.filter_jit(held_out_loss)(result.params, held_out, state=result.state)
    assert result.value == pytest.approx(float(recomputed), rel=1e-4)


def test_each_step_gets_the_seed_folded_with_its_number():
    def loss(p, batch, key):
        return p**2, jax.random.uniform(key)

    options = {"keyed": True, "has_aux": True, "steps": 5}
    result = jaxgd.train(loss, jnp.ones(()), np.zeros(4), optax.sgd(0.1), seed=9, **options)
    keys = [jax.random.fold_in(jax.random.key(9), step) for step in range(5)]
    assert_array_equal(result.history.metrics[1:], [jax.random.uniform(key) for key in keys])


def test_metrics_are_averaged_by_rows_and_aux_is_the_last_batchs():
    def loss(p, y, state):
        return p**2, (state + 1, {"mean": y.mean(), "large": y.max() > 99, "rows": y})

    options = {"batch_size": 4, "has_aux": True, "state": 0, "record_every": 3}
    result = jaxgd.train(loss, 1.0, np.arange(10.0), optax.sgd(0.1), **options)
    assert result.history.metrics["mean"][-1] == pytest.approx(4.5)
    assert_array_equal(result.history.metrics["large"], [0, 0])
    assert result.history.metrics["rows"] is None
    assert_array_equal(result.aux["rows"], list(batches_of(10, 4, 3))[-1])
    assert result.state == 3


def test_a_state_that_starts_as_an_integer_keeps_its_fractions():
    loss = lambda p, y, state: (p**2, state + y.mean())  # noqa: E731
    assert jaxgd.train(loss, 1.0, np.full(4, 0.25), optax.sgd(0.1), steps=3, state=0).state == 0.75


@pytest.mark.parametrize("trainable", [{"w": True, "frozen": False}, lambda leaf: leaf.ndim == 1])
def test_leaves_outside_trainable_are_untouched_even_by_weight_decay(trainable):
    x0 = {"w": jnp.zeros(3), "frozen": jnp.eye(3)}
    loss = lambda p, batch: squared_error(p["frozen"] @ p["w"], batch)  # noqa: E731
    rule = optax.adamw(0.1, weight_decay=0.1)
    result = jaxgd.train(loss, x0, DATA, rule, epochs=3, trainable=trainable)
    assert_same_bits(result.params["frozen"], x0["frozen"])
    alone = jaxgd.train(squared_error, jnp.zeros(3), DATA, rule, epochs=3)
    assert_allclose(result.params["w"], alone.params, rtol=1e-5)


def test_bfloat16_compute_keeps_float32_parameters():
    def loss(w, batch):
        return squared_error(w.astype(jnp.bfloat16), batch)

    data = jax.tree.map(jnp.bfloat16, DATA)
    result = jaxgd.train(loss, jnp.zeros(3), data, optax.sgd(0.1), epochs=40)
    assert result.params.dtype == jnp.float32
    assert_allclose(result.params, [1, 2, 3], atol=0.05)


def test_a_frozen_numpy_table_can_be_indexed_by_the_batch():
    x, y = DATA
    x0 = {"w": np.zeros(3, np.float32), "table": x}
    loss = lambda p, batch: squared_error(p["w"], (p["table"][batch[0]], batch[1]))  # noqa: E731
    data, trainable = (np.arange(96), y), {"w": True, "table": False}
    result = jaxgd.train(loss, x0, data, optax.sgd(0.1), trainable=trainable)
    plain = jaxgd.train(squared_error, x0["w"], DATA, optax.sgd(0.1))
    assert_allclose(result.params["w"], plain.params, rtol=1e-5)
    assert result.params["table"] is x


def test_an_aux_may_be_squeezed_to_a_scalar_by_a_batch_of_one_row():
    def aux_after(data):
        loss = lambda p, y: (p**2, y.squeeze())  # noqa: E731
        options = {"batch_size": 2, "sampling": "sequential", "has_aux": True}
        return jaxgd.train(loss, jnp.ones(()), data, optax.sgd(0.1), **options).aux

    y = np.arange(3.0)
    for aux in (aux_after(y), aux_after(iter([y[:2], y[2:]])), jax.jit(aux_after)(y)):
        assert aux.tolist() == [2]


def normalised_loss(w, batch, *, state, training=True):
    x, y = batch
    mean, variance = (x.mean(0), x.var(0)) if training else state
    value = jnp.mean(((x - mean) / jnp.sqrt(variance + 1e-5) @ w[:3] + w[3] - y) ** 2)
    return value, (0.9 * state[0] + 0.1 * mean, 0.9 * state[1] + 0.1 * variance)


def test_a_row_or_two_past_the_last_full_batch_do_not_spoil_batch_norm():
    def score(rows):
        return jaxgd.train(
            normalised_loss,
            jnp.zeros(4),
            regression(rows, dtype=np.float32),
            optax.adam(optax.cosine_decay_schedule(0.1, 600)),
            steps=600,
            state=(jnp.zeros(3), jnp.ones(3)),
            validation=regression(64, seed=1, dtype=np.float32),
            validation_loss=lambda w, b, state: normalised_loss(w, b, state=state, training=False)[
                0
            ],
        ).value

    assert max(score(65), score(66)) < 2 * score(64) + 0.05


@pytest.mark.parametrize("wrap", [lambda fit: fit, jax.jit])
@pytest.mark.parametrize(
    "rows, sizes", [(65, [32, 17, 16]), (34, [17, 17]), (72, [32, 20, 20]), (73, [32, 32, 9])]
)
def test_with_state_a_tiny_last_batch_is_evened_out(wrap, rows, sizes):
    def loss(p, numbers, state):
        return p**2 + numbers.mean(), (state.at[numbers].add(1), (len(numbers), numbers))

    def fit(x0):
        options = {"state": jnp.zeros(rows, int), "has_aux": True, "epochs": 3}
        return jaxgd.train(loss, x0, np.arange(rows), optax.sgd(0.1), **options)

    result = wrap(fit)(jnp.zeros(()))
    assert_array_equal(result.history.metrics[0][1:], sizes * 3)
    assert_array_equal(result.state, np.full(rows, 3))
    assert result.train_loss == pytest.approx((rows - 1) / 2) and len(result.aux[1]) == sizes[-1]


class Loader:
    """Numbers its rows in order, in one buffer that it reuses."""

    def __init__(self, sizes, fails=False):
        self.sizes, self.fails = sizes, fails

    def __iter__(self):
        buffer = np.zeros(max(self.sizes), int)
        for size, end in zip(self.sizes, np.cumsum(self.sizes), strict=True):
            buffer[:size] = np.arange(end - size, end)
            yield buffer[:size]
        if self.fails:
            raise OSError("the loader broke")


def count_rows(loader, **options):
    def loss(p, numbers, state):
        return (p - numbers.mean()) ** 2, (state.at[numbers].add(1), len(numbers))

    options |= {"state": jnp.zeros(100, int), "has_aux": True}
    return jaxgd.train(loss, jnp.zeros(()), loader, optax.sgd(0.1), **options)


@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
@pytest.mark.parametrize(
    "given, sizes",
    [
        ([32, 32, 1], [32, 17, 16]),
        ([32, 2], [17, 17]),
        ([32, 32, 16], None),
        ([32, 1, 32, 1], None),
        ([17, 32, 1], None),
        ([1], None),
    ],
)
def test_with_state_a_loaders_tiny_last_batch_is_evened_out(given, sizes, tmp_path):
    result = count_rows(Loader(given), epochs=3)
    assert_array_equal(result.history.metrics[1:], (sizes or given) * 3)
    assert_array_equal(result.state, 3 * (np.arange(100) < sum(given)))
    for steps in range(1, result.steps + 1):
        resumed = count_rows(Loader(given), steps=steps, checkpoint=tmp_path)
    assert resumed.params == result.params


@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
def test_a_loader_that_broke_at_its_tiny_batch_resumes_with_every_row_once(tmp_path):
    with pytest.raises(OSError, match="the loader broke"):
        count_rows(Loader([32, 32], fails=True), checkpoint=tmp_path)
    result = count_rows(Loader([32, 32, 1]), checkpoint=tmp_path)
    assert_array_equal(result.history.metrics[1:], [32, 17, 16])
    assert_array_equal(result.state, np.arange(100) < 65)


def key_loss(p, batch, key):
    return p**2, jax.random.uniform(key)


def draws_of(root):
    return [jax.random.uniform(jax.random.fold_in(root, step)) for step in range(3)]


@pytest.mark.parametrize("wrap", [lambda fit: fit, jax.jit])
@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_the_loss_gets_keys_of_the_seeds_kind(wrap, kind):
    def fit(seed):
        options = {"keyed": True, "has_aux": True, "steps": 3, "seed": seed}
        return jaxgd.train(key_loss, jnp.ones(()), np.zeros(4), optax.sgd(0.1), **options)

    root = jax.random.split(jax.random.key(9, impl=kind))[1]
    assert_array_equal(wrap(fit)(root).history.metrics[1:], draws_of(root))


def test_an_integer_seed_gives_keys_of_jaxs_default_kind():
    call, options = (key_loss, jnp.ones(())), {"keyed": True, "has_aux": True, "steps": 3}
    with jax.default_prng_impl("rbg"):
        expected = {seed: draws_of(jax.random.key(seed)) for seed in (4, 9)}
        for seed in (9, jax.random.PRNGKey(9)):
            result = jaxgd.train(*call, np.zeros(4), optax.sgd(0.1), seed=seed, **options)
            assert_array_equal(result.history.metrics[1:], expected[9])
        options |= {"data": np.zeros(4), "validation_loss": lambda p, _: abs(p), "seeds": [4, 9]}
        study = jaxgd.sweep(*call, optax.sgd, {"learning_rate": [0.1, 0.5, 0.8]}, **options)
    for run in (run for candidate in study.candidates for run in candidate.runs):
        assert_array_equal(run.result.history.metrics[1:], expected[run.seed])


@jax.tree_util.register_pytree_node_class
class Weights:
    """It reads its leaf when it is built, so it can hold nothing but an array or a shape."""

    def __init__(self, w):
        self.w, self.length = w, w.shape[0]

    def tree_flatten(self):
        return (self.w,), self.length

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_a_class_that_reads_its_leaves_trains_and_resumes(tmp_path):
    def loss(model, batch):
        return squared_error(model.w, batch)

    call = loss, Weights(jnp.zeros(3)), DATA, optax.adam(0.1)
    options = {"validation": DATA, "patience": 5, "checkpoint": tmp_path}
    jaxgd.train(*call, epochs=1, **options)
    resumed = jaxgd.train(*call, epochs=2, **options)
    plain = jaxgd.train(squared_error, jnp.zeros(3), DATA, optax.adam(0.1), epochs=2)
    assert_allclose(resumed.params.w, plain.params, rtol=1e-5)


def test_a_callback_may_edit_the_aux_that_it_gets():
    def loss(w, batch):
        return squared_error(w, batch), {"w": w}

    options = {"has_aux": True, "callback": lambda result: result.aux.clear()}
    assert list(jaxgd.train(loss, jnp.zeros(3), DATA, optax.sgd(0.1), **options).aux) == ["w"]
