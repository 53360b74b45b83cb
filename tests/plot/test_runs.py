"""Pictures of runs hold the run's own numbers."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import jaxgd
from jaxgd import plot
from tests.plot.looking import assert_nothing_is_clipped, legend_of

# Descent on the bowl shrinks each coordinate by a fixed factor a step.
PATH = np.array([-3.0, 3.0]) * np.array([0.9, 0.8]) ** np.arange(41)[:, None]
X = np.linspace(-5, 5, 50)
Y = X + 3


def bowl(p):
    return p[0] ** 2 + 2 * p[1] ** 2


def line(p, x):
    return p["a"] + p["b"] * x


def squared_error(p, batch):
    error = jnp.mean((line(p, batch[0]) - batch[1]) ** 2)
    return error, {"root": jnp.sqrt(error)}


def descend(fun=bowl, x0=(-3.0, 3.0), rate=0.05, steps=40):
    x0 = list(x0) if isinstance(x0, tuple) else x0
    return jaxgd.minimize(fun, x0, optax.sgd(rate), max_steps=steps, tol=0, record_params=True)


@pytest.fixture(scope="module")
def run():
    return descend()


@pytest.fixture(scope="module")
def diverged():
    with pytest.warns(jaxgd.ConvergenceWarning):
        return descend(rate=1e3, steps=200)


@pytest.fixture(scope="module")
def trained():
    options = {"batch_size": 10, "epochs": 8, "has_aux": True, "record_params": True}
    start, data = {"a": 0.0, "b": 0.0}, (X, Y)
    return jaxgd.train(squared_error, start, data, optax.sgd(0.02), validation=data, **options)


def test_history_draws_the_values_on_the_given_axes(run):
    _, given = plt.subplots()
    assert plot.history(run, ax=given) is given
    assert_allclose(given.lines[0].get_xydata(), np.column_stack([np.arange(41), bowl(PATH.T)]))
    assert (given.get_xlabel(), given.get_ylabel(), given.get_yscale()) == ("step", "value", "log")
    norms = plot.history(run, "grad_norm", against="evaluations").lines[0]
    assert_allclose(norms.get_ydata(), np.abs(PATH * [2, 4]).max(axis=1))
    assert_array_equal(norms.get_xdata(), run.history.evaluations)


def test_history_adds_the_validation_loss_and_finds_metrics(trained):
    ax = plot.history(trained)
    assert legend_of(ax) == ["training", "validation"]
    assert_array_equal(ax.lines[1].get_ydata(), trained.history.validation)
    drawn = plot.history(trained, "root").lines[0].get_ydata()
    assert_array_equal(drawn, trained.history.metrics["root"])


def test_names_stay_text_and_a_divergence_is_told(run, diverged):
    ax = plot.history({"_costs $5 or $6": run, r"$\oops$": diverged})
    assert legend_of(ax) == ["_costs $5 or $6", rf"$\oops$, diverged at step {diverged.steps}"]
    assert_nothing_is_clipped(ax)


def test_a_history_made_under_jit_is_drawn_without_its_padding():
    def solve(x0):
        return jaxgd.minimize(bowl, x0, optax.sgd(0.2), max_steps=500, tol=1e-3)

    result = jax.jit(solve)(jnp.ones(2))
    assert_array_equal(plot.history(result).lines[0].get_xdata(), np.arange(result.steps + 1))


def test_params_are_named_after_their_place_in_the_tree(trained):
    ax = plot.params(trained)
    assert legend_of(ax) == ["a", "b"]
    assert_array_equal(ax.lines[1].get_ydata(), trained.history.params["b"])
    assert_nothing_is_clipped(ax)


def test_params_of_a_model_are_those_that_moved_most():
    model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    result = descend(lambda model: (model(jnp.ones(2))[0] - 2) ** 2, model, steps=5)
    ax = plot.params(result)
    assert ax.get_legend().get_title().get_text() == "10 of 17"
    bias = ax.lines[legend_of(ax).index("layers.1.bias[0]")]
    assert bias.get_ydata()[-1] == result.params.layers[1].bias[0]


def test_contour_draws_the_objective_and_an_arrow_for_each_step(run):
    ax = plot.contour(run, lambda p, scale: (scale * bowl(p), "aux"), args=(2.0,), names=["x", "y"])
    _, levels, arrows = ax.collections
    for level, curve in list(zip(levels.levels, levels.get_paths(), strict=True))[2:-1]:
        assert_allclose(2 * bowl(curve.vertices.T), level, rtol=0.01)
    assert_allclose(np.column_stack([arrows.X, arrows.Y]), PATH[:-1])
    assert_allclose(np.column_stack([arrows.U, arrows.V]), np.diff(PATH, axis=0))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "y")
    assert_nothing_is_clipped(ax)


@pytest.mark.parametrize(
    ("residuals", "has_aux"),
    [
        (lambda p: jnp.array([1, 2**0.5]) * p, False),
        (lambda p: (p[0], 2**0.5 * p[1]), False),
        (lambda p: ({"both": p[:1] + 2**0.5 * 1j * p[1:]}, p.sum()), True),
    ],
)
def test_contour_draws_the_sum_of_squares_of_a_fit(residuals, has_aux):
    fit = jaxgd.least_squares(residuals, PATH[0], has_aux=has_aux, record_params=True)
    drawings = [(residuals, "sum of squares")] + [(bowl, "value")] * (not has_aux)
    for fun, name in drawings:
        ax = plot.contour(fit, fun)
        levels = ax.collections[1]
        assert_allclose(bowl(levels.get_paths()[8].vertices.T), levels.levels[8], rtol=0.01)
        assert ax.figure.axes[-1].get_ylabel() == name


def test_contour_holds_other_parameters_at_the_answer_and_keeps_float64():
    def fun(p):
        return jnp.sum((p - (1e9 + np.arange(3))) ** 2)

    result = descend(fun, np.full(3, 1e9 - 1), rate=0.25)
    levels = plot.contour(result, fun, coordinates=np.array([0, 2])).collections[1]
    distances = ((levels.get_paths()[8].vertices - [1e9, 1e9 + 2]) ** 2).sum(axis=1)
    assert_allclose(distances, levels.levels[8], rtol=0.01)


@pytest.mark.filterwarnings("error")
def test_a_diverged_run_and_a_run_of_no_steps_can_be_drawn(diverged):
    for result in (diverged, descend(steps=0)):
        fitted = plot.fits(result, lambda p, x: p[0] + p[1] * x, X, Y)
        for ax in (plot.history(result), plot.params(result), plot.contour(result, bowl), fitted):
            assert np.isfinite(ax.axis()).all()
            ax.figure.draw_without_rendering()
        assert np.ptp(fitted.get_ylim()) < 100


def test_animate_saves_frames_that_end_on_the_whole_path(run, tmp_path):
    _, ax = plt.subplots(figsize=(3, 3))
    animation, draws = plot.animate(run, bowl, frames=4, ax=ax), []
    ax.figure.canvas.mpl_connect("draw_event", draws.append)
    animation.save(tmp_path / "run.gif", writer="pillow", dpi=40)
    with Image.open(tmp_path / "run.gif") as picture:
        assert picture.n_frames == len(draws) == 4
    assert_allclose(ax.lines[-1].get_xydata(), PATH)
    assert ax.texts[0].get_text() == f"step 40\nvalue {bowl(PATH[-1]):.5g}"


def test_fits_draws_the_model_at_the_chosen_steps(trained):
    x, y = pd.Series(X, name="$ paid, in $"), pd.Series(Y, name="_gain")
    frozen = dataclasses.replace(trained, params=trained.params | {"table": np.zeros(11)})

    def predict(p, x):
        return line(p, x) + p["table"][x.astype(int)]

    ax = plot.fits(frozen, predict, x, y, steps=[0, 3, 40])
    assert legend_of(ax) == ["data", "step 0", "step 3", "step 40"]
    across, up = ax.lines[2].get_data()
    assert_allclose(up, line(jax.tree.map(lambda p: p[3], trained.history.params), across))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$ paid, in $", "_gain")
    assert_nothing_is_clipped(ax)


def test_a_million_points_are_thinned_but_their_extremes_stay(run, trained):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 1_000_000))
    y[[123_456, 654_321]] = 50, -50
    cloud = plot.fits(trained, line, x, y).lines[0].get_ydata()
    long = dataclasses.replace(run, history=jaxgd.History(np.arange(len(y)), y, y))
    curve = plot.history(long).lines[0].get_ydata()
    for drawn in (cloud, curve):
        assert len(drawn) < 30_000
        assert (drawn.min(), drawn.max()) == (-50, 50)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda run: plot.history(run.history), "must be a jaxgd.Result, got History"),
        (lambda run: plot.history(run, "loss"), "what must be one of 'value', 'grad_norm'"),
        (lambda run: plot.history(jax.tree.map(lambda x: x[None], run)), "a batch of runs"),
        (lambda run: plot.history(run, ax=plt), "ax must be one matplotlib Axes"),
        (lambda run: plot.params(run, names=["x"]), "names must hold 2 labels"),
        (lambda run: plot.contour(run, bowl, coordinates=(0, 2)), "two indices below 2"),
        (lambda run: plot.contour(run, bowl, limits=(0, 1)), "limits must be"),
        (lambda run: plot.contour(run, lambda p: p), "fun must return a scalar"),
        (lambda run: plot.animate(run, bowl, fps=0), "fps must be above 0"),
        (lambda run: plot.fits(run, line, X, Y[1:]), "x has 50 rows and y has 49"),
        (lambda run: plot.fits(run, line, X, Y, steps=[41]), "from 0 to 40"),
        (lambda run: plot.fits(run, lambda p, x: p, X, Y), "one value a row"),
        (lambda run: plot.params(dataclasses.replace(run, history=BARE)), "record_params=True"),
    ],
)
def test_bad_input_is_named_before_a_figure_is_made(run, draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(run)
    assert not plt.get_fignums()


BARE = jaxgd.History(np.arange(2), np.ones(2), np.ones(2))


def test_history_draws_validation_metrics_alone_or_beside_their_training_twins():
    result = jaxgd.train(
        lambda p, _: (-p, {"both": p}),
        0.0,
        np.zeros(4),
        optax.sgd(1.0),
        steps=4,
        has_aux=True,
        validation=np.zeros(4),
        validation_loss=lambda p, _: (-p, {"both": 2 * p, "alone": 3 * p}),
        validate_every=2,
    )
    both, alone = (plot.history(result, name).get_lines() for name in ("both", "alone"))
    assert [x.get_ydata().tolist() for x in both] == [[0, 0, 1, 2, 3], [0, 4, 8]]
    assert [x.get_xydata().tolist() for x in alone] == [[[0, 0], [2, 6], [4, 12]]]
