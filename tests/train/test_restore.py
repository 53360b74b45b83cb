import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._core import storage
from tests.train.problems import assert_same_bits, regression, squared_error
from tests.train.test_checkpoints import full_run

X0 = {"p": np.zeros(()), "frozen": np.ones(2), "name": "line"}


def rising(folder, steps, **options):
    """The parameter rises by 1 a step, and validates best at 10."""
    return jaxgd.train(
        lambda x, _, state: (-x["p"], (state + 1, {"twice": 2 * x["p"]})),
        X0,
        np.zeros(4),
        optax.sgd(1.0),
        steps=steps,
        state=0,
        has_aux=True,
        trainable=lambda x: np.ndim(x) == 0,
        validation=np.array([10.0]),
        validation_loss=lambda x, best, state: (jnp.mean((x["p"] - best) ** 2), {"p": x["p"]}),
        validate_every=4,
        checkpoint=folder,
        **options,
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rising(path := tmp_path_factory.mktemp("run"), 21, checkpoint_every=10)
    return path


@pytest.mark.parametrize("which, p, value", [("last", 21, 121), ("best", 8, 4)])
def test_the_last_and_the_best_point_come_with_their_state_and_history(folder, which, p, value):
    result = jaxgd.restore(folder, X0, state=0, which=which)
    assert (result.params["p"], result.state, result.value, result.steps) == (p, p, value, 21)
    assert (result.params["frozen"].tolist(), result.params["name"]) == ([1, 1], "line")
    assert_array_equal(result.history.validation_metrics["p"], [0, 4, 8, 12, 16, 20, 21])
    assert_array_equal(result.history.metrics["twice"][1:], 2 * np.arange(21))
    assert "checkpoint" in repr(result)


def test_the_closing_validation_can_be_the_best_and_a_longer_run_forgets_it(tmp_path):
    rising(tmp_path, 10)
    assert jaxgd.restore(tmp_path, X0, which="best").params["p"] == 10
    assert rising(tmp_path, 21).history.validation_step.tolist() == [0, 4, 8, 12, 16, 20, 21]
    assert jaxgd.restore(tmp_path, X0, which="best").params["p"] == 8


def test_one_file_and_a_template_of_shapes(folder):
    like = X0 | {"p": jax.ShapeDtypeStruct((), np.float64)}
    result = jaxgd.restore(folder / "step-0000000020.safetensors", like)
    assert (result.params["p"], result.state) == (20, None)


@pytest.mark.parametrize("version", [1, 2])
def test_each_point_of_a_stored_checkpoint(version):
    file = Path(__file__).parent / f"format-{version}/step-0000000018.safetensors"
    x, y = regression()
    data = {
        1: {},
        2: {"data": (x.round(3), y.round(3)), "validation": (x[:20].round(3), y[:20].round(3))},
    }[version]
    for which, expected in {
        "last": full_run(None, 18, average=False, patience=None, **data),
        "average": full_run(None, 18, patience=None, **data),
        "best": full_run(None, 11 if version == 1 else 18, **data),
    }.items():
        result = jaxgd.restore(file, np.zeros(3), state=0.0, which=which)
        assert_allclose(result.params, expected.params, rtol=1e-9)
        # These files hold the state of the point's step, and no mean of it.
        plain = full_run(None, int(expected.steps), average=False, patience=None, **data)
        assert result.state == pytest.approx(plain.state)


def test_a_schedule_free_rule_gives_its_evaluation_point(tmp_path):
    def loss(p, batch, state):
        return squared_error(p["w"] * p["z"].real, batch), jax.random.fold_in(state, 1)

    x0, key = {"w": jnp.zeros(3), "z": jnp.ones((), jnp.complex64)}, jax.random.key(0)
    rule = optax.chain(optax.contrib.schedule_free_sgd(0.05))
    result = jaxgd.train(loss, x0, regression(), rule, state=key, checkpoint=tmp_path)
    restored = jaxgd.restore(tmp_path, jax.eval_shape(lambda: x0), state=key)
    assert isinstance(restored.params["w"], jax.Array) and restored.state == result.state
    # Arrays tied to one device would clash with a model that is split over several.
    assert not (restored.params["w"].committed or restored.state.committed)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), restored.params, result.params)


