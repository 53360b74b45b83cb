"""Pictures of studies, against descent on a bowl in closed form."""

import functools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgd
from jaxgd import plot
from tests.plot.looking import assert_nothing_is_clipped, legend_of
from tests.studies.problems import SHARED, any_winner, bowl, descended, fixed, random_start, rates

RATES = [0.01, 0.1, 1.5, 1.99, 1e12]


@functools.cache
def starts():
    return [random_start(jax.random.key(seed)) for seed in range(6)]


def finals(rate, steps=30):
    return [descended(x0, rate, steps) for x0 in starts()]


@pytest.fixture(scope="module")
def study():
    rules = {"_tuned $": (optax.sgd, rates(*RATES)), "fixed": fixed(0.5)}
    return jaxgd.compare(bowl, random_start, rules, seeds=6, test_seeds=0, **SHARED)


def test_curves_are_medians_inside_their_quantile_bands(study):
    ax = plot.study(study, "evaluations", band=(0.1, 0.9))
    assert legend_of(ax) == ["_tuned $, learning_rate=1.5", "fixed"]
    assert_array_equal(ax.lines[0].get_xdata(), np.arange(1, 32))
    assert_allclose(ax.lines[0].get_ydata(), [np.median(finals(1.5, k)) for k in range(31)])
    outline = ax.collections[0].get_paths()[0].vertices
    assert_allclose(
        np.unique(outline[outline[:, 0] == 31, 1]), np.quantile(finals(1.5), [0.1, 0.9])
    )
    assert_nothing_is_clipped(ax)


def test_final_values_against_a_setting_mark_the_best_and_the_diverged(study):
    ax = plot.study(study, "learning_rate", minimum=-1.0)
    tuned, crosses, star, level, _ = ax.lines
    assert_allclose(tuned.get_ydata(), [*(np.median(finals(x)) + 1 for x in RATES[:4]), np.nan])
    assert (list(crosses.get_xdata()), list(star.get_xdata())) == ([1e12], [1.5])
    assert_allclose(level.get_ydata(), np.median(finals(0.5)) + 1)
    assert legend_of(ax) == ["_tuned $", "fixed", "diverged"]
    assert (ax.get_xscale(), ax.get_ylabel()) == ("log", "final value − minimum")
    assert_nothing_is_clipped(ax)


@any_winner
def test_a_sweep_shows_its_winner_at_zero_and_is_not_dwarfed_by_a_blow_up():
    def make(rate, kind):
        return optax.sgd(rate)

    grid = {"rate": np.arange(31) / 16, "kind": ["$plain"]}
    study = jaxgd.sweep(lambda x: x**2, 1.0, make, grid, steps=20)
    ax = plot.study(study)
    assert len(ax.lines) == 7 and "rate=0.5, kind=$plain" in legend_of(ax)
    assert ax.get_ylim()[0] < 0 < ax.get_ylim()[1] < 100
    assert_nothing_is_clipped(ax)
    assert [text.get_text() for text in plot.study(study, "kind").get_xticklabels()] == ["$plain"]
    assert plot.study(study, "rate").get_xscale() == "symlog"


@any_winner
@pytest.mark.parametrize("extra", [1, 6])
def test_the_legend_of_a_random_search_names_every_setting_that_differs(extra):
    def make(learning_rate, held, **others):
        return optax.sgd(learning_rate + sum(others.values()) / 100)

    space = {f"another_setting_{i}": stats.uniform() for i in range(extra)}
    space |= {"learning_rate": stats.uniform(), "held": "fixed"}
    study = jaxgd.sweep(bowl, np.ones(3), make, space, steps=3, trials=7)
    ax = plot.study(study)
    for text, candidate in zip(legend_of(ax), study.candidates, strict=True):
        named = dict(part.split("=") for part in text.replace(",", "").split())
        assert named == {key: x for key, x in candidate.labels.items() if key != "held"}
    assert_nothing_is_clipped(ax)
    assert ax.get_position().width > 0.5 and ax.get_position().height > 0.8


def test_neither_a_lucky_first_batch_nor_a_lone_setting_hides_a_line():
    targets = np.array([0.001, 1, -1, 2, -2, 1, -1, 2])
    options = {"data": targets, "batch_size": 1, "sampling": "sequential", "epochs": 1}
    rules = {"tuned": (optax.sgd, rates(0.01)), "fixed": optax.sgd(0.01)}
    study = jaxgd.compare(lambda w, y: (w - y[0]) ** 2, 0.0, rules, **options)
    assert plot.study(study).get_ylim()[1] > 4
    assert_allclose(plot.study(study, "learning_rate").lines[-1].get_xdata(), [0.005, 0.015])


@pytest.mark.filterwarnings("error")
def test_a_study_in_which_everything_diverged_can_be_drawn():
    with pytest.warns(jaxgd.ConvergenceWarning):
        study = jaxgd.sweep(bowl, np.ones(3), optax.sgd, rates(1e12, 1e13, 1e14), steps=30)
    for against in ("steps", "learning_rate"):
        ax = plot.study(study, against)
        assert "diverged" in legend_of(ax)[-1]
        assert_nothing_is_clipped(ax)


def test_bad_input_is_named(study):
    with pytest.raises(
        ValueError, match="'steps', 'evaluations', 'seconds', 'learning_rate', got 'lr'"
    ):
        plot.study(study, "lr")
    with pytest.raises(ValueError, match="band must be two quantiles"):
        plot.study(study, band=(25, 75))
    with pytest.raises(TypeError, match="must be a jaxgd.Study, got dict"):
        plot.study(study.table())


@any_winner
def test_a_setting_that_the_winner_lacks_is_still_drawn():
    settings = [rates(1, 1.25, 1.5), rates(0.01) | {"momentum": [0.1, 0.5]}]
    study = jaxgd.sweep(bowl, np.ones(3), optax.sgd, settings, steps=30)
    drawn = plot.study(study, "momentum").lines[0].get_xydata()
    assert_allclose(drawn.T, [[0.1, 0.5], [each.value for each in study.candidates[3:]]])
