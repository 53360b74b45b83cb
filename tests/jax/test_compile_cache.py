import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgd._core import precision
from jaxgd._jax import launch as cache
from jaxgd._jax.launch import launch
from jaxgd._jax.staging import stage


def value_and_grad(staged, x):
    return jax.value_and_grad(staged)(x)


def evaluate(fun, x=1.0, float64=False):
    def work():
        point = jnp.asarray(x, float)
        return tuple(map(float, launch(value_and_grad, stage(fun, point, derivatives=1), point)))

    with precision.scope(float64):
        return work()


def test_a_fresh_closure_over_new_data_compiles_nothing(compilations):
    def make(data):
        return lambda x: jnp.sum(jax.nn.relu(x * data))

    evaluate(make(np.ones(3)))
    with compilations() as seen:
        assert evaluate(make(np.full(3, 2.0))) == (6, 6)
    assert not seen


@pytest.mark.parametrize("float64", [False, True])
def test_captured_values_are_read_on_each_call(float64):
    captured = {"scale": 3.0, "data": np.ones(2)}

    def fun(x):
        return captured["scale"] * jnp.sum(x * captured["data"])

    assert evaluate(fun, float64=float64)[0] == 6
    captured["scale"] = 7.0
    assert evaluate(fun, float64=float64)[0] == 14
    captured["data"][0] = 2
    assert evaluate(fun, float64=float64)[0] == 21


def test_numbers_that_print_alike_are_told_apart():
    assert evaluate(lambda x: x * (1 + 1e-15), float64=True)[0] > 1
    assert evaluate(lambda x: x * (1 - 1e-15), float64=True)[0] < 1
    assert evaluate(lambda x: x / 0.0)[0] == np.inf
    assert evaluate(lambda x: x / -0.0)[0] == -np.inf


@pytest.mark.parametrize("asarray", [np.asarray, jnp.asarray])
def test_jitted_functions_with_different_data_are_told_apart(asarray):
    for middle in (0, 5):
        data = asarray(np.r_[np.zeros(2000), middle, np.zeros(2000)])
        assert evaluate(jax.jit(lambda x, data=data: jnp.sum(x * data)))[0] == middle


@pytest.mark.parametrize("slope", [2.0, 3.0, np.array([4.0, 0]), np.array([5.0, 0])])
def test_custom_derivatives_with_equal_values_are_told_apart(slope):
    fun = jax.custom_vjp(lambda x: x * 1.0)
    fun.defvjp(lambda x: (fun(x), None), lambda _, g: (jnp.sum(g * slope),))
    assert evaluate(fun) == (1, np.sum(slope))


@pytest.mark.parametrize("slope", [2.0, 3.0])
def test_a_new_rule_for_a_function_of_jax_is_told_apart(slope):
    assert evaluate(lambda x: jnp.logaddexp(x, 1.0))[1] == pytest.approx(0.5)
    fun = jax.custom_jvp(jnp.logaddexp)
    fun.defjvp(lambda xs, tangents: (fun(*xs), slope * tangents[0]))
    assert evaluate(lambda x: fun(x, 1.0))[1] == slope


@pytest.mark.parametrize("offset", [1, 2])
def test_callbacks_are_told_apart(offset):
    def fun(x):
        shape = jax.ShapeDtypeStruct((), jnp.float32)
        return x + jax.pure_callback(lambda: np.float32(offset), shape)

    assert evaluate(fun)[0] == 1 + offset


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("combine", [jnp.dot, lambda a, b: jnp.sum(a * b)])
def test_float32_and_float64_calls_alternate_over_one_captured_array(jitted, combine):
    data = np.array([1 / 3, 1 / 7])

    def fun(x):
        return combine(x * jnp.ones(2), data)

    users_own = jax.jit(fun)
    for _ in range(2):
        assert users_own(1.0).dtype == jnp.float32
        assert evaluate(users_own if jitted else fun, float64=True)[0] == data.sum()
        assert jax.jit(lambda x: x * data)(1.0).dtype == jnp.float32


def test_the_callers_own_compilations_survive_an_ordinary_call(compilations):
    users_own = jax.jit(lambda x: x + 1)
    users_own(1.0)
    wide, narrow = np.ones(3), np.ones(3, np.float32)

    def fun(x):
        return jnp.sum(jax.nn.softplus(x * wide * narrow) + np.zeros(3, np.float32))

    evaluate(fun, float64=True)
    with compilations() as seen:
        users_own(1.0)
    assert not seen


def test_the_cache_keeps_none_of_the_callers_arrays():
    data = jnp.arange(11.0)
    alive = weakref.ref(data)
    evaluate(lambda x, data=data: jnp.sum(x * data))
    del data
    gc.collect()
    assert alive() is None


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_SIZE", 2)
    monkeypatch.setattr(cache, "_executables", type(cache._executables)())
    assert [evaluate(lambda x, k=k: x + k)[0] for k in range(4)] == [1, 2, 3, 4]
    assert len(cache._executables) == 2
