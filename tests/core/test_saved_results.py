"""`Result.save` and `jaxgd.load`."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import jaxgd
from jaxgd._core import gathering, storage
from tests.train.problems import regression

X, Y = regression(40, dtype=np.float32)
X0 = {"layers": [{"weight": jnp.zeros(3), "bias": jnp.ones(())}], "act": jnp.tanh, "name": "net"}


def loss(p, batch, state):
    (layer,) = p["layers"]
    errors = batch[0] @ layer["weight"] + p["act"](layer["bias"]) - batch[1]
    return jnp.mean(errors**2), ({"mean": batch[0].mean(0)}, {"mae": abs(errors).mean()})


@pytest.fixture(scope="module")
def trained():
    return jaxgd.train(
        loss,
        X0,
        (X, Y),
        optax.adam(0.1),
        epochs=3,
        batch_size=10,
        state={"mean": jnp.zeros(3)},
        has_aux=True,
        trainable={"layers": [{"weight": True, "bias": False}], "act": False, "name": False},
        validation=(X, Y),
        validation_loss=lambda *x, state: (loss(*x, state)[0], loss(*x, state)[1][1]),
        record_params=True,
    )


@pytest.fixture
def file(trained, tmp_path):
    trained.save(tmp_path / "result.safetensors")
    return tmp_path / "result.safetensors"


def assert_same_trees(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        if isinstance(y, jax.Array) and jnp.issubdtype(y.dtype, jax.dtypes.prng_key):
            assert x.dtype == y.dtype and (x == y).all()
        elif hasattr(y, "dtype"):
            assert (x.dtype, x.shape) == (y.dtype, y.shape)
            assert np.asarray(x).tobytes() == np.asarray(y).tobytes()
        else:
            assert x == y


def assert_same_results(loaded, result):
    assert loaded.rule_state is loaded.aux is loaded.last_params is None
    for name in ("params", "state", "history", "value", "steps", "evaluations", "grad_norm"):
        assert_same_trees(getattr(loaded, name), getattr(result, name))
    for name in ("train_loss", "covariance", "standard_errors", "violation", "multipliers"):
        assert_same_trees(getattr(loaded, name), getattr(result, name))
    assert loaded.message == result.message
    assert_array_equal(loaded.status, result.status)


def test_a_trained_model_comes_back_whole(trained, file):
    loaded = jaxgd.load(file, X0)
    assert_same_results(loaded, trained)
    assert repr(loaded) == repr(trained)
    assert isinstance(loaded.params["layers"][0]["weight"], jax.Array)


def test_saving_and_loading_pass_a_transfer_guard(trained, file):
    result = dataclasses.replace(
        trained, cause=jnp.array(300), params=[jax.random.key(0), jnp.ones(2)]
    )
    with jax.transfer_guard("disallow"):
        result.save(file)
        loaded = jaxgd.load(file, result.params)
    assert_same_trees(loaded.params, result.params)


def test_without_a_template_the_params_are_nested_dicts(trained, file):
    loaded = jaxgd.load(file)
    assert_same_trees(loaded.params, {"layers": {"0": trained.params["layers"][0]}, "name": "net"})
    assert isinstance(loaded.params["layers"]["0"]["weight"], np.ndarray)
    loaded.save(file)
    assert_same_results(jaxgd.load(file, X0), trained)


def test_safetensors_alone_opens_the_file_by_name(trained, file):
    code = (
        "import json, sys, safetensors.numpy; arrays = safetensors.numpy.load_file(sys.argv[1]); "
        "print(json.dumps({name: x.tolist() for name, x in arrays.items()}))"
    )
    arrays = json.loads(subprocess.check_output([sys.executable, "-c", code, file]))
    assert {name for name in arrays if name.startswith(("params", "state", "rule", "aux"))} == {
        "params.layers.0.weight",
        "params.layers.0.bias",
        "state.mean",
    }
    assert_array_equal(arrays["params.layers.0.weight"], trained.params["layers"][0]["weight"])
    assert_array_equal(arrays["state.mean"], trained.state["mean"])
    assert_array_equal(arrays["history.metrics.mae"], trained.history.metrics["mae"])
    with safetensors.safe_open(file, "numpy") as opened:
        assert json.loads(opened.metadata()["description"])["status"] == "MAX_STEPS"


def test_a_constrained_minimum_of_plain_numbers_comes_back(tmp_path):
    above = jaxgd.Constraint(jnp.sum, 1, np.inf)
    result = jaxgd.minimize(lambda x: x @ x, [3.0, 1.0], constraints=[above])
    result.save(tmp_path / "file")
    assert result.converged and result.multipliers is not None
    for like in (None, [0.0, 0.0], jax.ShapeDtypeStruct((2,), np.float64)):
        assert_same_results(jaxgd.load(tmp_path / "file", like), result)


def test_a_fit_keeps_its_errors(tmp_path):
    x0 = {"slope": 1.0, "offset": 0.0}
    fit = jaxgd.least_squares(lambda p: p["slope"] * X[:, 2] + p["offset"] - Y, x0)
    fit.save(tmp_path / "file")
    assert fit.covariance.shape == (2, 2)
    for like in (None, x0):
        assert_same_results(jaxgd.load(tmp_path / "file", like), fit)
        assert jaxgd.load(tmp_path / "file", like).summary() == fit.summary()


def test_a_batch_of_runs_is_saved_but_not_while_it_is_traced(tmp_path):
    def fit(start, saves=False):
        result = jaxgd.train(lambda w, y: jnp.mean((w - y) ** 2), start, Y, optax.sgd(0.1))
        return result.save(tmp_path / "file") if saves else result

    with pytest.raises(TypeError, match="cannot be saved under jit"):
        jax.eval_shape(lambda x: fit(x, saves=True), 0.0)
    batch = jax.vmap(fit)(jnp.arange(2.0))
    batch.save(tmp_path / "file")
    assert_same_results(jaxgd.load(tmp_path / "file"), batch)


ODD_LEAVES = {
    "encoder.layer.0": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3),
    "complex": np.array([complex(-0.0, 1), np.nan]),
    "float8": np.arange(3).astype(jnp.float8_e4m3fn),
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "empty": np.zeros((0, 3), np.float32),
    "mask": np.array([True, False]),
    "text": np.array(["a", "bc"]),
    "scalar": np.float64(0.1),
    "count": 3,
}


def test_leaves_of_any_dtype_keep_their_bits(trained, tmp_path):
    params = ODD_LEAVES | {"keys": jax.random.split(jax.random.key(1, impl="rbg"))}
    dataclasses.replace(trained, params=params).save(tmp_path / "file")
    for like in (None, params):
        assert_same_trees(jaxgd.load(tmp_path / "file", like).params, params)
    dataclasses.replace(trained, params=np.arange(3.0).astype(">f8")).save(tmp_path / "file")
    assert_same_trees(jaxgd.load(tmp_path / "file", jnp.zeros(3)).params, np.arange(3.0))


def test_modules_of_equinox_and_their_state_come_back(trained, tmp_path):
    eqx = pytest.importorskip("equinox")

    def make(seed):
        mlp = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(seed))
        return eqx.nn.make_with_state(eqx.nn.Sequential)(
            [eqx.nn.BatchNorm(3, "a", mode="ema"), mlp]
        )

    model, state = make(0)
    state = jax.tree.map(jnp.ones_like, state)
    dataclasses.replace(trained, params=model, state=state).save(tmp_path / "file")
    assert "params.layers.1.layers.0.weight" in safetensors.numpy.load_file(tmp_path / "file")
    like, like_state = eqx.filter_eval_shape(make, 1)
    loaded = jaxgd.load(tmp_path / "file", like, state=like_state)
    assert_same_trees(jax.tree.leaves(loaded.state), jax.tree.leaves(state))
    assert_array_equal(loaded.params.layers[1](X[0]), model.layers[1](X[0]))


@pytest.mark.parametrize(
    "layer, message",
    [
        ({"weight": np.zeros(3)}, "params.layers.0.bias is missing from like"),
        ({"weight": np.zeros(4), "bias": 0.0}, r"weight has shape \(4,\), but was saved with \(3,"),
        (X0["layers"][0] | {"gain": np.ones(1)}, "params.layers.0.gain was not saved"),
    ],
)
def test_a_template_that_does_not_match_is_refused_with_the_leaf(file, layer, message):
    with pytest.raises(ValueError, match=f"^like does not match.*{message}"):
        jaxgd.load(file, X0 | {"layers": [layer]})


def test_two_leaves_of_one_name_are_refused_and_the_old_file_stays(trained, file):
    with pytest.raises(ValueError, match="both be saved as params.a.b"):
        dataclasses.replace(trained, params={"a.b": X, "a": {"b": Y}}).save(file)
    assert jaxgd.load(file).steps == 12


def test_a_damaged_or_newer_file_is_refused(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(ValueError, match="is damaged"):
        jaxgd.load(file)
    storage.write(file, "result", 2, {}, {})
    with pytest.raises(ValueError, match="format version 2"):
        jaxgd.load(file)
    storage.write(file, "study", 1, {}, {})
    with pytest.raises(ValueError, match="like and state are for a saved Result"):
        jaxgd.load(file, X0)


def test_a_stored_file_of_format_1_opens():
    stored = Path(__file__).parent / "result-1/result.safetensors"
    loaded = jaxgd.load(stored)
    assert_same_trees(loaded.params["odd"], ODD_LEAVES)
    assert_array_equal(loaded.params["layers"]["0"]["weight"], [1, 2, 3])
    assert loaded.params["key"] == jax.random.key(7)
    assert (loaded.status, loaded.steps) == (jaxgd.Status.MAX_STEPS, 12)
    assert_array_equal(loaded.history.validation_step, [0, 4, 8, 12])
    assert loaded.history.validation[-1] == loaded.value
    assert loaded.history.metrics["mae"].shape == (13,) and loaded.state["mean"].shape == (3,)


@pytest.mark.parametrize("seed", range(20))
def test_the_regions_of_an_array_are_small_and_in_order(seed):
    rng = np.random.default_rng(seed)
    shape, most = tuple(rng.integers(1, 7, rng.integers(1, 5))), rng.integers(1, 40)
    x = np.arange(np.prod(shape)).reshape(shape)
    pieces = [x[region].ravel() for region in gathering._regions(shape, most)]
    assert max(map(len, pieces)) <= most
    assert_array_equal(np.concatenate(pieces), x.ravel())
