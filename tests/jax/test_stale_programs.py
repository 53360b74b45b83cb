"""JAX caches traces by a function's identity. A run must see what the function reads now."""

import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jaxgd
from jaxgd._core import precision
from jaxgd._jax import bodies, conversions
from jaxgd._jax.launch import launch
from jaxgd._jax.staging import stage

SCALE = 2.0


def scaled(x):
    return SCALE * x


def scan_body(x, _):
    return scaled(x), None


def loop_body(_, x):
    return scaled(x)


def constant():
    return SCALE


def growth(y, t, x):
    return scaled(x)


jitted, checkpointed, filtered = jax.jit(scaled), jax.checkpoint(scaled), eqx.filter_jit(scaled)

USES = {
    "scan": lambda x: lax.scan(scan_body, x, length=1)[0],
    "fori_loop": lambda x: lax.fori_loop(0, 1, loop_body, x),
    "cond": lambda x: lax.cond(x > 0, scaled, jnp.negative, x),
    "empty branch": lambda x: x * lax.switch(jnp.int32(x), [constant, constant]),
    "checkpoint": checkpointed,
    "jit": jitted,
    "filter_jit": filtered,
    "jit in a local body": lambda x: lax.scan(lambda c, _: (jitted(c), None), x, length=1)[0],
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [scaled]),
    "odeint": lambda x: odeint(growth, 0.0, jnp.arange(2.0), x)[1],
}


def set_scale(monkeypatch, value):
    monkeypatch.setitem(globals(), "SCALE", value)


def value_and_grad(staged, x):
    return jax.value_and_grad(staged)(x)


def evaluate(fun, float64=False):
    with precision.scope(float64):
        x = jnp.ones(())
        return tuple(map(float, launch(value_and_grad, stage(fun, x, derivatives=1), x)))


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_cached_body_reads_a_global_anew(use, monkeypatch, compilations, on_the_cpu):
    jax.make_jaxpr(use)(jnp.ones(()))  # the caller's own trace, with the first value
    for scale in (3.0, 5.0):
        set_scale(monkeypatch, scale)
        assert evaluate(use) == pytest.approx((scale, scale))
    with compilations() as seen:
        assert evaluate(use) == pytest.approx((5, 5))
    assert not seen


@pytest.mark.parametrize("name", ["scan", "cond", "checkpoint", "jit"])
def test_minimize_and_train_give_the_new_answer(name, monkeypatch):
    def loss(p, _=None):
        return (USES[name](p) - 12) ** 2

    for scale in (3.0, 4.0):
        set_scale(monkeypatch, scale)
        rule = optax.sgd(0.03)
        trained = jaxgd.train(loss, jnp.ones(()), np.ones(1), rule, steps=30)
        minimized = jaxgd.minimize(loss, jnp.ones(()), rule, tol=0, max_steps=30)
        assert (trained.params, minimized.params) == pytest.approx([12 / scale] * 2)


def test_a_transformed_call_gives_the_new_answer(monkeypatch):
    def solve(target):
        return jaxgd.minimize(
            lambda p: (jitted(p) - target) ** 2, 1.0, optax.sgd(0.03), tol=0, max_steps=30
        ).params

    for scale in (3.0, 4.0):
        set_scale(monkeypatch, scale)
        assert jax.vmap(solve)(jnp.array([12.0, 24])) == pytest.approx(np.array([12, 24]) / scale)


def test_a_body_cached_by_a_call_that_failed_is_traced_again(monkeypatch):
    body = jax.jit(lambda x: scaled(x))
    with pytest.raises(ZeroDivisionError):
        evaluate(lambda x: body(x) + 1 / 0)
    set_scale(monkeypatch, 7.0)
    assert evaluate(body) == (7, 7)


@pytest.mark.parametrize("forward", [False, True])
def test_a_cached_body_in_a_derivative_rule_is_traced_again(forward, monkeypatch):
    if forward:
        fun = jax.custom_jvp(lambda x: x * 1)
        fun.defjvps(lambda tangent, *_: jitted(tangent))
    else:
        fun = jax.custom_vjp(lambda x: x * 1)
        fun.defvjp(lambda x: (fun(x), None), lambda _, g: (jitted(g),))
    for scale in (3.0, 5.0, 6.0):
        set_scale(monkeypatch, scale)
        assert evaluate(fun) == (1, scale)


@pytest.mark.parametrize("float64", [False, True])
@pytest.mark.parametrize("which", ["plain", "jitted", "partial"])
def test_an_array_edited_in_place_is_read_anew(which, float64):
    data = np.array([0.0, 1.0])
    plain = lambda x: jnp.interp(x, np.array([0.0, 2]), data)  # noqa: E731
    partial = jax.jit(functools.partial(jnp.interp, xp=np.array([0.0, 2]), fp=data))
    fun = {"plain": plain, "jitted": jax.jit(plain), "partial": partial}[which]
    callers_own = []
    for top in (1 / 3, 1 / 7, 1 / 9):
        callers_own.append(jax.jit(lambda x: x * data))
        assert callers_own[-1](1.0).dtype == jnp.float32
        data[1] = top
        assert evaluate(fun, float64)[0] == (top if float64 else np.float32(top)) / 2


