"""Means over tokens, and counts, when a batch or the validation data is cut into pieces."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from tests.train.problems import assert_same_bits, regression, squared_error, untimed

SGD = optax.sgd(1.0)


def tokens(lengths, targets):
    mask = np.arange(10) < np.array(lengths)[:, None]
    return np.broadcast_to(np.array(targets, float).reshape(len(mask), -1), mask.shape), mask


def masked_mean(p, batch):
    targets, mask = batch
    return jnp.sum(mask * (p - targets) ** 2 / 2) / mask.sum()


def unmasked(batch):
    return batch[1].sum()


def mean_target(data):
    return data[0][data[1]].mean()


UNEVEN = tokens([1, 1, 10, 10], [0, 0, 1, 1])


def test_a_weight_gives_the_mean_over_tokens():
    options = {"weight": unmasked, "sampling": "sequential", "steps": 1}
    stepped = jaxgd.train(masked_mean, 0.0, UNEVEN, SGD, batch_size=4, microbatch=2, **options)
    assert_allclose([stepped.params, stepped.train_loss], [20 / 22, 10 / 22], rtol=1e-14)
    scored = jaxgd.train(masked_mean, 0.0, UNEVEN, SGD, batch_size=2, validation=UNEVEN, **options)
    assert_allclose(scored.history.validation[0], 10 / 22, rtol=1e-14)


@pytest.mark.parametrize(("batch_size", "microbatch"), [(12, 1), (12, 5), (5, None), (7, 3)])
def test_a_masked_mean_does_not_depend_on_how_rows_are_split(batch_size, microbatch):
    def loss(p, batch):
        return masked_mean(p, batch), {"target": jnp.sum(batch[0] * batch[1]) / unmasked(batch)}

    for seed in range(6):
        rng = np.random.default_rng(seed)
        lengths = rng.integers(1, 11, 12) * (rng.random(12) < 0.6)  # whole pieces may be masked
        data = tokens(lengths, rng.normal(size=(12, 10)))
        options = {"batch_size": batch_size, "microbatch": microbatch, "weight": unmasked}
        options |= {"has_aux": True, "validation": data, "seed": seed}
        still = jaxgd.train(loss, 0.0, data, optax.sgd(0.0), record_every=100, **options)
        value, target = np.mean(data[0][data[1]] ** 2) / 2, mean_target(data)
        assert_allclose([still.value, still.train_loss, still.history.value[-1]], value)
        assert_allclose(still.history.metrics["target"][-1], target)
        assert_allclose(still.history.validation_metrics["target"], target)
        if batch_size == 12:
            assert_allclose(jaxgd.train(loss, 0.0, data, SGD, **options).params, target)


def test_a_batch_of_no_weight_adds_nothing():
    def loss(p, batch, *, state):
        return masked_mean(p, batch), state + masked_mean(p, batch)

    data, options = tokens([0, 3, 0], [5, 2, 7]), {"batch_size": 1, "sampling": "sequential"}
    result = jaxgd.train(loss, 0.0, data, SGD, weight=unmasked, state=0.0, **options)
    assert result.status == jaxgd.Status.MAX_STEPS
    assert (result.params, result.state, result.train_loss) == (2, 2, 2)
    assert_array_equal(result.history.value, [np.nan, np.nan, 2, np.nan])


def test_weights_hold_under_vmap():
    def run(x0, **options):
        options |= {"batch_size": 4, "microbatch": 2, "sampling": "sequential"}
        return jaxgd.train(masked_mean, x0, UNEVEN, SGD, **options)

    weighted = jax.vmap(lambda x0: run(x0, weight=unmasked, validation=UNEVEN))(jnp.zeros(2))
    assert_allclose(weighted.params, 20 / 22, rtol=1e-6)
    assert_allclose(weighted.history.validation[:, 0], 10 / 22, rtol=1e-6)
    with pytest.warns(RuntimeWarning, match="weight="):
        refused = jax.jit(lambda x0: run(x0, validation=UNEVEN))(jnp.zeros(()))
    assert refused.status == jaxgd.Status.DIVERGED and "weight=" in refused.message


@pytest.mark.parametrize("microbatch", [1, 2, 3])
def test_microbatches_of_a_masked_mean_need_a_weight(microbatch, tmp_path):
    for seed in range(6):
        options = {"microbatch": microbatch, "seed": seed, "checkpoint": tmp_path}
        with pytest.raises(ValueError, match="weight="):
            jaxgd.train(masked_mean, 0.0, UNEVEN, SGD, batch_size=4, **options)
    assert not list(tmp_path.glob("step-*"))


def test_a_masked_mean_is_noticed_when_the_start_or_the_first_rows_hide_it():
    level_at_start = tokens([1, 1, 10, 10], [-1, -1, 1, 1])
    with pytest.raises(ValueError, match="weight="):
        jaxgd.train(masked_mean, 0.0, level_at_start, optax.sgd(0.5), batch_size=4, microbatch=3)
    even = tokens([10] * 6, [0, 0, 0, 1, 1, 1])

    def batches():
        yield from [even] * 3 + [UNEVEN] * 40

    with pytest.raises(ValueError, match="weight=") as caught:
        jaxgd.train(masked_mean, 0.0, batches(), optax.sgd(0.1), microbatch=2, steps=43)
    assert caught.value.result.steps > 0


def test_a_masked_mean_beside_a_sparse_matrix_is_noticed():
    x, y = regression(rows=8)
    mask = np.arange(8) % 3 == 0

    def loss(w, batch):
        return jnp.sum((batch[2] + 0.1) * (batch[0] @ w - batch[1]) ** 2) / (batch[2] + 0.1).sum()

    data = scipy.sparse.csr_array(x), y, mask
    with pytest.raises(ValueError, match="weight="):
        jaxgd.train(loss, np.zeros(3), data, optax.sgd(0.01), microbatch=4)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_validation_of_a_masked_mean_warns_once(batch_size):
    options = {"batch_size": batch_size, "validation": UNEVEN, "epochs": 4}
    with pytest.warns(RuntimeWarning, match="weight=") as caught:
        jaxgd.train(masked_mean, 0.0, UNEVEN, optax.sgd(0.1), **options)
    assert len(caught) == 1


def test_validation_of_batches_that_are_padded_to_different_lengths_warns():
    class Buckets:
        def __iter__(self):
            return ((np.full((2, n), n / 10), np.ones((2, n), bool)) for n in (1, 10))

    with pytest.warns(RuntimeWarning, match="weight="):
        jaxgd.train(masked_mean, 0.0, Buckets(), SGD, validation=Buckets())
    result = jaxgd.train(masked_mean, 0.0, Buckets(), SGD, validation=Buckets(), weight=unmasked)
    assert_allclose(result.history.validation[0], (2 * 0.1**2 + 20) / 2 / 22)


def test_a_few_heavy_rows_are_noticed():
    def loss(p, batch):
        return jnp.average((p - batch[0]) ** 2, weights=batch[1])

    for seed in range(5):
        labels = np.random.default_rng(seed).permutation(400) < 3
        data = 1.0 * labels, 1 + 99.0 * labels
        with pytest.raises(ValueError, match="weight="):
            jaxgd.train(loss, 0.0, data, optax.sgd(0.1), batch_size=200, microbatch=4)
        with pytest.warns(RuntimeWarning, match="weight="):
            jaxgd.train(loss, 0.0, data, optax.sgd(0.1), batch_size=8, validation=data)


def test_a_masked_mean_in_half_precision_is_noticed_though_its_rows_have_one_loss():
    def loss(p, batch):
        return masked_mean(*optax.tree.cast((p, batch), jnp.bfloat16))

    with pytest.raises(ValueError, match="weight="):
        jaxgd.train(loss, jnp.zeros(()), tokens([1, 10], [-1, 1]), SGD, microbatch=1)


def test_microbatches_of_a_sum_are_refused():
    with pytest.raises(ValueError, match="not a mean over rows"):
        jaxgd.train(lambda p, y: jnp.sum((p - y) ** 2), 0.0, np.arange(8.0), SGD, microbatch=2)


def test_microbatches_whose_rows_interact_are_refused_or_with_statistics_warned_of():
    def contrastive(w, x):
        return -jnp.mean(jnp.diag(jax.nn.log_softmax((x * w) @ x.T)))

    def with_state(w, x, *, state):
        return contrastive(w, x), state

    call = np.ones(3), regression(rows=16)[0], optax.sgd(0.01)
    with pytest.raises(ValueError, match="not a mean over rows"):
        jaxgd.train(contrastive, *call, microbatch=4)
    with pytest.warns(RuntimeWarning, match="rows interact"):
        jaxgd.train(with_state, *call, microbatch=4, state=0.0)


def test_means_over_rows_pass_in_silence():
    def noisy(w, batch, *, key):
        x, y = (x.astype(jnp.bfloat16) for x in batch)
        x = x * jax.random.bernoulli(key, 0.5, x.shape)
        return jnp.float32(jnp.mean((x @ w.astype(x.dtype) - y) ** 2)) + jnp.linalg.norm(w + 1)

    rule, data = optax.sgd(0.01), regression(dtype=np.float32)
    packed = tokens([7] * 8, np.arange(8) + 1e3)
    with warnings.catch_warnings(action="error"):
        jaxgd.train(noisy, jnp.zeros(3), data, rule, keyed=True, microbatch=7, epochs=5)
        options = {"batch_size": 4, "microbatch": 2, "validation": packed, "epochs": 20}
        result = jaxgd.train(masked_mean, jnp.zeros(()), packed, SGD, **options)
    assert 1000 < result.params < 1007


@pytest.mark.parametrize(
    ("weight", "error", "words"),
    [
        (lambda batch: batch[1].sum(1), TypeError, "one real number"),
        (lambda batch: unmasked(batch) - 5, ValueError, "not negative"),
        (lambda batch: jnp.inf, ValueError, "finite"),
        (3, TypeError, "weight"),
    ],
)
def test_a_bad_weight_is_refused(weight, error, words):
    with pytest.raises(error, match=words):
        jaxgd.train(masked_mean, 0.0, UNEVEN, SGD, batch_size=4, microbatch=1, weight=weight)


def test_a_weighted_run_resumes_and_belongs_to_its_weight(tmp_path):
    def run(steps, **options):
        options = {"weight": unmasked, "batch_size": 3, "microbatch": 2} | options
        return jaxgd.train(masked_mean, 0.0, UNEVEN, optax.adam(0.1), steps=steps, **options)

    run(3, checkpoint=tmp_path)
    resumed, unbroken = run(7, checkpoint=tmp_path), run(7)
    assert_same_bits(*[(x.params, untimed(x.history)) for x in (resumed, unbroken)])
    for other in (None, lambda batch: unmasked(batch) + 1):
        with pytest.raises(ValueError, match="another run.*weight"):
            run(9, checkpoint=tmp_path, weight=other)


@pytest.mark.parametrize("microbatch", [4, 5])
def test_counts_in_aux_are_those_of_the_whole_batch(microbatch):
    def loss(w, batch):
        signs = jnp.int32(batch[1] > 0)
        aux = {
            "signs": jnp.bincount(signs, length=2),
            "positive": signs.sum(),
            "rows": len(signs),
            "each": signs,
        }
        return squared_error(w, batch), aux | {"constant": jnp.arange(3)}

    data, options = regression(rows=12), {"has_aux": True, "sampling": "sequential"}
    aux = jaxgd.train(loss, np.zeros(3), data, optax.sgd(0.1), microbatch=microbatch, **options).aux
    signs = data[1] > 0
    assert_array_equal(aux["signs"], np.bincount(signs))
    assert_array_equal(aux["each"], signs)
    assert_array_equal(aux["constant"], [0, 1, 2])
    assert (aux["positive"], aux["rows"]) == (signs.sum(), 12)


@pytest.mark.parametrize(
    "entry", [lambda y: jnp.int32(100 * y).max(keepdims=True), lambda y: (y > 0).any(keepdims=True)]
)
def test_whole_numbers_in_aux_that_do_not_add_up_are_refused(entry):
    def loss(w, batch):
        return squared_error(w, batch), entry(batch[1])

    with pytest.raises(ValueError, match="with microbatch.*aux"):
        jaxgd.train(loss, np.zeros(3), regression(12), optax.sgd(0.1), has_aux=True, microbatch=4)
