import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxgd import glm, plot
from tests.plot.looking import assert_nothing_is_clipped, legend_of

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(100, 12)) * np.geomspace(1e3, 1e-3, 12)).add_prefix("_$")
Y = X["_$0"] / 300 + 1000 * X["_$11"] + RNG.normal(size=100)


@pytest.mark.parametrize("penalties", [20, [1, 0.1, 0.01, 0]])
def test_slopes_and_risk_are_drawn_against_the_falling_penalty(penalties):
    cv = glm.cross_validate(X, Y, 3, penalties=penalties)
    path, paths, risks = cv.path, plot.coef_path(cv), plot.selection(cv)
    assert legend_of(paths)[:2] + legend_of(paths)[10:11] == ["_$0", "_$11", "2 more"]
    assert_allclose(
        paths.lines[0].get_data(), [path.penalties, path.slopes[:, 0] * X["_$0"].std(ddof=0)]
    )
    assert_allclose(risks.lines[0].get_data(), [path.penalties, cv.mean_risk])
    for ax in (paths, risks):
        marks = [line.get_xdata()[0] for line in ax.lines[-2:]]
        assert marks == [cv.best_penalty, cv.one_standard_error_penalty] and ax.xaxis_inverted()
        assert_nothing_is_clipped(ax)
        assert (ax.texts[-1].get_text(), ax.texts[-1].xy[0]) == ("12", path.penalties[-1])


@pytest.mark.parametrize("classes", [2, 3])
def test_the_chosen_model_sets_the_scale_and_the_labels_and_not_the_overfitted_end(classes):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(60, 12))
    y = (2 * x[:, :classes] + rng.gumbel(size=(60, classes))).argmax(axis=1)
    penalties = np.geomspace(0.3, 1e-4, 15)
    cv = glm.cross_validate(x, y, 3, family="multinomial", penalties=penalties)
    drawn = abs(cv.path.slopes * cv.path.spreads)
    best = list(penalties).index(cv.best_penalty)
    assert drawn[-1].max() > 2.5 * drawn[best].max()
    ax = plot.coef_path(cv)
    assert drawn[best].max() < max(np.abs(ax.get_ylim())) < 2.1 * drawn[: best + 1].max()
    assert all(line.get_ydata()[: best + 1].any() for line in ax.lines[:classes])
    assert max(np.abs(plot.coef_path(cv.path).get_ylim())) > drawn[-1].max()


def test_one_class_can_be_drawn_in_the_units_of_x():
    path = glm.path(X, np.digitize(Y, [-2, 2]), family="multinomial", penalties=[0.1, 0.05])
    ax = plot.coef_path(path, parameter=2, intercept=True, standardize=False)
    assert legend_of(ax)[:2] == ["2: (intercept)", "2: _$0"]
    assert_allclose(ax.lines[1].get_ydata(), path.slopes[:, 2, 0])
    with pytest.raises(ValueError, match="every slope is 0"):
        plot.coef_path(glm.path(X, Y, penalties=1))
    with pytest.raises(TypeError, match="glm's path or cross_validate, got GLM"):
        plot.coef_path(path.models[0])
