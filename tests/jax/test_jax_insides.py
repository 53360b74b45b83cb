"""What jaxgd knows of JAX's insides. A release that changes any of it must fail here, or raise."""

import contextlib
import gc
import importlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

import jaxgd
from jaxgd._jax import (
    bodies,
    conversions,
    cost,
    digest,
    fingerprint,
    fixed_rules,
    kernel,
    rewriting,
    widening,
)
from jaxgd._jax import xla_options as options
from jaxgd._jax.jaxprs import ClosedJaxpr, Jaxpr, all_equations


@pytest.fixture
def unchecked():
    """Have the checks made again, during the test and after it."""
    checks = conversions._table, bodies._check_cache_of_bodies
    for check in checks:
        check.cache_clear()
    yield
    for check in checks:
        check.cache_clear()


def minimize():
    return jaxgd.minimize(lambda p: (p - 1) ** 2, 0.0)


def test_a_renamed_table_of_conversions_is_an_error(unchecked, monkeypatch):
    monkeypatch.setattr(conversions, "_TABLE_TYPE", "AnotherName")
    with pytest.raises(RuntimeError, match=f"converted NumPy arrays in JAX {jax.__version__}"):
        minimize()


@pytest.mark.parametrize("rearrange", [lambda x: [], lambda x: x[::-1], lambda x: x[:-1]])
def test_a_table_with_another_layout_is_an_error(rearrange, unchecked, monkeypatch):
    referents = gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda table: rearrange(referents(table)))
    with pytest.raises(RuntimeError, match="converted NumPy arrays"):
        minimize()


def test_a_context_that_jax_ignores_is_an_error(unchecked, monkeypatch):
    monkeypatch.setattr(bodies, "_context", lambda _: contextlib.nullcontext())
    with pytest.raises(RuntimeError, match="tell a cached trace from a new one"):
        minimize()


@pytest.mark.parametrize("around", [jax.jit, jax.vmap, jax.disable_jit()])
def test_the_checks_pass_wherever_the_first_call_is_made(around, unchecked):
    def check(x):
        bodies._check_cache_of_bodies()
        return x + len(conversions.forget())

    assert around(check)(jnp.ones(1)) >= 1


def test_each_primitive_that_is_named_exists():
    for module in ("jax.export", "jax.experimental.custom_partitioning", "jax.experimental.pallas"):
        importlib.import_module(module)
    modules = [module for name, module in sys.modules.items() if name.startswith("jax.")]
    values = (x for module in modules for x in vars(module).values())
    existing = {x.name for x in values if issubclass(type(x), Primitive)}
    named = {
        *cost._FACTORISATIONS,
        *digest._HOST_CALLS,
        *digest._ON_A_MESH,
        *digest._WRAPPERS,
        *fingerprint.CALLBACK_PRIMITIVES,
        *fixed_rules.CUSTOM_DERIVATIVES,
        *kernel._INLINE,
        *rewriting._BODY_PARAMS,
        *rewriting._OPAQUE,
        *rewriting._PRINTS,
    }
    assert named - existing <= {"closed_call"}  # newer releases bind such a call like any other


def with_custom_vjp(x):
    fun = jax.custom_vjp(jnp.sin)
    fun.defvjp(lambda x: (fun(x), None), lambda _, g: (g,))
    return fun(x)


def with_custom_vmap(x):
    fun = jax.custom_batching.custom_vmap(jnp.sin)
    fun.def_vmap(lambda _, batched, x: (jnp.sin(x), *batched))
    return fun(x)


def first_equation(fun):
    return jax.make_jaxpr(fun)(jnp.ones(2)).jaxpr.eqns[0]


@pytest.mark.parametrize(
    "fun", [jax.nn.relu, with_custom_vjp, with_custom_vmap, jax.checkpoint(jnp.sin)]
)
def test_a_body_is_in_the_parameter_where_rewriting_looks(fun):
    equation = first_equation(fun)
    body = equation.params[rewriting._BODY_PARAMS[equation.primitive.name]]
    assert isinstance(body, Jaxpr | ClosedJaxpr)


def test_widening_knows_every_parameter_that_holds_a_floating_dtype():
    def varied(x):
        z = lax.conj(x) * jnp.arange(2.0) + lax.mul(x, x) @ x
        return lax.conv(x[None, None], z.real[None, None], (1,), "SAME").sum(), jnp.empty(2)

    holders = {
        name
        for equation in all_equations(jax.make_jaxpr(varied)(jnp.ones(2)).jaxpr)
        for name, value in equation.params.items()
        if isinstance(value, np.dtype) and value.kind in "fc"
    }
    assert {"dtype", "preferred_element_type"} <= holders <= set(widening._DTYPE_PARAMS)


def test_jaxs_mathematics_is_where_fingerprints_look_for_it():
    assert all(Path(x).exists() for x in fixed_rules._MATHEMATICS)
    for fun, is_custom in ((lambda x: jnp.logaddexp(x, 0), False), (with_custom_vjp, True)):
        reading = fingerprint.Reading(jax.make_jaxpr(fun)(1.0).jaxpr)
        assert reading.has_custom_derivative == is_custom


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: jax.experimental.io_callback(np.sin, x, x),
        lambda x: jax.debug.callback(print, x),
    ],
)
def test_each_kind_of_callback_is_recognised(call):
    reading = fingerprint.Reading(jax.make_jaxpr(call)(jnp.ones(2)).jaxpr)
    assert reading.has_callbacks


def test_a_digest_tells_a_print_from_a_write():
    def text(fun):
        return digest.Digest(fun, jnp.ones(2), checksum=lambda x: int(np.sum(x))).text

    def printing(x):
        jax.debug.print("{}", x)
        return x

    def writing(x):
        jax.new_ref(x)[...] = -x
        return x

    assert text(printing) == text(lambda x: x) != text(writing)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="they are the CPU's")
@pytest.mark.parametrize("name", [x for x in vars(options) if x.isupper() and x[0] != "_"])
def test_xla_accepts_each_set_of_options(name):
    lowered = jax.jit(lax.neg).lower(1.0)
    assert lowered.compile(dict(getattr(options, name)))(1.0) == -1
