"""`validation` as a Python function of the parameters."""

import os
import random
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from tests.train.problems import batches_of, plain_sgd, regression, squared_error

DATA = regression()
PATH = plain_sgd(DATA, 0.05, batches_of(103, 10, 100))[0]


def run(validation, data=DATA, **options):
    options = {"batch_size": 10, "validation": validation, **options}
    return jaxgd.train(squared_error, np.zeros(3), data, optax.sgd(0.05), **options)


def score(w):
    """It is lowest at step 20."""
    return float(np.abs(w - PATH[20]).sum()), {"first": w[0], "positive": int((w > 0).sum())}


def failing_at(call, error):
    calls = iter(range(1000))

    def flaky(w):
        if next(calls) == call:
            raise error
        return score(w)

    return flaky


def test_it_is_called_at_the_start_after_each_epoch_and_at_the_end():
    seen, logged = [], {}

    def watch(w):
        seen.append(w)
        return score(w)

    result = run(
        watch, steps=25, log=lambda step, x: "validation" in x and logged.update({step: x})
    )
    steps, history = [0, 11, 22, 25], result.history
    assert_allclose(seen, PATH[steps], rtol=1e-12)
    assert_array_equal(history.validation_step, steps)
    assert_array_equal(history.validation, [score(w)[0] for w in seen])
    assert_array_equal(history.validation_metrics["first"], np.array(seen)[:, 0])
    assert result.value == score(result.params)[0]
    assert list(logged) == steps
    last = {"validation": result.value, "validation/first": seen[-1][0], "validation/positive": 3}
    assert logged[25] == last


def test_patience_returns_the_best_point_and_the_checkpoint_holds_it(tmp_path):
    result = run(score, steps=100, validate_every=5, patience=2, checkpoint=tmp_path)
    assert (result.status.name, result.steps) == ("STOPPED", 30)
    assert_allclose(result.params, PATH[20], rtol=1e-12)
    assert_allclose(result.last_params, PATH[30], rtol=1e-12)
    assert_array_equal(jaxgd.restore(tmp_path, np.zeros(3)).params, result.params)


def test_it_gets_the_whole_averaged_model_and_its_state_and_may_keep_them(monkeypatch):
    monkeypatch.setattr("jaxgd._train.stepper._REPLAYED_BYTES", 0)  # as a large model, it donates
    seen = []

    def watch(model, *, state):
        seen.append((model, state))
        return -model["w"]

    x0 = {"w": jnp.float32(0), "frozen": jnp.float32(7), "name": "net"}
    jaxgd.train(
        lambda model, _, key, state: (-model["w"], state + 1),
        x0,
        None,
        optax.sgd(1.0),
        steps=6,
        keyed=True,
        state=0,
        trainable={"w": True, "frozen": False, "name": False},
        average=True,
        validation=watch,
        validate_every=3,
    )
    assert seen == [(x0 | {"w": w}, state) for w, state in [(0, 0), (2, 3), (3.5, 6)]]


@pytest.mark.parametrize("call", [5, 6], ids=["after the best", "at the last"])
@pytest.mark.parametrize("error", [KeyError("label"), jax.errors.JaxRuntimeError("out of memory")])
def test_an_error_in_it_loses_no_work(tmp_path, call, error):
    options = {"steps": 28, "validate_every": 5, "patience": 2}
    with pytest.raises(type(error)) as raised:
        run(failing_at(call, error), checkpoint=tmp_path, **options)
    step = min(5 * call, 28)
    assert raised.value.result.steps == jaxgd.restore(tmp_path, np.zeros(3)).steps == step
    assert_allclose(raised.value.result.params, PATH[step], rtol=1e-12)
    resumed, unbroken = run(score, checkpoint=tmp_path, **options), run(score, **options)
    assert_array_equal(resumed.params, unbroken.params)
    assert_array_equal(resumed.history.validation, unbroken.history.validation)


def test_a_second_ctrl_c_ends_the_function_and_the_run_is_saved(tmp_path):
    def impatient(w):
        for _ in range(2 if w.any() else 0):
            os.kill(os.getpid(), signal.SIGINT)
        return 0.0

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(jaxgd.Interrupted):
            run(impatient, steps=25, checkpoint=tmp_path)
    finally:
        signal.signal(signal.SIGINT, before)
    saved = jaxgd.restore(tmp_path, np.zeros(3))
    assert (saved.steps, list(saved.history.validation_step)) == (11, [0])


def test_a_checkpoint_that_was_validated_on_data_is_another_runs(tmp_path):
    run(DATA, steps=11, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="validation by a function"):
        run(score, steps=22, checkpoint=tmp_path)
    forced = run(score, steps=22, checkpoint=tmp_path, resume="force")
    assert_array_equal(forced.history.validation_step, [11, 22])


def test_its_random_draws_do_not_change_those_of_the_loader():
    class Loader:
        def __iter__(self):
            for _ in range(5):
                rows = random.sample(range(103), 10)
                yield DATA[0][rows], DATA[1][rows]

    def seeded(validation):
        random.seed(0)
        return run(validation, Loader(), epochs=4)

    drawing = seeded(lambda w: random.random())
    assert_array_equal(drawing.params, seeded(None).params)
    assert len(set(drawing.history.validation)) == 5


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (squared_error, {}, r"callable as validation\(params\).*goes in validation_loss"),
        (score, {"state": 0}, r"validation\(params, state=state\)"),
        (score, {"validation_loss": squared_error}, "leave one of them out"),
        (lambda w: None, {}, "the value is None"),
        (lambda w: w, {}, r"the value is an array of shape \(3,\)"),
        (lambda w: (1.0, [2.0]), {}, r"got \[2.0\] as the metrics"),
        (lambda w: (1.0, {"text": "once"}), {}, "'text' is 'once'"),
    ],
)
def test_a_function_of_the_wrong_form_is_refused(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(function, **options)


def test_it_is_refused_under_a_transformation():
    with pytest.raises(ValueError, match="a function as validation needs the host"):
        jax.jit(lambda: run(score).params)()