@pytest.mark.parametrize(
    "like, options, message",
    [
        (X0 | {"p": np.zeros(2)}, {}, r"like\['p'\] is float64\[2\], but was saved as float64\[\]"),
        (X0 | {"p": jnp.zeros(())}, {}, r"like\['p'\] is float32"),
        ({"frozen": np.ones(2)}, {}, r"like\['p'\] is missing"),
        ({"p": np.zeros(())}, {}, r"like\['frozen'\] is missing"),
        (X0 | {"extra": np.ones(2)}, {}, r"like\['extra'\] was not in the run's x0"),
        (X0, {"state": np.zeros(2)}, r"state has shape \(2,\)"),
        (X0, {"state": {"count": 0}}, "state is missing"),
        (X0, {"which": "average"}, "holds no average"),
        (X0, {"which": "first"}, "which must be one of"),
    ],
)
def test_a_template_that_does_not_match_is_named(folder, like, options, message):
    with pytest.raises(ValueError, match=message):
        jaxgd.restore(folder, like, **options)


def test_what_is_not_there_is_named(tmp_path):
    with pytest.raises(ValueError, match="holds no checkpoint"):
        jaxgd.restore(tmp_path, X0)
    with pytest.raises(FileNotFoundError):
        jaxgd.restore(tmp_path / "typo", X0)
    jaxgd.train(squared_error, np.zeros(3), regression(), optax.sgd(0.1), checkpoint=tmp_path)
    with pytest.raises(ValueError, match="had no validation"):
        jaxgd.restore(tmp_path, np.zeros(3), which="best")


def test_a_damaged_file_is_passed_over_and_left_as_it_is(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "step-0000000021.safetensors").write_bytes(b"junk")
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert_same_bits(jaxgd.restore(copy, X0).steps, 20)
    assert (copy / "step-0000000021.safetensors").exists()


def test_load_points_to_restore(folder):
    for path in (folder, folder / "step-0000000021.safetensors"):
        with pytest.raises(ValueError, match=r"jaxgd\.restore"):
            jaxgd.load(path)


@pytest.mark.parametrize("steps", [10, 12, 40])
@pytest.mark.parametrize(
    "options", [{}, {"patience": 3}, {"average": 2}, {"average": 2, "patience": 3}]
)
def test_the_default_is_what_train_returned(tmp_path, steps, options):
    result = rising(tmp_path, steps, **options)
    restored = jaxgd.restore(tmp_path, X0, state=0)
    assert restored.params["p"] == result.params["p"]
    assert (restored.value, restored.state) == (result.value, result.state)


def test_a_frozen_leaf_must_be_the_runs_or_a_shape(folder):
    for other in (np.array([1, 1 + 1e-12]), np.ones(3), np.ones(2, np.float32)):
        with pytest.raises(ValueError, match=r"like\['frozen'\] was frozen, and has other values"):
            jaxgd.restore(folder, X0 | {"frozen": other})
    shape = jax.ShapeDtypeStruct((2,), np.float64)
    assert jaxgd.restore(folder, X0 | {"frozen": shape}).params == X0 | {"p": 21, "frozen": shape}


def test_frozen_integers_are_compared_and_keys_are_not(tmp_path):
    def model(seed, codes):
        return {"w": jnp.zeros(3), "codes": jnp.int8(codes), "key": jax.random.key(seed)}

    def loss(p, batch):
        return squared_error(p["w"], batch)

    result = jaxgd.train(loss, model(0, [1, 2]), regression(), optax.sgd(0.1), checkpoint=tmp_path)
    for like in (model(1, [1, 2]), jax.eval_shape(lambda: model(0, [1, 2]))):
        assert_array_equal(jaxgd.restore(tmp_path, like).params["w"], result.params["w"])
    with pytest.raises(ValueError, match=r"like\['codes'\] was frozen"):
        jaxgd.restore(tmp_path, model(0, [1, 3]))


@pytest.mark.parametrize("saves", [1, 2, 3])
def test_a_run_may_save_between_the_listing_and_the_reading(tmp_path, monkeypatch, saves):
    open_file = storage.open_lazily

    def overtaken(*args):
        monkeypatch.undo()
        rising(tmp_path, 2 + saves, checkpoint_every=1)
        return open_file(*args)

    rising(tmp_path, 2, checkpoint_every=1)
    monkeypatch.setattr(storage, "open_lazily", overtaken)
    with warnings.catch_warnings(action="error"):
        restored = jaxgd.restore(tmp_path, X0)
    assert restored.params["p"] == restored.steps == (2 if saves == 1 else 2 + saves)


def test_restoring_in_a_loop_beside_a_run_never_fails(tmp_path):
    rising(tmp_path, 1)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(rising, tmp_path, 150, checkpoint_every=1)
        while not training.done():
            restored = jaxgd.restore(tmp_path, X0)
            assert restored.params["p"] == restored.steps
    assert training.result().steps == jaxgd.restore(tmp_path, X0).steps


def test_a_url_is_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="checkpoint must be a local path"):
        rising("memory://bucket/run", 1)
    with pytest.raises(ValueError, match="folder must be a local path"):
        jaxgd.restore("memory://bucket/run", X0)
    assert not list(tmp_path.iterdir())
