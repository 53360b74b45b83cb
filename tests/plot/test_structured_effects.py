import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import boosting, plot
from jaxgd.boosting import linear, random, spline, surface

RNG = np.random.default_rng(0)
X = dict(zip("xzuv", RNG.uniform(1, 3, (4, 200)), strict=True))
X |= {"site": RNG.choice(list("abc"), 200), "clinic": np.arange(200) % 40}
Y = np.sin(3 * X["x"]) * (X["z"] + (X["site"] == "c")) + X["u"] * X["v"] + X["clinic"] % 3
Y += X["x"] * RNG.normal(size=200) / 3


def test_maps_varying_coefficients_and_random_effects():
    learners = {
        "x": [spline(by="z"), linear(by="site")],
        ("u", "v"): surface(2),
        "clinic": random(20),
    }
    model = boosting.fit(X, Y, learners=learners, steps=300)
    by_z, by_site, plane, levels = plot.effects(
        model, columns=[("x", "z"), ("x", "site"), ("u", "v"), "clinic"]
    )
    x, drawn = by_z.lines[0].get_data()
    assert_allclose(drawn, model.effect(("x", "z"), (x, 1)))
    assert (by_z.get_ylabel(), by_site.get_ylabel()) == ("coefficient of z", "against site = a")
    assert_allclose(by_site.lines[1].get_ydata(), model.effect(("x", "site"), (x, "c")))
    corner = model.effect(("u", "v"), (X["u"].max(), X["v"].min()))
    assert plane.collections[0].get_array()[0, -1] == pytest.approx(corner)
    assert_allclose(levels.lines[0].get_ydata(), np.sort(model.effect("clinic", range(40))))
    with pytest.raises(ValueError, match="no term of just 'u'"):
        plot.effects(model, X, "u")


def test_a_surface_by_a_factor_has_a_map_for_each_level():
    frame = {name: X[name] for name in ("u", "v", "site")}
    learners = {("u", "v"): surface(1, df=9, by="site"), "site": []}
    model = boosting.fit(frame, Y, learners=learners, steps=5)
    for level, ax in zip("bc", plot.effects(model), strict=True):
        corner = model.effect(("u", "v", "site"), (X["u"].max(), X["v"].min(), level))
        assert ax.collections[0].get_array()[0, -1] == pytest.approx(corner)


def test_a_row_of_panels_with_bands_for_each_predictor():
    frame = {name: X[name] for name in "xu"}
    bands = boosting.bands(frame, Y, 10, family="normal", learners={"x": spline()})
    axes = plot.effects(bands, frame, ["x", "u"])
    assert [[ax.get_title("left") for ax in row] for row in axes] == [["mu"] * 2, ["sigma"] * 2]
    draws = bands.draws("x", axes[1, 0].lines[0].get_xdata(), parameter="sigma")
    lower, upper = bands.ends(draws - bands.draws("x", X["x"], parameter="sigma").mean(1)[:, None])
    shaded = axes[1, 0].collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([shaded.min(), shaded.max()], [lower.min(), upper.max()])
    legend = plot.coef_path(bands.model, parameter="mu").get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["mu: u"]


@pytest.mark.parametrize("learner", ["x", ("x", "u"), "clinic"])
def test_effects_on_a_spread_are_centred_and_name_their_link(learner):
    frame = {name: X[name] for name in ("x", "u", "clinic")}
    y = 30 * X["x"] + X["x"] * np.random.default_rng(1).normal(size=200)  # sigma falls far
    kind = {"x": spline(), ("x", "u"): surface(2), "clinic": random(20)}[learner]
    learners = {"x": linear(), "u": [], "clinic": []} | {learner: kind}
    model = boosting.fit(frame, y, family="normal", learners=learners, steps=200)
    for rows in (frame, None):
        mu, sigma = plot.effects(model, rows, [learner]).ravel()
        if learner == ("x", "u"):
            drawn, label = sigma.collections[0].get_array(), sigma.figure.axes[-1].get_ylabel()
        else:
            drawn, label = sigma.lines[0].get_ydata(), sigma.get_ylabel()
            assert mu.get_ylabel() == "partial effect on mu"
        assert label == "partial effect on log(sigma)"
        assert abs(drawn.mean()) < 0.1 * np.ptp(drawn)
    if learner == "x":
        at, drawn = plot.effects(model, frame, "x", parameter="sigma").lines[0].get_data()
        level = model.effect("x", X["x"], parameter="sigma").mean()
        assert level < -1
        assert_allclose(drawn, model.effect("x", at, parameter="sigma") - level)


def test_the_path_of_a_mandatory_column_starts_at_its_own_fit():
    model = boosting.fit({name: X[name] for name in "xu"}, Y, mandatory="u")
    first = plot.coef_path(model).lines[0].get_ydata()[0]
    assert first == pytest.approx(np.polyfit(X["u"], Y, 1)[0] * X["u"].std())
