"""How many runs a study makes at once: few enough to lose, and none that pays for another."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._studies import tuning
from tests.studies.problems import any_winner, rates

pytestmark = any_winner

MATRIX = np.ones((100, 100), np.float32)


def quadratic(x, batch=MATRIX):
    return jnp.mean((batch @ x) ** 2)


@pytest.fixture
def runs_in_a_group(monkeypatch, on_the_cpu):
    """The size of the first group of a sweep of 60 rates, which is not run."""

    def stop(program, tables, shape, *_):
        raise LookupError(shape.rows * shape.width)

    def size(rule=optax.sgd, fun=quadratic, **options):
        with pytest.raises(LookupError) as raised:
            jaxgd.sweep(fun, jnp.ones(100), rule, rates(*np.arange(1, 61) / 1e3), **options)
        return raised.value.args[0]

    monkeypatch.setattr(tuning, "run_groups", stop)
    return size


def searching(learning_rate):
    return optax.chain(optax.sgd(learning_rate), optax.scale_by_backtracking_linesearch(5))


@pytest.mark.parametrize("options", [{}, {"rule": searching}, {"data": MATRIX, "batch_size": 100}])
def test_long_runs_are_made_in_smaller_groups(runs_in_a_group, options):
    # A step is 20,000 multiplications, so a run of three million takes seconds on any CPU.
    assert runs_in_a_group(steps=3000, **options) == 60
    assert runs_in_a_group(steps=3_000_000, **options) <= 10


def test_a_very_long_run_has_a_group_nearly_to_itself_unless_the_caller_chooses(runs_in_a_group):
    assert runs_in_a_group(steps=10**9) <= 3
    assert runs_in_a_group(steps=10**9, runs_at_once=20) == 20


def every_so_often(refresh):
    """Descent whose rate is `refresh(rate)`, which is computed only at an interval."""

    def make(learning_rate, interval=10):
        def update(grad, state, params=None):
            count, rate = state
            rate = jax.lax.cond(count % interval == 0, refresh, lambda x: x, rate)
            return -rate * grad, (count + 1, rate)

        return optax.GradientTransformation(
            lambda _: (jnp.int32(0), jnp.float32(learning_rate)), update
        )

    return make


@pytest.mark.parametrize(
    ("data", "intervals"), [(None, [10]), (None, [4, 10, 40]), (MATRIX, [4, 10, 40])]
)
def test_each_setting_pays_only_for_the_branches_that_it_takes(compilations, data, intervals):
    calls = []

    def halved(rate):
        def on_the_host(x):
            calls.append(x)
            return x / np.float32(2)

        return jax.pure_callback(on_the_host, rate, rate, vmap_method="sequential")

    grid = rates(0.001, 0.002) | {"interval": intervals}
    x0 = np.ones(100, np.float32)
    with compilations() as seen:
        study = jaxgd.sweep(quadratic, x0, every_so_often(halved), grid, steps=40, data=data)
    assert len(seen) <= 2  # the run, and perhaps a conversion; not one for each interval
    assert len(calls) == 2 * sum(40 // interval for interval in intervals)
    for candidate in study.candidates:
        rate, interval = candidate.settings.values()
        factors = 1 - 200 * rate / 2 ** (1 + np.arange(40) // interval)
        assert_allclose(candidate.result.params, np.prod(factors), rtol=1e-3, atol=1e-7)


def test_only_a_branch_that_is_costly_and_mapped_takes_the_runs_apart(runs_in_a_group):
    def by_eigenvalues(rate):
        return jnp.linalg.eigvalsh(rate * MATRIX)[-1]

    assert runs_in_a_group(every_so_often(by_eigenvalues), steps=100) == 1
    assert runs_in_a_group(every_so_often(jnp.sqrt), steps=100) == 60
    # In `train` the runs share their count of steps, so they skip the branch together.
    assert runs_in_a_group(every_so_often(by_eigenvalues), steps=100, data=MATRIX) == 60


def test_a_cpu_maps_no_convolution_and_no_costly_step_unless_its_work_is_shared(runs_in_a_group):
    def with_own_products(x, batch):
        return jnp.mean(jnp.tanh(jnp.tile(batch, (30, 1)) * x @ MATRIX))

    def on_frozen_features(x, batch):
        return quadratic(x, jnp.tanh(jnp.tile(batch, (30, 1)) @ MATRIX @ MATRIX)[:10])

    def convolved(x, batch):
        return jnp.mean(jnp.convolve(batch[0], x[:3]) ** 2)

    options = {"steps": 10, "data": MATRIX, "batch_size": 100}
    assert runs_in_a_group(fun=with_own_products, **options) == 1
    assert runs_in_a_group(fun=on_frozen_features, **options) > 1
    assert runs_in_a_group(fun=convolved, **options) == 1
