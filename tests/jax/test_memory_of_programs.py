"""Data that is compiled into a program must not pile up as a caller goes from one to the next."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd._core import precision
from jaxgd._jax import launch
from jaxgd._jax.fingerprint import UNKNOWN_BYTES
from jaxgd._jax.staging import stage

SIZE = 1000  # float32 numbers


@pytest.fixture(autouse=True)
def room_for_two_arrays(monkeypatch):
    monkeypatch.setattr(launch, "MAX_EMBEDDED_BYTES", 2 * 4 * SIZE)
    monkeypatch.setattr(launch, "_executables", type(launch._executables)())
    monkeypatch.setattr(launch, "_hashes_of_dropped", type(launch._hashes_of_dropped)())


@pytest.fixture
def live_executables(monkeypatch):
    """A function that counts the executables which were compiled in the test and still exist."""
    made, compile_ = weakref.WeakSet(), jax.stages.Lowered.compile

    def watched(lowered, *options):
        made.add(compiled := compile_(lowered, *options))
        return compiled

    def count():
        gc.collect()
        return len(made)

    monkeypatch.setattr(jax.stages.Lowered, "compile", watched)
    return count


def data_around(centre):
    return centre + np.linspace(-1, 1, SIZE, dtype=np.float32)


def jitted(centre):
    data = data_around(centre)
    return jax.jit(lambda x, *_: jnp.mean((x - data) ** 2))


def in_a_scan(centre):
    inner = jitted(centre)
    return lambda x: jax.lax.scan(lambda c, _: (inner(c), None), x, length=1)[0]


def in_a_derivative_rule(centre):
    data, fun = data_around(centre), jax.custom_vjp(lambda x: x * x)
    fun.defvjp(lambda x: (x * x, x), lambda x, g: (2 * g * jnp.mean(x - data),))
    return fun


def value_and_grad(staged, x):
    return jax.value_and_grad(staged)(x)


def slope_at_zero(fun):
    with precision.scope(False):
        x = jnp.zeros(())
        return float(launch.launch(value_and_grad, stage(fun, x, derivatives=1), x)[1])


def by_minimize(fun):
    return jaxgd.minimize(fun, jnp.zeros(()), optax.sgd(0.5), tol=0, max_steps=2).params


def by_train(fun):
    return jaxgd.train(fun, jnp.zeros(()), np.ones(2), optax.sgd(0.5), steps=2).params


def by_a_study(fun):
    study = jaxgd.compare(fun, jnp.zeros(()), {"sgd": optax.sgd(0.5)}, data=np.ones(2), steps=2)
    return study.best.result.params


@pytest.mark.parametrize("solve", [by_minimize, by_train, by_a_study])
def test_new_jitted_objectives_leave_a_level_number_of_executables(
    solve, live_executables, monkeypatch
):
    monkeypatch.setattr(launch, "MAX_EMBEDDED_BYTES", SIZE)
    counts = []
    for centre in (1, 2, 3):
        assert solve(jitted(centre)) == pytest.approx(centre, rel=1e-5)
        counts.append(live_executables())
    assert counts[0] == counts[1] == counts[2] > 0


@pytest.mark.parametrize("make", [jitted, in_a_scan, in_a_derivative_rule])
def test_data_is_counted_wherever_it_is_compiled_in(make, live_executables):
    for centre in range(5):
        assert slope_at_zero(make(centre)) == pytest.approx(-2 * centre, abs=1e-5)
    assert 1 < live_executables() <= 3


def test_the_closures_of_old_callbacks_are_freed(monkeypatch):
    monkeypatch.setattr(launch, "MAX_EMBEDDED_BYTES", UNKNOWN_BYTES)
    arrays, shape = [], jax.ShapeDtypeStruct((), jnp.float32)
    for centre in range(5):
        arrays.append(weakref.ref(data := data_around(centre)))
        slope = slope_at_zero(lambda x, data=data: x * jax.pure_callback(lambda: data.max(), shape))
        assert slope == centre + 1
    del data
    gc.collect()
    assert [x() is None for x in arrays[:3]] == [True] * 3


def test_a_call_keeps_its_programs_however_large_and_so_does_its_repeat(compilations, monkeypatch):
    monkeypatch.setattr(launch, "MAX_EMBEDDED_BYTES", 0)
    funs, x = [jitted(1), jitted(2)], jnp.zeros(())
    for expected in (2, 0):
        with compilations() as seen, precision.scope(False):
            for fun in funs * 3:
                launch.launch(value_and_grad, stage(fun, x), x)
        assert len(seen) == expected


def test_large_programs_that_take_turns_stop_being_compiled(compilations, monkeypatch):
    monkeypatch.setattr(launch, "MAX_EMBEDDED_BYTES", 0)
    funs = [jitted(centre) for centre in (1, 2, 3)]
    for fun in funs * 2:
        slope_at_zero(fun)
    with compilations() as seen:
        assert [slope_at_zero(fun) for fun in funs] == pytest.approx([-2, -4, -6])
    assert not seen
