"""What only an accelerator would run, run on whichever device is here."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import boosting
from jaxgd._core import driver, hardware, trees
from jaxgd._core.trees import max_abs
from jaxgd._jax import launch
from jaxgd._jax.products import in_full_precision, sum_by_cell
from jaxgd._models.additive import device
from jaxgd._models.design.matrix import Dense, Sparse


@pytest.fixture(autouse=True)
def as_an_accelerator(monkeypatch):
    monkeypatch.setattr(hardware, "CPU", hardware.ACCELERATOR)


@jax.enable_x64(True)
def test_sums_by_cell_are_exact_in_any_order_and_at_any_scale():
    rng, summed = np.random.default_rng(0), jax.jit(lambda *x: sum_by_cell(*x, 4))
    cell = rng.integers(3, size=1000)
    terms = rng.normal(size=(1000, 2)) * [1e-200, 1e200] * 1e-12 ** cell[:, None]
    sums, order = summed(terms, cell), rng.permutation(1000)
    assert_array_equal(summed(terms[order], cell[order]), sums)
    assert_allclose(sums, [list(map(math.fsum, terms[cell == i].T)) for i in range(4)], rtol=1e-15)
    assert np.isnan(summed(terms * [np.inf, 1], cell)[:, 0]).all()
    assert_array_equal(jax.grad(lambda x: summed(x, cell)[1, 0])(terms)[:, 0], cell == 1)


@pytest.mark.parametrize("turns", [0, 5, 16, 37])
def test_a_loop_in_groups_stops_at_its_own_turn(turns):
    count, total = hardware.while_loop(lambda x: x[0] < turns, lambda x: (x[0] + 1, sum(x)), (0, 0))
    assert (count, total) == (turns, sum(range(turns)))


@pytest.mark.parametrize("extreme", [-7.0, np.nan])
def test_the_largest_entry_is_found_in_any_leaf(extreme):
    if np.isnan(extreme) and trees._MAX_SKIPS_NAN and jax.default_backend() == "cpu":
        pytest.skip("this JAX's CPU cannot stand in for an accelerator, as its maximum skips NaN")
    shapes, largest = [(), (0,), (5,), (5,), (300, 40), (2, 9000, 3), (20_000,)], jax.jit(max_abs)
    for place in (0, *range(2, len(shapes))):
        tree = [np.ones(shape, np.float32) for shape in shapes]
        tree[place].reshape(-1)[-1] = extreme
        assert_array_equal(largest(tree), jnp.abs(extreme))


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_boosted_splines_are_the_cpus(family, monkeypatch):
    def fit():
        with mock.patch.dict(launch._executables, clear=True):
            learners = {"x0": boosting.spline()}
            return boosting.fit(x, y, family=family, learners=learners, steps=40).predict(x)

    x = np.random.default_rng(0).normal(size=(300, 3))
    y = 1.0 * (np.sin(3 * x[:, 0]) + x[:, 1] > 0)
    accelerated = fit()
    monkeypatch.undo()
    assert_allclose(accelerated, fit(), rtol=1e-9)


def test_full_precision_is_asked_for_only_where_products_lack_it(monkeypatch):
    def precision_inside():
        with in_full_precision():
            return jax.default_matmul_precision.value

    assert precision_inside() == "highest"
    with jax.default_matmul_precision("bfloat16"):
        assert precision_inside() == "bfloat16"
    monkeypatch.undo()
    with jax.default_device(jax.devices("cpu")[0]):
        assert precision_inside() is None


@pytest.mark.parametrize("size, steps_in_chunk", [(2, 16), (400, 1)])
def test_a_slow_chunk_is_a_whole_group_unless_the_step_factorises(
    monkeypatch, size, steps_in_chunk
):
    def largest_eigenvalue(x):
        return jnp.linalg.eigvalsh(jnp.diag(x))[-1] ** 2

    monkeypatch.setattr(driver, "CHUNK_SECONDS", 0)  # so the pacer asks for one step at a time
    ends, start, steps = [], jnp.linspace(1, 2, size), 3 * steps_in_chunk
    options = {"tol": 0, "max_steps": steps, "callback": lambda x: ends.append(int(x.steps))}
    jaxgd.minimize(largest_eigenvalue, start, optax.sgd(1e-3), **options)
    assert ends == [steps_in_chunk, 2 * steps_in_chunk, steps]


@pytest.mark.parametrize("kind", [Dense, lambda x: Sparse(scipy.sparse.csr_array(x))])
@jax.enable_x64(True)
def test_a_design_matrix_stays_on_the_host_if_it_does_not_fit(monkeypatch, kind):
    x = np.random.default_rng(0).normal(size=(1000, 8))
    matrix = kind(x)
    monkeypatch.setattr(device, "SMALLEST_TO_MOVE", 0)
    assert isinstance(device.placed(matrix), device.OnDevice)
    monkeypatch.setattr(hardware, "free_bytes", lambda _: x.nbytes)
    assert device.placed(matrix) is matrix


@jax.enable_x64(True)
def test_a_gram_product_makes_no_wide_copy_of_the_matrix():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((4000, 30), np.float32), rng.random(4000)
    assert_allclose(device.OnDevice(Dense(x)).gram(weights), x.T * weights @ x, rtol=1e-10)
    shapes = jax.ShapeDtypeStruct((2**20, 32), np.float32), jax.ShapeDtypeStruct((2**20,), float)
    needed = jax.jit(device._gram).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert needed < trees.total_bytes(shapes[0]) / 4
