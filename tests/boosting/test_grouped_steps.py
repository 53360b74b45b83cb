"""An accelerator takes steps in groups, one trial length a turn. Its path is the CPU's."""

from unittest import mock

import numpy as np
from numpy.testing import assert_allclose

from jaxgd import boosting
from jaxgd._core import hardware
from jaxgd._jax import launch
from jaxgd.boosting._engine import gradient_loop

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 15))
SIGNAL = X[:, 0] / 2 - X[:, 1] / 3
COUNTS = RNG.poisson(1000 * np.exp(SIGNAL))


def on_both(X, y, **options):
    """The CPU's model, once it is shown to be an accelerator's; and what that ran in groups."""
    with (
        mock.patch.object(hardware, "CPU", hardware.ACCELERATOR),
        mock.patch.object(hardware, "while_loop", wraps=hardware.while_loop) as grouped,
        mock.patch.dict(launch._executables, clear=True),
    ):
        accelerated = boosting.fit(X, y, steps=40, **options)
    model = boosting.fit(X, y, steps=40, **options)
    assert accelerated.selected == model.selected
    for name in ("rates", "increments", "risk", "falls"):
        found, expected = getattr(accelerated.path, name), getattr(model.path, name)
        assert_allclose(found, expected, rtol=1e-9, atol=1e-10)
    return model, {call.args[1].__name__ for call in grouped.call_args_list}


def test_each_predictor_halves_its_own_step():
    y = (SIGNAL + np.exp(X[:, 2] / 2) * X[:, 3]) / 20
    model, grouped = on_both(X[:, :3], y, family="normal", step_length="gradient")
    assert grouped == {"turn"}
    assert model.path.rates.min() < 0.1 == model.path.rates.max()


def test_a_shortlist_of_a_large_x_halves_its_steps_too(monkeypatch):
    for name, value in {
        "SMALLEST_TO_SKIP": 0,
        "SHORTLIST": 4,
        "QUICK_PASS_BYTES": X.nbytes,
    }.items():
        monkeypatch.setattr(gradient_loop, name, value)
    model, grouped = on_both(X, COUNTS, family="poisson", step_length="gradient")
    assert grouped == {"turn"}
    assert model.path.rates.max() < 0.01


def test_a_gaussian_fit_leaves_the_gram_matrix_if_a_learner_has_no_rows_in_it(monkeypatch):
    monkeypatch.setattr("jaxgd.boosting._engine.gram_loop.FEW_ROWS", 0)
    learners = {"x0": boosting.linear(by="x1")}
    model, grouped = on_both(X[:, :3], SIGNAL + X[:, 0] * X[:, 1] + X[:, 2], learners=learners)
    assert grouped == {"turn"} and {"x0:x1", "x2"} <= set(model.selected)


def test_a_step_with_a_loop_of_its_own_is_not_grouped():
    assert on_both(X[:, :3], SIGNAL + X[:, 3], family="huber")[1] == {"narrow"}
