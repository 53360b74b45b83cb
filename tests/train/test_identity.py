"""Any edit to a run is refused by its checkpoint, and nothing harmless is."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._train.devices import checksums
from tests.train import job
from tests.train.problems import assert_same_bits, regression, squared_error
from tests.train.test_processes import answer, started

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, Y = regression(120)
# Each number and array of `fit`, with the words that must name an edit to it.
PARTS = {
    "x": (X, r"the data has other values, in data\[0\]"),
    "y": (Y, r"the data has other values, in data\[1\]"),
    "held_out": (X[:20], r"the validation data has other values, in validation\[0\]"),
    "w": (np.full(3, 0.1), r"the start .* in x0\['w'\]"),
    "frozen": (np.eye(3), r"the start .* in x0\['frozen'\]"),
    "state": (np.ones(2), "the start .* in state"),
    "ridge": (1e-4, r"args has other values, in args\[0\]"),
    "weights": (np.ones(500), r"args has other values, in args\[1\]"),
    "captured": (np.ones(500), "captures an array with other values"),
    "jitted": (np.ones(500), "captures an array with other values"),
    "penalty": (1e-3, "the loss has other"),
    "branch": (2.0, "the loss has other"),
    "derivative": (1.0, "the loss has other"),
    "momentum": (0.9, "the loss has other"),
    "score": (1.0, "the validation loss has other"),
    "rate": (0.05, "the rule or"),
    "eps": (1e-8, "the rule or"),
    "clip": (1e3, "the rule or"),
    "cut": (0.1, "the rule or"),
    "injected": (1e-2, "the rule or"),
}


def fit(folder, edits=None, **options):
    p = {name: value for name, (value, _) in PARTS.items()} | (edits or {})

    @jax.custom_vjp
    def scaled_back(w):
        return w

    scaled_back.defvjp(lambda w: (w, None), lambda _, g: (p["derivative"] * g,))

    def loss(model, batch, ridge, weights, *, key, state):
        w = scaled_back(model["frozen"] @ model["w"]) + 0.01 * jax.random.normal(key, (3,))
        scale = weights.mean() * jnp.mean(p["captured"] * w[0] ** 2)
        scale += jax.jit(lambda v: jnp.mean(p["jitted"] * v))(w[1] ** 2)
        never = jax.lax.cond(w[0] > 1e6, lambda: p["branch"] * w[0], lambda: w[0] * 0)
        value = squared_error(w, batch) + ridge * scale + p["penalty"] * w @ w + never
        return value, p["momentum"] * state

    rule = optax.chain(
        optax.clip(p["clip"]),
        optax.inject_hyperparams(optax.add_decayed_weights)(p["injected"]),
        optax.adam(optax.piecewise_constant_schedule(p["rate"], {27: p["cut"]}), eps=p["eps"]),
    )
    call = {
        "x0": {"w": p["w"], "frozen": p["frozen"]},
        "data": (p["x"], p["y"]),
        "args": (p["ridge"], p["weights"]),
        "trainable": {"w": True, "frozen": False},
        "state": p["state"],
        "validation": (p["held_out"], Y[:20]),
        "validation_loss": lambda m, batch, *_, state: p["score"] * squared_error(m["w"], batch),
    }
    call |= {"keyed": True, "batch_size": 10, "steps": 30, "patience": 9, "record_every": 2}
    return jaxgd.train(loss, rule=rule, checkpoint=folder, **call | options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    fit(folder)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", PARTS)
def test_any_single_edit_is_refused(finished, name, seed):
    """One entry, chosen at random, moves by anything from its last bit to its own size."""
    (value, words), rng = PARTS[name], np.random.default_rng([seed, *name.encode()])
    edited = np.array(value)
    place = rng.integers(edited.size)
    old = edited.flat[place]
    edited.flat[place] = np.nextafter(old, 9e9) + seed * old * 10 ** rng.uniform(-14, -1)
    with pytest.raises(ValueError, match=f"belongs to another run: .*{words}"):
        fit(finished, {name: edited if edited.ndim else float(edited)})


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"seed": jax.random.key(0, impl="rbg")}, "the key is"),
        ({"trainable": None}, "layout"),
        ({"validate_every": 7}, "validate_every is 7, but was 12"),
        ({"patience": None}, "patience"),
        ({"args": (1, np.ones(500))}, r"args\[0\]"),
    ],
)
def test_an_edited_option_is_refused(finished, changes, words):
    with pytest.raises(ValueError, match=words):
        fit(finished, **changes)


@pytest.fixture(scope="module")
def unbroken():
    return fit(None, steps=50)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"record_every": 5},
        {"record_every": None},
        {"record_params": True},
        {"patience": 20},
        {"checkpoint_every": 7, "callback": lambda _: None, "progress": False, "allow_nan": True},
        {"seed": jax.random.key(0)},
        {"data": (np.asfortranarray(X), Y.astype(">f8"))},
        {"devices": jax.devices()[:1]},
    ],
    ids=lambda changes: next(iter(changes), "nothing"),
)
def test_a_harmless_change_resumes(folder, unbroken, changes):
    resumed = fit(folder, steps=50, **changes)
    assert_allclose(resumed.params["w"], unbroken.params["w"], rtol=1e-12)
    assert_allclose(resumed.history.value[:16], unbroken.history.value[:16], rtol=1e-12)
    assert resumed.history.step[-1] == 50 and np.all(np.diff(resumed.history.step) > 0)


def test_the_history_goes_on_as_it_is_now_asked_for(folder):
    resumed, unbroken = (fit(x, steps=50, record_every=6).history for x in (folder, None))
    assert_array_equal(resumed.step, unbroken.step)
    assert_allclose(resumed.value, unbroken.value, rtol=1e-12)
    history = fit(folder, steps=60, record_every=6, record_params=True).history
    assert_array_equal(np.isnan(history.params["w"][:, 0]), history.step < 50)
    assert fit(folder, steps=60).history.params is None


def plain(folder, loss=squared_error, data=(X, Y), x0=None, **options):
    options = {"batch_size": 10, "checkpoint": folder} | options
    return jaxgd.train(loss, np.zeros(3) if x0 is None else x0, data, optax.sgd(0.05), **options)


def test_names_prints_and_unused_code_are_no_edit(tmp_path):
    def tidied(slopes, rows):
        residual = rows[0] @ slopes - rows[1]
        jax.debug.callback(lambda _: None, residual.max())
        return jnp.mean(residual**2) / 2

    plain(tmp_path)
    with jax.default_matmul_precision("default"):
        assert plain(tmp_path, tidied, epochs=2).steps == 24


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_compiling_or_rematerialising_the_loss_is_no_edit(tmp_path, wrap):
    def loss(w, batch, ridge=0.1):
        return squared_error(jnp.tanh(w), batch) + ridge * w @ w

    plain(tmp_path, loss)
    with pytest.raises(ValueError, match="the loss has other"):
        plain(tmp_path, wrap(lambda w, batch: loss(w, batch, 0.2)))
    resumed = plain(tmp_path, wrap(loss), epochs=2)
    assert_allclose(resumed.params, plain(None, loss, epochs=2).params, rtol=1e-12)


def test_without_patience_validations_may_come_at_other_steps(tmp_path):
    plain(tmp_path, validation=(X, Y))
    resumed = plain(tmp_path, validation=(X, Y), validate_every=10, steps=30)
    assert resumed.history.validation_step.tolist() == [0, 12, 20, 30]
    assert resumed.value == plain(None, validation=(X, Y), steps=30).value


def test_a_fresh_process_has_the_same_digests(tmp_path, monkeypatch):
    for steps in (3, 6):
        monkeypatch.setenv("PYTHONHASHSEED", str(steps))
        with started("varied_fit", tmp_path, steps) as process:
            assert answer(process) == steps
    with jax.default_device(jax.devices("cpu")[0]):
        assert job.varied_fit(tmp_path, 9) == 9


def test_thirty_corrected_labels_among_100_000_rows_are_seen(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.random((100_000, 50), np.float32), rng.random(100_000, np.float32)
    options = {"data": (x, y), "x0": jnp.zeros(50), "steps": 1}
    plain(tmp_path, **options)
    y[rng.choice(100_000, 30)] += 1
    with pytest.raises(ValueError, match=r"the data has other values, in data\[1\]\."):
        plain(tmp_path, **options)


def test_a_leaf_too_large_to_read_is_sampled_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "WHOLE_BYTES", 1000)
    plain(tmp_path)
    with pytest.warns(RuntimeWarning, match=r"more than a sample of data\[0\], for its size\."):
        plain(tmp_path)
    with pytest.raises(ValueError, match=r"data\[0\]"):
        plain(tmp_path, data=(2 * X, Y))


class Batches:
    def __init__(self, y=Y, count=12):
        self.batches = list(zip(np.split(X, 12), np.split(y, 12), strict=True))[:count]

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("budget", [{"steps": 9}, {"epochs": 1}, {"steps": 30}])
def test_an_edit_to_a_later_batch_of_an_iterable_is_refused(tmp_path, budget):
    plain(tmp_path, data=Batches(), **budget)
    with pytest.raises(ValueError, match="the data has other values, among its first"):
        plain(tmp_path, data=Batches(Y + (np.arange(120) == 85)), **budget)
    resumed, unbroken = (plain(path, data=Batches(), epochs=3) for path in (tmp_path, None))
    assert_same_bits(resumed.params, unbroken.params)


def test_an_iterable_that_has_grown_is_refused_once_a_pass_has_ended(tmp_path):
    plain(tmp_path, data=Batches(count=10))
    with pytest.raises(ValueError, match="the data has other values"):
        plain(tmp_path, data=Batches())


def test_an_edit_to_a_later_validation_batch_is_refused(tmp_path):
    plain(tmp_path, validation=Batches())
    with pytest.raises(ValueError, match="the validation data has other values"):
        plain(tmp_path, validation=Batches(Y + (np.arange(120) == 85)))


def test_less_patience_is_refused_if_it_would_have_ended_the_run(tmp_path):
    options = {"validation": (X, -Y), "validate_every": 1}
    assert plain(tmp_path, patience=5, **options).steps == 5
    assert plain(tmp_path, patience=5, **options).steps == 5
    with pytest.raises(ValueError, match="patience=4 would have ended it earlier"):
        plain(tmp_path, patience=4, **options)


def test_under_another_jax_arrays_are_checked_and_the_rest_is_warned_of(folder, monkeypatch):
    monkeypatch.setattr(jax, "__version__", "99.0")
    for name in ("y", "w", "ridge", "captured"):
        with pytest.raises(ValueError, match=PARTS[name][1]):
            fit(folder, {name: PARTS[name][0] * 1.01})
    # Other code stands for another JAX's trace, and the start for its rounding of a random one.
    edits = {"penalty": 2e-3, "w": PARTS["w"][0] * (1 + 1e-7)}
    with pytest.warns(RuntimeWarning, match=r"the start beyond rounding.*the loss \(saved by JAX"):
        assert fit(folder, edits, steps=40).steps == 40
    assert fit(folder, edits, steps=50).steps == 50


def test_python_code_inside_the_loss_is_warned_of(tmp_path):
    def loss(w, batch):
        y = jax.pure_callback(lambda y: y, jax.ShapeDtypeStruct((10,), np.float32), batch[1])
        return squared_error(w, (batch[0], y))

    plain(tmp_path, loss, x0=jnp.zeros(3))
    with pytest.warns(RuntimeWarning, match="the callbacks in the loss"):
        plain(tmp_path, loss, x0=jnp.zeros(3))


def test_a_checkpoint_compiles_nothing(tmp_path, compilations):
    options = {"validation": (X, Y), "loss": lambda w, batch: 1.25 * squared_error(w, batch)}
    plain(None, **options)
    with compilations() as seen:
        plain(tmp_path, **options)
    assert not seen
