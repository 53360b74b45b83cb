"""A long path of each of these families reaches the maximum of an independent likelihood."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.scipy import stats as jax_stats
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxgd
from jaxgd import boosting, families, glm

pytestmark = pytest.mark.filterwarnings("ignore:.*lowest at the last step")

RNG = np.random.default_rng(1)
X = RNG.normal(size=(250, 2))
ONES, OFFSET = sm.add_constant(X), RNG.normal(size=250) / 3
SPREAD = 1 + 2 * X[:, 0] + np.exp(X[:, 1] / 2) * RNG.normal(size=250)
COUNTS = RNG.poisson(np.exp(1 + X[:, 0] / 2 + OFFSET)) * (RNG.logistic(size=250) > X[:, 1] - 1)
CLASSES = np.digitize(X @ [1, -0.5] + RNG.logistic(size=250), [-1, 0, 1.5])


def table(model):
    return np.column_stack([list(model.intercept.values()), model.slopes])


def likeliest(log_density, start):
    def risk(p):
        return -log_density(*(p.reshape(-1, 3) @ ONES.T)).mean()

    found = optimize.minimize(risk, np.ravel(start), jac="3-point", options={"gtol": 1e-9})
    return found.x.reshape(-1, 3), found.fun


@pytest.mark.parametrize("options", [{"steps": 3000}, {"steps": 0, "mandatory": ["x0", "x1"]}])
def test_normal(options):
    model = boosting.fit(X, SPREAD, family="normal", **options)
    expected, risk = likeliest(lambda m, s: stats.norm.logpdf(SPREAD, m, np.exp(s)), np.zeros(6))
    assert_allclose(table(model), expected, atol=1e-6)
    assert model.risk[-1] == pytest.approx(risk)
    assert_allclose(model.predict(X), ONES @ expected[0], atol=1e-5)
    assert_allclose(model.predict(X, parameter="sigma"), np.exp(ONES @ expected[1]), rtol=1e-5)
    assert model.effect("x1", 2, parameter="sigma") == 2 * model.coef["sigma"]["x1"]


def test_a_normal_path_does_not_depend_on_the_unit_of_y():
    model = boosting.fit(X, SPREAD, family="normal")
    for unit in (1e-6, 1e6):
        other = boosting.fit(X, unit * SPREAD, family="normal")
        assert other.selected == model.selected
        assert_allclose(
            other.predict(X, parameter="sigma") / unit, model.predict(X, parameter="sigma")
        )


def test_zero_inflated_poisson_with_an_offset():
    model = boosting.fit(X, COUNTS, family="zero_inflated_poisson", offset=OFFSET, steps=3000)
    expected = sm.ZeroInflatedPoisson(COUNTS, ONES, ONES, offset=OFFSET)
    expected = expected.fit(method="bfgs", gtol=1e-7, maxiter=500, disp=0)
    assert_allclose(table(model)[::-1].ravel(), expected.params, atol=1e-5)
    assert model.risk[-1] == pytest.approx(-expected.llf / 250)
    assert_allclose(model.predict(X, OFFSET), expected.predict(), rtol=1e-5)


def test_multinomial_whatever_the_order_of_the_classes():
    labels = np.array(list("dbca"))[CLASSES]
    model = boosting.fit(X, labels, family="multinomial", steps=3000)
    expected = sm.MNLogit(CLASSES, ONES).fit(disp=0)
    assert_allclose(model.predict(X)[:, [3, 1, 2, 0]], expected.predict(), atol=1e-6)
    assert model.risk[-1] == pytest.approx(-expected.llf / 250)
    early = boosting.fit(X, CLASSES, family="multinomial", steps=30)
    assert_allclose(model.at(30).predict(X, parameter="d"), early.predict(X, parameter=0))
    assert list(model.coef) == list("abcd")


def test_ordinal():
    grades = pd.Categorical.from_codes(CLASSES, ["poor", "fair", "good", "best"], ordered=True)
    model = boosting.fit(X, grades, family="ordinal", steps=1000)
    ordered = OrderedModel(CLASSES, X, distr="logit")
    expected = ordered.fit(method="bfgs", gtol=1e-8, disp=0)
    assert_allclose(model.slopes, expected.params[:2], atol=1e-5)
    assert_allclose(model.predict(X), expected.predict(), atol=1e-5)
    thresholds = ordered.transform_threshold_params(expected.params)[1:-1]
    assert_allclose(model.nuisance - model.intercept, thresholds, atol=1e-5)
    assert "'poor' < 'fair' < 'good' < 'best'; thresholds" in str(model)


def test_tweedie_in_both_fits():
    y, options = COUNTS * 1e3, {"family": families.Tweedie(1.6), "offset": OFFSET}
    expected = sm.GLM(y, ONES, sm.families.Tweedie(var_power=1.6), OFFSET).fit(tol=1e-13)
    boosted = boosting.fit(X, y, steps=1000, **options)
    for model in (boosted, glm.fit(X, y, **options)):
        assert_allclose([model.intercept, *model.slopes], expected.params, atol=1e-6)
    assert boosted.risk[-1] == pytest.approx(expected.deviance / 500)


def student(y, mu, sigma):
    return jnp.log(sigma) + 2 * jnp.log1p(((y - mu) / sigma) ** 2 / 3)


@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e5, 1e7), (1e-5, 0)])
def test_a_distribution_that_is_not_convex(unit, shift):
    family = families.Distribution(student, {"mu": "identity", "sigma": "log"})
    model = boosting.fit(X, shift + unit * SPREAD, family=family, steps=3000)
    expected, _ = likeliest(lambda m, s: stats.t.logpdf(SPREAD, 3, m, np.exp(s)), np.zeros(6))
    assert_allclose(model.slopes / [[unit], [1]], expected[:, 1:], atol=1e-5)
    with pytest.raises(ValueError, match="needs parameter=, one of 'mu', 'sigma'"):
        model.predict(X)


def test_a_shape_with_no_finite_start_still_finds_its_value():
    def nll(y, mu, sigma, df):
        gammas = gammaln(df / 2) - gammaln(df / 2 + 0.5) + jnp.log(sigma * jnp.sqrt(jnp.pi * df))
        return gammas + (df + 1) / 2 * jnp.log1p(((y - mu) / sigma) ** 2 / df)

    x = np.linspace(-2, 2, 250)  # y alone has lighter tails than any t distribution
    y = 10 * x + np.random.default_rng(0).standard_t(3, 250)
    family = families.Distribution(nll, {"mu": "identity", "sigma": "log", "df": "log"})
    learners = {"sigma": {"x": []}, "df": {"x": []}}
    model = boosting.fit({"x": x}, y, family=family, learners=learners, steps=500, rate=0.4)
    expected = optimize.minimize(
        lambda p: -stats.t.logpdf(y, np.exp(p[3]), p[0] + p[1] * x, np.exp(p[2])).mean(),
        [0, 10, 0, 1],
    )
    assert_allclose(list(model.intercept.values()), expected.x[[0, 2, 3]], atol=1e-3)


@pytest.mark.parametrize("family", ["normal", "multinomial", "ordinal"])
def test_a_fold_is_scored_by_its_likelihood(family):
    y, held = SPREAD if family == "normal" else CLASSES, np.arange(250) % 2 == 0
    model = boosting.fit(X[~held], y[~held], family=family, steps=30)
    if family == "normal":
        logs = stats.norm.logpdf(y, model.predict(X), model.predict(X, parameter="sigma"))
    else:
        logs = np.log(model.predict(X)[np.arange(250), y])
    folds = boosting.cross_validate(X, y, ~held, family=family, steps=30)
    assert folds.risk[0, -1] == pytest.approx(-logs[held].mean())


def test_selection_finds_each_predictors_column():
    wide = np.column_stack([X, RNG.normal(size=(250, 6))])
    found = boosting.stability(wide, SPREAD, q=3, cutoff=0.9, family="normal", pairs=10)
    assert found.stable == ["mu: x0", "sigma: x1"]
    model = boosting.fit(wide, SPREAD, family="normal")
    importance = model.importance()
    assert sorted(importance, key=importance.get)[-1] == "mu: x0"
    assert sum(importance.values()) == pytest.approx(model.risk[0] - model.risk[-1])


def test_each_parameter_can_have_its_own_learners(tmp_path):
    learners = {"mu": {"x1": []}, "sigma": {"x0": [], "x1": boosting.spline(1, 1, df=3)}}
    boosting.fit(X, SPREAD, family="normal", steps=3000, learners=learners).save(tmp_path / "model")
    model = jaxgd.load(tmp_path / "model")
    assert [x for x in model.importance() if "intercept" not in x] == ["mu: x0", "sigma: x1"]
    both = {"mu": {"x0": boosting.spline()}, "sigma": {"x0": boosting.spline(df=3)}}
    names = boosting.fit(X, SPREAD, family="normal", steps=0, learners=both).importance()
    assert list(names) == ["mu: x0", "mu: x1", "sigma: x0", "sigma: x1"]
    plain = {"mu": boosting.spline(), "sigma": []}
    names = boosting.fit(X, SPREAD, family="normal", steps=0, learners=plain).importance()
    assert list(names) == ["mu: x0", "mu: x1"]
    bend = np.abs(X[:, 1] - (X[:, 1].min() + X[:, 1].max()) / 2)

    def risk(p):
        sigma = np.exp(p[2] + p[3] * X[:, 1] + p[4] * bend)
        return -stats.norm.logpdf(SPREAD, p[0] + p[1] * X[:, 0], sigma).mean()

    assert model.risk[-1] == pytest.approx(optimize.minimize(risk, np.zeros(5)).fun, rel=1e-8)


def test_a_custom_response_is_applied_but_not_saved(tmp_path):
    family = families.Custom(lambda y, f: jnp.exp(f) - y * f, response=jnp.exp)
    model = boosting.fit(X, COUNTS, family=family)
    assert_allclose(model.predict(X), np.exp(model.predict(X, scale="link")), rtol=1e-14)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="does not hold its custom response"):
        jaxgd.load(tmp_path / "model").predict(X)


def test_a_given_start_is_on_the_link_scale():
    model = boosting.fit(
        X, COUNTS, family="zero_inflated_poisson", start={"zero": -1, "mu": 2}, steps=0
    )
    assert_allclose(model.predict(X), np.exp(2) * special.expit(1))


UPSIDE_DOWN = families.Distribution(lambda y, mu: -((y - mu) ** 2), {"mu": "identity"})
EXPONENTIAL = families.Distribution(
    lambda y, rate: -jax_stats.expon.logpdf(y, 0, 1 / rate), {"rate": "log"}
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "zero_inflated_poisson", "y": COUNTS / 2}, "y must be a whole number"),
        ({"family": "tweedie"}, "y must be at least 0 for the tweedie family"),
        ({"family": EXPONENTIAL}, "y must be where nll is finite"),
        ({"family": UPSIDE_DOWN}, "nll has no minimum"),
        ({"family": "multinomial"}, "250 different numbers in 250 rows"),
        ({"family": "multinomial", "y": 0 * CLASSES}, "only one class"),
        ({"family": "multinomial", "y": CLASSES, "offset": OFFSET}, "takes no offset"),
        ({"family": "ordinal", "y": CLASSES.astype(str)}, "y must have an order"),
        ({"family": "ordinal", "y": CLASSES, "weights": CLASSES != 1}, "class 2 of the 4"),
        ({"family": "normal", "y": np.ones(250)}, "y is the same in every row"),
        ({"family": "normal", "start": 0}, "start must be a dict.*'mu', 'sigma'"),
        ({"family": "normal", "learners": {"sd": {}}}, "'sd' is not one of.*'mu', 'sigma'"),
        ({"family": "normal", "steps": "aic"}, "cross-validate instead"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        boosting.fit(**{"X": X, "y": SPREAD, **options})


def test_a_wrong_parameter_or_fit_is_named():
    model = boosting.fit(X, SPREAD, family="normal")
    for parameter in (None, "sd"):
        with pytest.raises(ValueError, match="parameter must be one of 'mu', 'sigma'"):
            model.effect("x0", 1, parameter=parameter)
    with pytest.raises(ValueError, match="glm.fit cannot fit the normal family"):
        glm.fit(X, SPREAD, family="normal")
