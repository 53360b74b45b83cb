"""A hosted function gives what XLA gives for the whole."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxgd._jax import in_numpy
from jaxgd._jax.hosting import launch_hosted, outlined
from jaxgd._jax.launch import launch
from jaxgd._jax.products import dot
from jaxgd._jax.staging import stage
from jaxgd._jax.xla_options import QUICK_TO_COMPILE

AWKWARD = np.float32([-7.5, -1, -0.0, 0, 0.1, 3, 1e30, np.inf, -np.inf, np.nan])


def every_rule(x, matrix):
    y, whole = jnp.concatenate([x[3:], x[:3]]), jnp.arange(-5, 5)
    z, square = lax.complex(x[:6], y[:6]), matrix.T @ matrix
    return (
        [abs(x), x + y, x - y, x * y, x / y, -x, x**2, x**-2, abs(x) ** y, lax.square(x)],
        [jnp.maximum(x, y), jnp.minimum(x, y), lax.clamp(-1.0, x, 1.0), lax.stop_gradient(x)],
        [jnp.exp(x), jnp.log(x), jnp.sqrt(x), jnp.sign(x), jnp.isfinite(x), jnp.copy(x)],
        [(x < y) & (x != 0), (x <= y) | (x == 0), (x > y) ^ ~(x >= 0), jnp.where(x > 0, x, y)],
        [lax.div(whole, 3), lax.rem(whole, 3), lax.shift_right_logical(whole, 28)],
        [lax.select_n(abs(whole) % 3, x, y, -x), lax.select(whole[0] < 0, x, y)],
        [z.conj().real, z.imag, abs(z), x.astype(bool), lax.reduce_precision(x, 8, 7)],
        [x.max(), x[:-1].min(), x[:0].max(initial=0), whole.max(), (x > 0).all(), (x > 0).any()],
        [
            matrix.sum(0),
            x[:-1].argmax(),
            x[:-1].argmin(),
            lax.dynamic_slice(x, [whole[9] * 9], [2]),
        ],
        [lax.pad(x, 2.0, [(1, 2, 1)]), x[1::3], jnp.split(x, [3]), jnp.unstack(matrix, axis=1)],
        [jnp.stack([x, y], 1), jnp.broadcast_to(x[:, None], (2, 10, 3)), jnp.eye(2, 3)],
        [lax.reshape(matrix, (2, 3), (1, 0)), jax.grad(lambda x: jnp.sum(x[:2] * x[:2]) + x[0])(x)],
        [dot(matrix, x[:2]), x[:3] @ matrix, matrix @ matrix.T, jnp.tensordot(matrix, matrix)],
        list(map(abs, (*jnp.linalg.eigh(square), *jnp.linalg.svd(square), *jnp.linalg.qr(matrix)))),
        jnp.linalg.eigh(square * x[-1])[0],
    )


def test_numpy_computes_each_primitive_as_xla_does(compilations, monkeypatch):
    used, rule_for = set(), in_numpy.in_numpy
    monkeypatch.setattr(
        "jaxgd._jax.host_program.in_numpy", lambda x: used.add(x.primitive.name) or rule_for(x)
    )
    inputs = AWKWARD, np.float32([[1, 2], [3, 5], [-1, 0.5]])
    with compilations() as seen:
        ours = launch_hosted(every_rule, *inputs)
    assert not seen and used >= {*in_numpy._RULES, *in_numpy._ELEMENTWISE}
    theirs = launch(every_rule, *inputs, cpu_options=QUICK_TO_COMPILE)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, 1e-4, strict=True), ours, jax.device_get(theirs)
    )


def with_control_flow(staged, x):
    fun = outlined(staged)
    x = lax.while_loop(lambda x: x.sum() < 50, fun, x)
    x, path = lax.scan(lambda x, shift: (fun(x - shift), x), x, jnp.arange(3.0), reverse=True)
    return lax.cond(x[0] > 0, fun, jnp.cumsum, x), path, jnp.sort(-x)


def test_loops_and_branches_share_one_compiled_call_and_keep_no_array(compilations):
    factor, x, calls = jnp.array([2.0, 3.0]), np.ones(2, np.float32), []
    staged, alive = stage(lambda x, factor=factor: factor * x, x), weakref.ref(factor)
    with compilations() as seen:
        ours = launch_hosted(with_control_flow, staged, x, observer=lambda: calls.append(1))
    # NumPy has no rule for cumsum or sort, which an earlier test may have compiled.
    assert len(seen) <= 3 and len(calls) == 4 + 3 + 1 + 1
    jax.tree.map(assert_allclose, ours, launch(with_control_flow, staged, x))
    del factor, staged
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("placed", ["input", "inside"])
def test_arrays_on_a_mesh_are_left_to_xla(placed):
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    rows, x = jax.NamedSharding(mesh, jax.P("rows")), jnp.ones(2)
    if placed == "input":
        staged, x = stage(lambda x: 2 * x, x), jax.device_put(x, rows)
    else:
        staged = stage(lambda x: lax.with_sharding_constraint(2 * x, rows), x)
    answer = launch_hosted(plus_one, staged, x)
    assert answer.sharding.mesh == mesh and answer.tolist() == [3, 3]


def plus_one(staged, x):
    return outlined(staged)(x) + 1
