from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import boosting, plot
from tests.plot.looking import assert_nothing_is_clipped, legend_of

RNG = np.random.default_rng(0)
NAMES = ["_cost $\\x$", "bend", "group"]
X = pd.DataFrame(RNG.normal(size=(100, 2)), columns=NAMES[:2]).assign(group=["$a", "_b$"] * 50)
Y = X.iloc[:, 0] + np.cos(2 * X.bend) + (X.group == "_b$") + RNG.normal(size=100)
LEARNERS = {"bend": boosting.spline(), "group": boosting.categorical()}


@pytest.fixture(scope="module")
def model():
    return boosting.fit(X, Y, learners=LEARNERS, steps=2000)


def test_coefficient_paths_are_those_of_the_shorter_models(model):
    ax = plot.coef_path(model.at(300), intercept=True, standardize=False)
    for name, line in zip(legend_of(ax), ax.get_lines(), strict=True):
        for steps in (0, 17, 300):
            short = model.at(steps)
            assert line.get_ydata()[steps] == pytest.approx(short.coef.get(name, short.intercept))
    assert set(legend_of(ax)) == {"(intercept)", NAMES[0], "group[_b$]"}
    assert_nothing_is_clipped(ax)


def test_only_ten_paths_are_labelled():
    wide = RNG.normal(size=(100, 14))
    ax = plot.coef_path(boosting.fit(wide, wide.sum(axis=1), steps=500))
    assert (len(ax.get_lines()), legend_of(ax)[-1]) == (14, "4 more")


def test_paths_are_ranked_by_importance_and_drawn_on_one_scale():
    rng = np.random.default_rng(1)
    plain = rng.normal(size=(100, 14))
    y, units = plain @ np.linspace(3, 1, 14), np.geomspace(1e6, 1e-3, 14)
    model = boosting.fit(plain * units, y, steps=500)
    ax, importance = plot.coef_path(model), model.importance()
    ranked = sorted(importance, key=importance.get, reverse=True)
    assert legend_of(ax)[:10] == ranked[:10]
    ends = [line.get_ydata()[-1] for line in ax.get_lines()]
    places = [int(name[1:]) for name in ranked]
    assert_allclose(ends, (model.slopes * units * plain.std(axis=0))[places])


def test_a_file_with_no_standard_deviations_is_drawn_in_its_own_units():
    model = jaxgd.load(Path(__file__).parents[1] / "models/format-2/boosted.safetensors")
    ax = plot.coef_path(model)
    assert (ax.get_ylabel(), ax.get_lines()[0].get_ydata()[-1]) == ("coefficient", 1.5)


def test_a_first_level_that_matters_has_its_path():
    frame = {"g": np.arange(100) % 4, "noise": X.bend}
    y, frame["g"] = 3.0 * (frame["g"] == 0), np.array(list("abcd"))[frame["g"]]
    ax = plot.coef_path(boosting.fit(frame, y))
    assert legend_of(ax) == ["g[a]"]
    assert ax.get_lines()[0].get_ydata()[-1] == pytest.approx(3 * (1 - 0.9**100))


def test_the_minimum_of_a_criterion_is_marked(model):
    aic, folds = boosting.aic(model, X, Y), boosting.cross_validate(X, Y, 3, steps=500)
    for result, lowest in ((aic, aic.values.min()), (folds, folds.risk.mean(axis=0).min())):
        ax = plot.selection(result)
        assert_allclose(ax.get_lines()[-1].get_xydata(), [[result.best_steps, lowest]])
        assert_nothing_is_clipped(ax)


def test_bars_show_importance_and_frequencies(model):
    stability = boosting.stability(X, Y, q=2, pairs=5)
    shares = pd.Series(model.selected).value_counts(normalize=True).to_dict()
    for ax, values in (
        (plot.importance(model), model.importance()),
        (plot.selection(stability), stability.frequency),
        (plot.selection(model), shares),
    ):
        labels = [text.get_text() for text in ax.get_yticklabels()]
        assert [bar.get_width() for bar in ax.patches] == [values[name] for name in labels]
        assert len(labels) == np.count_nonzero(list(values.values()))
        assert_nothing_is_clipped(ax)


def test_effects_have_a_panel_for_each_column(model):
    panels = plot.effects(model, X)
    assert [ax.get_xlabel() for ax in panels] == NAMES
    x, effect = panels[1].get_lines()[0].get_data()
    assert_allclose(effect, model.effect("bend", x))
    assert_allclose(panels[2].get_lines()[0].get_ydata(), [0, model.coef["group[_b$]"]])
    assert_nothing_is_clipped(panels[0])
    assert [ax.get_xlabel() for ax in plot.effects(model)] == NAMES[1:]


def test_effects_draw_on_given_axes(model):
    first, second = plt.subplots(1, 2)[1]
    assert plot.effects(model, columns="bend", ax=first) is first
    assert legend_of(plot.effects(model, X, ax=second)) == NAMES


def test_a_column_may_be_named_by_a_number():
    frame = pd.DataFrame(X.iloc[:, :2].to_numpy())
    assert plot.effects(jaxgd.glm.fit(frame, Y), frame, columns=1).get_xlabel() == "1"


def test_what_cannot_be_drawn_is_refused(model):
    with pytest.raises(ValueError, match="is linear, so effects needs X"):
        plot.effects(model, columns=NAMES[0])
    with pytest.raises(ValueError, match="no column 'bent'; the nearest is 'bend'"):
        plot.effects(model, X, "bent")
    with pytest.raises(ValueError, match="selected no linear"):
        plot.coef_path(model.at(0))
    for draw in (plot.coef_path, plot.importance, plot.selection, plot.effects):
        with pytest.raises(TypeError, match="got dict"):
            draw({})
