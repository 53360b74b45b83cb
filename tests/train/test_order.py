import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxgd
from jaxgd._train.data.order import SAMPLINGS, Order, seed_words


def epoch(order, seed, number=0):
    steps = order.epoch_steps
    return order.indices(seed_words(seed), number * steps, steps).ravel()[: order.rows]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    rows=st.integers(1, 300) | st.integers(1, 40_000),
    batch_size=st.integers(1, 70),
    sampling=st.sampled_from(["shuffle", "blocks", "sequential"]),
    seed=st.integers(0, 2**64 - 1),
    number=st.integers(0, 1000),
)
def test_an_epoch_holds_each_row_once(rows, batch_size, sampling, seed, number):
    seen = epoch(Order(rows, batch_size, sampling), seed, number)
    np.testing.assert_array_equal(np.sort(seen), np.arange(rows))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    rows=st.integers(1, 2000),
    batch_size=st.integers(1, 70),
    sampling=st.sampled_from(["shuffle", "blocks", "sequential"]),
)
def test_an_evened_epoch_holds_the_same_rows_in_no_tiny_batch(rows, batch_size, sampling):
    order = Order(rows, batch_size, sampling, last_batch="even")
    sizes = [order.size] * (order.epoch_steps - len(order.tail)) + list(order.tail)
    steps = order.indices(seed_words(3), order.epoch_steps, order.epoch_steps)
    seen = np.concatenate([step[:size] for step, size in zip(steps, sizes, strict=True)])
    np.testing.assert_array_equal(seen, epoch(Order(rows, batch_size, sampling), 3, 1))
    assert min(sizes) > order.size / 4


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("rows", [7, 1500])
def test_rows_depend_only_on_seed_and_step(sampling, rows):
    order, words = Order(rows, 64 if rows > 7 else 2, sampling), seed_words(5)
    whole = order.indices(words, 0, 60)
    pieces = [order.indices(words, first, 5) for first in range(0, 60, 5)]
    np.testing.assert_array_equal(np.concatenate(pieces), whole)
    compiled = jax.jit(order.indices, static_argnums=2)(jnp.asarray(words), 13, 47)
    np.testing.assert_array_equal(compiled, whole[13:])


@pytest.mark.parametrize("rows", [2, 3, 4, 5])
def test_tiny_shuffles_are_uniform_over_permutations(rows):
    epochs = Order(rows, rows, "shuffle").indices(seed_words(0), 0, 24_000)
    counts = collections.Counter(map(bytes, epochs))
    assert len(counts) == np.prod(np.arange(1, rows + 1))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("rows", [257, 300, 1025])
def test_computed_shuffles_spread_rows_and_neighbours_evenly(rows):
    epochs = Order(rows, rows, "shuffle").indices(seed_words(1), 0, 4000)
    for draws in (epochs[:, 0], epochs[:, -1], epochs.argmin(axis=1)):
        assert stats.chisquare(np.bincount(draws, minlength=rows)).pvalue > 1e-3
    gaps = np.ravel((epochs[:, 1:200:2] - epochs[:, :200:2]) % rows)
    assert stats.chisquare(np.bincount(gaps, minlength=rows)[1:]).pvalue > 1e-3


@pytest.mark.parametrize("rows", [10**6, 2**20 + 1])
def test_a_large_shuffle_shows_no_pattern_between_places(rows):
    bins = epoch(Order(rows, 1000, "shuffle"), 0).astype(np.int64) * 64 // rows
    for lag in (1, 2, 1024, 2048):
        pairs = (64 * bins[:-lag] + bins[lag:])[np.arange(rows - lag) // lag % 2 == 0]
        assert stats.chisquare(np.bincount(pairs, minlength=64**2)).pvalue > 1e-3


def test_seeds_give_uniform_and_unrelated_shuffles():
    order = Order(300, 1, "shuffle")
    firsts = [order.indices(seed_words(seed), 0, 1)[0, 0] for seed in range(3000)]
    assert stats.chisquare(np.bincount(firsts, minlength=300)).pvalue > 1e-3


def test_draws_with_replacement_are_uniform_and_independent():
    draws = Order(10, 3, "replace").indices(seed_words(2), 0, 50_000)
    for pairs in (10 * draws[:, 0] + draws[:, 1], 10 * draws[:-1:2, 0] + draws[1::2, 0]):
        assert stats.chisquare(np.bincount(pairs, minlength=100)).pvalue > 1e-3


def test_draws_from_a_huge_table_have_no_modulo_bias():
    rows = 3 * 2**29
    draws = Order(rows, 1000, "replace").indices(seed_words(0), 0, 100).ravel()
    assert stats.chisquare(np.bincount(draws // 2**29)).pvalue > 1e-3


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("rows", [10**6 + 1, 2**31 - 1])
def test_late_steps_do_not_wrap(sampling, rows):
    order, step = Order(rows, 1024, sampling), 2**31 - 2**21
    (indices,) = order.indices(seed_words(0), step, 1)
    assert indices.min() >= 0 and indices.max() < rows and len(set(indices)) > 1000
    if sampling == "sequential":
        assert indices[0] == step % order.epoch_steps * 1024


def test_blocks_reads_few_stretches_at_a_time_from_all_over_the_file():
    order = Order(10**7, 512, "blocks", row_numbers=256)
    window = np.sort(order.indices(seed_words(0), 0, 128).ravel())
    assert np.count_nonzero(np.diff(window) > 1) <= 256
    assert np.all(np.bincount(window // 10**6, minlength=10) > 0)


def test_an_integer_seed_is_its_key():
    for key in (jax.random.key(7), jax.random.PRNGKey(7)):
        np.testing.assert_array_equal(seed_words(key), seed_words(7))


@pytest.mark.parametrize("impl", ["philox2x32", "philox4x32", "threefry4x32"])
def test_a_key_of_any_size_is_a_seed(impl):
    def run(seed):
        def loss(p, y, key):
            return jnp.mean((p - y - jax.random.normal(key)) ** 2)

        options = {"seed": seed, "keyed": True, "batch_size": 4}
        return jaxgd.train(loss, 0.0, np.arange(16.0), optax.sgd(0.1), **options).params

    keys = [jax.random.key(number, impl=impl) for number in (3, 4)]
    orders = [Order(16, 16, "shuffle").indices(np.asarray(seed_words(x)), 0, 1) for x in keys]
    assert sorted(orders[0][0]) == list(range(16)) and (orders[0] != orders[1]).any()
    with jax.default_prng_impl(impl):
        assert run(jax.random.PRNGKey(3)) == run(keys[0])