def test_a_program_that_froze_its_objects_reads_an_edited_array_anew():
    conversions._table.cache_clear()
    gc.freeze()
    try:
        test_an_array_edited_in_place_is_read_anew("plain", True)
        assert gc.get_freeze_count() > 10_000
    finally:
        gc.unfreeze()


def test_the_callers_programs_stay_compiled(compilations):
    data = np.array([1 / 3, 1 / 7])
    objective, other = jax.jit(lambda p: jnp.sum((p - data) ** 2)), jax.jit(lambda x: x + 1)
    for turn in range(3):
        with compilations() as seen:
            other(1.0)
            assert objective(np.zeros(2)).dtype == jnp.float32
            result = jaxgd.minimize(objective, np.zeros(2), optax.sgd(0.5), tol=0, max_steps=1)
        assert result.params.tolist() == data.tolist()
        assert bool(seen) == (turn == 0)


def test_an_error_about_dtypes_costs_no_compiled_program(compilations):
    other = jax.jit(lambda x: x + 2)
    other(1.0)
    with pytest.raises(TypeError, match="float64, float32"):
        jaxgd.minimize(lambda p: lax.mul(p, jnp.float32(1)), 1.0)
    with compilations() as seen:
        other(1.0)
    assert not seen


ORDINARY = {
    "JAX's own bodies": lambda x: jax.nn.logsumexp(jnp.sort(jax.nn.softplus(x * np.arange(3.0)))),
    "optax's": lambda x: optax.huber_loss(jnp.where(x > 0, jax.nn.relu(x), 0), jnp.std(x[None])),
    "JAX's own rules": lambda x: jnp.logaddexp(0, jax.scipy.special.log_ndtr(x)),
    "local body": lambda x: lax.scan(lambda c, _: (jnp.tanh(c), None), x, length=3)[0],
}


@pytest.mark.parametrize("differentiate", [lambda fun: fun, jax.grad])
@pytest.mark.parametrize("fun", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_function_is_traced_once(fun, differentiate):
    calls = []

    def counted(x):
        calls.append(1)
        return fun(x)

    for _ in range(3):
        calls.clear()
        stage(differentiate(counted), jnp.ones(()), derivatives=1)
    assert len(calls) == 1


def test_what_jax_keeps_of_old_traces_is_bounded(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(1))
    monkeypatch.setattr(bodies, "_unreachable", bodies._UnreachableTraces())
    monkeypatch.setattr("jaxgd._core.memory.host_bytes", lambda: 2**30)
    data = np.arange(2.0**22)  # each trace strands a copy of 16 MiB
    fun = jax.jit(lambda x: jnp.sum(x * data))
    for _ in range(6):
        stage(fun, jnp.ones(()))
    assert len(cleared) == 1


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    "make",
    [
        lambda: POLICIES.save_only_these_names("a", "b"),
        lambda: POLICIES.save_any_names_but_these("a"),
        lambda: POLICIES.save_from_both_policies(
            POLICIES.dots_saveable, POLICIES.save_only_these_names("a")
        ),
        lambda: lambda primitive, *_, **__: primitive.name == "sin",
    ],
)
def test_a_checkpoint_policy_made_in_the_loss_compiles_once(make, compilations):
    def fun(x):
        return jax.checkpoint(lambda x: jnp.sin(x), policy=make())(x)

    evaluate(fun)
    with compilations() as seen:
        assert evaluate(fun) == pytest.approx((np.sin(1), np.cos(1)))
    assert not seen


def test_checkpoint_policies_with_other_settings_are_told_apart():
    def fingerprint(name):
        fun = jax.checkpoint(jnp.sin, policy=POLICIES.save_only_these_names(name))
        return stage(fun, jnp.ones(())).program.fingerprint

    assert fingerprint("a") == fingerprint("a") != fingerprint("b")


@pytest.mark.parametrize("precisions", [[False], [False, True]])
def test_threads_with_one_program_compile_it_once(precisions, compilations):
    data, together = np.arange(1, 13 + len(precisions)) / 3, threading.Barrier(12)

    def work(float64):
        together.wait()
        return evaluate(lambda x: jnp.max(x * data) * jnp.min(x * data), float64)[0]

    for float64 in precisions:
        evaluate(lambda x: x, float64)
    asked = precisions * (12 // len(precisions))
    with compilations() as seen, ThreadPoolExecutor(12) as pool:
        values = list(pool.map(work, asked))
    assert len(seen) == len(precisions)
    rounded = [data if float64 else data.astype(np.float32) for float64 in asked]
    assert values == [x[0] * x[-1] for x in rounded]
