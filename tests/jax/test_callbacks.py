"""Programs with callbacks are compiled once, and each call runs its own callbacks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._core import precision
from jaxgd._jax import launch
from jaxgd._jax.staging import stage

SCALAR = jax.ShapeDtypeStruct((), np.float32)


def value_and_grad(staged, x):
    return jax.value_and_grad(staged)(x)


def evaluate(fun):
    with precision.scope(False):
        x = np.float32(1)
        return tuple(map(float, launch.launch(value_and_grad, stage(fun, x, derivatives=1), x)))


def constant(value, callback=jax.pure_callback):
    return callback(lambda: np.float32(value), SCALAR)


@pytest.mark.parametrize("callback", [jax.pure_callback, io_callback])
def test_each_callback_of_a_repeat_is_its_own_at_any_depth(callback, compilations):
    def fun_of(a, b, c):
        def turn(total, _):
            return total + jax.lax.cond(total > 0, lambda: constant(b), lambda: constant(c)), None

        return lambda x: x * constant(a, callback) + jax.lax.scan(turn, 0.0, length=3)[0]

    evaluate(fun_of(1, 1, 1))
    for a, b, c in np.random.default_rng(0).integers(1, 100, (3, 3)):
        with compilations() as seen:
            assert evaluate(fun_of(a, b, c)) == (a + 2 * b + c, a)
        assert not seen


def test_a_callback_of_a_derivative_rule_is_never_stale(compilations):
    def fun_of(slope):
        def read():
            return np.float32(slope[0])

        fun = jax.custom_vjp(lambda x: x)
        fun.defvjp(lambda x: (x, None), lambda _, g: (g * jax.pure_callback(read, SCALAR),))
        return fun

    first, second = [2], [2]
    assert evaluate(fun_of(first))[1] == 2
    first[0] = 7  # the two were equal when the first was compiled
    same = fun_of(second)
    assert evaluate(same)[1] == 2
    second[0] = 3
    with compilations() as seen:
        assert evaluate(same)[1] == 3
    assert not seen


def test_equinoxs_check_is_reused_with_the_present_message(compilations):
    equinox = pytest.importorskip("equinox")

    def fun_of(limit, message):
        limit = np.full(2, limit, np.float32)
        return lambda x: equinox.error_if(x, jnp.all(x > limit), message) ** 2

    evaluate(fun_of(5, "too large"))
    with compilations() as seen:
        assert evaluate(fun_of(4, "too large")) == (1, 2)
    assert not seen
    with pytest.raises(Exception, match="too big"):
        evaluate(fun_of(0, "too big"))


def test_threads_that_run_one_program_together_keep_their_own_callbacks():
    together = threading.Barrier(2, timeout=120)

    def run(value):
        def meet():
            together.wait()
            return np.float32(value)

        return [evaluate(lambda x: x * jax.pure_callback(meet, SCALAR))[0] for _ in range(2)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [2, 3])) == [[2, 2], [3, 3]]


def by_minimize(loss):
    return jaxgd.minimize(lambda p: loss(p, np.ones(4, np.float32)), jnp.zeros(2))


def by_train(loss):
    return jaxgd.train(
        loss, jnp.zeros(2), np.ones(8, np.float32), optax.sgd(0.25), batch_size=4, steps=30
    )


@pytest.mark.parametrize("run", [by_minimize, by_train])
def test_a_repeated_run_compiles_nothing_and_reports_to_its_own_list(run, compilations):
    def watched(name):
        seen = []

        def loss(p, batch):
            jax.debug.callback(lambda _: seen.append(name), p)
            return jnp.mean(jnp.sum((p - batch[:, None]) ** 2, axis=1))

        return loss, seen

    (first, seen_first), (second, seen_second) = watched("first"), watched("second")
    run(first)
    count = len(seen_first)
    with compilations() as compiled:
        assert_allclose(run(second).params, 1, 1e-4)
    assert not compiled and count
    assert (seen_first, seen_second) == (["first"] * count, ["second"] * count)
