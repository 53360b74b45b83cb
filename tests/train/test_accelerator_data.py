"""What a run on an accelerator moves there, and what it waits for."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._core import hardware
from jaxgd._jax.launch import launch
from jaxgd._train import stepper
from jaxgd._train.data import arrays, block, device_stack, values
from tests.train.problems import plain_sgd, regression, squared_error

X, Y = DATA = regression(400, dtype=np.float32)
ROWS = np.split(np.arange(400), 40)
RULE = optax.sgd(0.05)


@pytest.fixture(autouse=True)
def as_an_accelerator(monkeypatch):
    monkeypatch.setattr(hardware, "CPU", hardware.ACCELERATOR)
    monkeypatch.setattr(block, "FILL_SECONDS", np.inf)


def on_the_device(x=X):
    return iter([(jax.device_put(x[rows]), Y[rows]) for rows in ROWS])


@pytest.mark.parametrize("spare, is_resident", [(0, True), (-4, False)])
def test_data_gets_a_quarter_of_what_the_run_leaves_free(monkeypatch, spare, is_resident):
    def loss(params, batch):
        return squared_error(params[:3], batch)

    run_bytes = 4 * 4000 + 4  # the parameters, Adam's two moments and its count, and a gradient
    free, decisions, decide = run_bytes + 4 * (X.nbytes + Y.nbytes), [], arrays.can_be_resident
    monkeypatch.setattr(hardware, "free_bytes", lambda _: free + spare)
    monkeypatch.setattr(
        arrays, "can_be_resident", lambda *x: decisions.append(decide(*x)) or decisions[-1]
    )
    jaxgd.train(
        loss, jnp.zeros(1000), DATA, optax.adam(0.1), steps=2, batch_size=10, validation=DATA
    )
    assert decisions == [is_resident] * 2


def test_batches_on_the_device_are_waited_for_once_in_a_block(monkeypatch):
    waits, check, count = [], values._check_dense, device_stack.DeviceStack.count_before_nan

    def check_on_the_host(path, leaf, allow_nan, rows):
        assert allow_nan or isinstance(leaf, np.ndarray)
        check(path, leaf, allow_nan, rows)

    monkeypatch.setattr(values, "_check_dense", check_on_the_host)
    monkeypatch.setattr(
        device_stack.DeviceStack, "count_before_nan", lambda x: waits.append(x.count) or count(x)
    )
    result = jaxgd.train(squared_error, jnp.zeros(3), on_the_device(), RULE)
    assert waits == [16, 16, 8]
    assert_allclose(result.params, plain_sgd(DATA, 0.05, ROWS)[0][-1], rtol=1e-5)


@pytest.mark.parametrize("batch", [16, 21, 39])
def test_nan_on_the_device_is_named_and_the_steps_before_it_are_kept(batch):
    x = X.copy()
    x[10 * batch + 7, 1] = np.nan
    with pytest.raises(
        ValueError, match=rf"data\[batch {batch}\]\[0\] has 1 missing.*row 7"
    ) as caught:
        jaxgd.train(squared_error, jnp.zeros(3), on_the_device(x), RULE)
    assert_allclose(caught.value.result.params, plain_sgd(DATA, 0.05, ROWS)[0][batch], rtol=1e-5)


@pytest.mark.parametrize("place", ["args", "x0"])
def test_an_array_in_pinned_memory_stays_there(monkeypatch, place):
    def scaled(w, batch, scale):
        return squared_error(w * jax.device_put(scale, jax.memory.Space.Device), batch)

    def note_inputs(function, *args, **options):
        kinds.extend(x.sharding.memory_kind for x in jax.tree.leaves(args) if x.shape == (1,))
        return launch(function, *args, **options)

    kinds = []
    monkeypatch.setattr(stepper, "launch", note_inputs)
    one = jnp.ones(1)
    one = jax.device_put(one, one.sharding.with_memory_kind("pinned_host"))
    options = {"batch_size": 10, "sampling": "sequential"}
    if place == "args":
        found = jaxgd.train(scaled, jnp.zeros(3), DATA, RULE, args=(one,), **options).params
    else:
        found, frozen = jaxgd.train(
            lambda p, batch: scaled(p[0], batch, p[1]),
            (jnp.zeros(3), one),
            DATA,
            RULE,
            trainable=(True, False),
            **options,
        ).params
        assert frozen is one
    assert set(kinds) == {"pinned_host"}
    assert_allclose(found, plain_sgd(DATA, 0.05, ROWS)[0][-1], rtol=1e-5)


def on_four_devices():
    def note_shares(self):
        batches = send(self)
        shares.extend(x.sharding.shard_shape(x.shape)[1] for x in batches.leaves)
        return batches

    def loss(w, batch, scale):
        assert jax.typeof(scale).memory_space == jax.memory.Space.Host
        return squared_error(w * jax.device_put(scale, jax.memory.Space.Device), batch)

    shares, send = [], device_stack.DeviceStack.send
    hardware.CPU, device_stack.DeviceStack.send = hardware.ACCELERATOR, note_shares
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    one = jax.device_put(jnp.ones(1), jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host"))
    result = jaxgd.train(loss, jnp.zeros(3), on_the_device(), RULE, devices=mesh, args=(one,))
    assert set(shares) == {3}, "10 rows, over four devices"
    assert_allclose(result.params, plain_sgd(DATA, 0.05, ROWS)[0][-1], rtol=1e-5)


def test_each_device_gets_its_share_of_a_batch_that_was_on_one():
    job = "from tests.train.test_accelerator_data import on_four_devices; on_four_devices()"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    subprocess.run([sys.executable, "-c", job], env=environment, cwd=root, check=True, timeout=300)
