"""Standard errors, deviance, AIC and intervals, against statsmodels and R."""

import pickle
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxgd
from jaxgd import families, glm
from tests.glm.problems import classes, coefficients, data, reference

LOG = sm.families.links.Log()


class TweedieBySums(sm.families.Tweedie):
    """statsmodels' family, with the density taken from its definition as a Poisson sum of gammas.

    Its own uses `log_wright_bessel`, which is wrong at some points in SciPy 1.14 and later.
    """

    def loglike_obs(self, endog, mu, var_weights=1.0, scale=1.0):
        power, dispersion = self.var_power, scale / var_weights
        rate = mu ** (2 - power) / (2 - power) / dispersion
        counts = np.c_[1 : 300 + 3 * int(max(rate.max(), (rate * endog / mu).max()))]
        shapes = counts * (2 - power) / (power - 1)
        sizes = stats.gamma.logpdf(
            np.where(endog > 0, endog, 1),
            shapes,
            scale=dispersion * (power - 1) * mu ** (power - 1),
        )
        positive = special.logsumexp(stats.poisson.logpmf(counts, rate) + sizes, axis=0)
        return np.where(endog > 0, positive, -rate)


CASES = {
    "gaussian": ("gaussian", sm.families.Gaussian()),
    "binomial": ("binomial", sm.families.Binomial()),
    "poisson": ("poisson", sm.families.Poisson()),
    "gamma": ("gamma", sm.families.Gamma(LOG)),
    families.NegativeBinomial(2): ("negative_binomial", sm.families.NegativeBinomial(alpha=0.5)),
    families.Tweedie(1.4): ("negative_binomial", TweedieBySums(LOG, 1.4)),
}
TIGHT = {"tol": 1e-12, "tol_criterion": "params"}


def errors(model):
    return np.array(list(model.standard_errors.values()))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("family", CASES, ids=str)
def test_every_figure_is_statsmodels_with_weights_as_repeated_rows(family, intercept):
    (X, y), rng = data(CASES[family][0]), np.random.default_rng(1)
    X, weights, offset = (X + 3) * [1, 1e3, 1e-3, 50, 1], rng.integers(0, 4, 300), X[:, 0] ** 2 / 9
    given = {"intercept": intercept, "weights": weights, "offset": offset}
    model = glm.fit(X, y, family=family, frequencies=True, **given)
    full, rows = sm.add_constant(X) if intercept else X, np.arange(300).repeat(weights)
    theirs = sm.GLM(y[rows], full[rows], CASES[family][1], offset=offset[rows])
    theirs = theirs.fit(use_t=family == "gaussian", **TIGHT)
    assert list(model.standard_errors) == ["(intercept)"] * intercept + list(model.coef)
    assert_allclose(errors(model), theirs.bse, rtol=1e-7)
    assert_allclose(model.covariance, theirs.cov_params(), rtol=1e-6)
    assert_allclose(list(model.p_values.values()), theirs.pvalues, rtol=1e-5)
    assert_allclose(list(model.coef_intervals(0.9).values()), theirs.conf_int(0.1), rtol=1e-6)
    assert_allclose(
        [model.deviance, model.null_deviance, model.dispersion, model.log_likelihood, model.aic],
        [theirs.deviance, theirs.null_deviance, theirs.scale, theirs.llf, theirs.aic],
        rtol=1e-7,
    )
    ends = theirs.get_prediction(full[:9], offset=offset[:9]).conf_int(alpha=0.2)
    assert_allclose(model.interval(X[:9], 0.8, offset=offset[:9]), ends.T, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-6, 1, 1000])
@pytest.mark.parametrize("family", ["gaussian", "gamma", families.Tweedie(1.4)], ids=str)
def test_weights_are_precisions_where_a_dispersion_is_estimated(family, scale, tmp_path):
    (X, y), rng = data(CASES[family][0]), np.random.default_rng(1)
    weights = scale * rng.uniform(0.2, 3, 300) * (np.arange(300) % 9 > 0)
    glm.fit(X, y, family=family, weights=weights).save(tmp_path / "model")
    model, kept, full = jaxgd.load(tmp_path / "model"), weights > 0, sm.add_constant(X)
    theirs = sm.GLM(y[kept], full[kept], CASES[family][1], var_weights=weights[kept]).fit(**TIGHT)
    if family == "gaussian":
        theirs = sm.WLS(y[kept], full[kept], weights[kept]).fit()
        ends = theirs.get_prediction(full[:3], weights=1).conf_int(obs=True)
        assert_allclose(model.interval(X[:3], of="observation"), ends.T)
    assert_allclose(errors(model), theirs.bse, rtol=1e-7)
    assert_allclose(list(model.p_values.values()), theirs.pvalues, rtol=1e-5)
    assert_allclose([model.dispersion, model.aic], [theirs.scale, theirs.aic], rtol=1e-7)


@pytest.mark.parametrize("family", ["huber", families.Expectile(0.8)], ids=str)
def test_weights_are_precisions_in_the_sandwich_of_a_loss_that_is_no_likelihood(family):
    (X, y), weights = data(), np.arange(300) % 4
    expected = errors(glm.fit(X, y, family=family, weights=weights))
    for scale in (1e-6, 1000):
        found = errors(glm.fit(X, y, family=family, weights=scale * weights))
        assert_allclose(found, expected, rtol=1e-6)
    counted = glm.fit(X, y, family=family, weights=weights, frequencies=True)
    repeated = glm.fit(X.repeat(weights, 0), y.repeat(weights), family=family)
    assert_allclose(errors(counted), errors(repeated), rtol=1e-6)


@pytest.mark.parametrize("family", [families.Huber(100), "expectile"], ids=str)
def test_a_weighted_sandwich_of_squares_is_that_of_weighted_least_squares(family):
    (X, y), weights = data(), np.random.default_rng(1).uniform(20, 300, 300)
    theirs = sm.WLS(y, sm.add_constant(X), weights).fit(cov_type="HC0")
    assert_allclose(glm.fit(X, y, family=family, weights=weights).covariance, theirs.cov_params())


def test_weights_count_rows_in_a_likelihood_with_no_dispersion():
    (X, y), weights = data("poisson"), np.arange(300) % 4
    repeated = glm.fit(X.repeat(weights, 0), y.repeat(weights), family="poisson")
    for frequencies in (False, True):
        model = glm.fit(X, y, family="poisson", weights=weights, frequencies=frequencies)
        assert_allclose([*errors(model), model.aic], [*errors(repeated), repeated.aic])
    with pytest.raises(TypeError, match="frequencies must be True or False"):
        glm.fit(X, y, frequencies=weights)


@pytest.mark.parametrize("unit", [1, 1e-12, 1e9])
@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_cox_times_that_differ_only_by_rounding_tie(ties, unit):
    (X, f), rng = data(), np.random.default_rng(2)
    time, entry = np.round(np.exp(-f / 2), 1), np.round(rng.uniform(40, 2000, 300), 1)
    event, rounded = rng.random(300) < 0.8, (np.round(entry + time, 1) - entry) * unit
    assert len(set(rounded)) > 2 * len(set(time))
    model = glm.fit(X, (rounded, event), family=families.Cox(ties))
    theirs = sm.PHReg(time, X, event, ties=ties).fit()
    assert_allclose([model.slopes, errors(model)], [theirs.params, theirs.bse], rtol=1e-6)


@pytest.mark.parametrize("per_year", [10, 365])
@pytest.mark.parametrize("container", [np.asarray, pd.Series])
def test_float32_cox_times_that_differ_only_by_rounding_tie(container, per_year):
    (X, f), rng = data(), np.random.default_rng(2)
    time, entry = np.ceil(np.exp(-f / 2) * 30), rng.integers(40 * per_year, 70 * per_year, 300)
    rounded = np.float32((entry + time) / per_year) - np.float32(entry / per_year)
    assert len(set(rounded)) > len(set(time))
    event = rng.random(300) < 0.8
    model = glm.fit(X, (container(rounded), event), family="cox")
    assert_allclose(model.slopes, sm.PHReg(time, X, event).fit().params, rtol=1e-6)


@pytest.mark.parametrize(
    "times",
    [
        1.7e9 + np.arange(300),
        np.geomspace(1e-9, 1e9, 300),
        np.geomspace(1e-9, 1e9, 300, dtype=np.float32),
        np.float32(np.append(1000 + np.arange(299) / 100, 9999)),
        np.float32(20_000 + 365 * (np.arange(300) // 2) + np.arange(300) % 2),
    ],
)
def test_cox_times_that_are_close_but_distinct_do_not(times):
    X, f = data()
    ranks, event = np.argsort(np.argsort(-f)), np.arange(300) % 5 > 0
    found, expected = (glm.fit(X, (t, event), family="cox").slopes for t in (times[ranks], ranks))
    assert_allclose(found, expected)


def test_least_squares_with_factors_is_ols():
    X, y = data()
    frame = pd.DataFrame({"g": np.array([*"abc"])[np.arange(300) % 3], "x": X[:, 0]})
    model, theirs = glm.fit(frame, y), smf.ols("y ~ g + x", frame.assign(y=y)).fit()
    assert_allclose([*errors(model), model.aic], [*theirs.bse, theirs.aic])
    predicted = theirs.get_prediction(frame[:4])
    assert_allclose(model.interval(frame[:4], of="observation"), predicted.conf_int(obs=True).T)
    assert_allclose(errors(glm.fit(frame, y, method="stochastic")), theirs.bse, rtol=1e-6)
    row = next(line for line in model.summary().splitlines() if line.startswith("  g[c]"))
    shown = [theirs.params, theirs.bse, theirs.tvalues, theirs.pvalues, *theirs.conf_int().T.values]
    assert_allclose(np.array(row.split()[1:], float), np.array(shown)[:, 2], rtol=0.05)
    assert f"AIC {theirs.aic:.6g}" in model.summary() and repr(model.summary()) == model.summary()


def test_proportions_and_an_estimated_size_have_their_whole_likelihood():
    (X, y), trials = data("negative_binomial"), np.arange(300) % 7 + 3
    hits, full = np.minimum(y, trials), sm.add_constant(X)
    model = glm.fit(X, hits / trials, family="binomial", weights=trials)
    theirs = sm.GLM(np.c_[hits, trials - hits], full, sm.families.Binomial()).fit(**TIGHT)
    assert_allclose([*errors(model), model.aic], [*theirs.bse, theirs.aic])

    model = glm.fit(X, y, family="negative_binomial")
    theirs = sm.GLM(y, full, sm.families.NegativeBinomial(alpha=1 / model.nuisance)).fit(**TIGHT)
    assert_allclose([*errors(model), model.aic], [*theirs.bse, theirs.aic + 2])
    with pytest.raises(ValueError, match="depends on the estimated size"):
        _ = model.null_deviance


def test_multinomial_is_statsmodels_against_the_first_class():
    X, y = classes()
    model = glm.fit(X + 5, np.array([*"abcd"])[y], family="multinomial")
    theirs = sm.MNLogit(y, sm.add_constant(X + 5)).fit(tol=1e-12, disp=False)
    assert_allclose(model.slopes, np.vstack([[0] * 3, theirs.params[1:].T]), atol=1e-9)
    assert_allclose(model.predict(X + 5), theirs.predict())
    assert_allclose([list(model.standard_errors[k].values()) for k in "bcd"], theirs.bse.T)
    assert_allclose(model.covariance[4:, 4:], theirs.cov_params(), rtol=1e-6)
    assert_allclose([model.aic, model.null_deviance], [theirs.aic, -2 * theirs.llnull])
    assert "against the class 'a'" in model.summary() and "d: x2" in model.summary()

    two, binomial = (glm.fit(X, y > 1, family=x) for x in ("multinomial", "binomial"))
    assert_allclose(np.array(two.interval(X))[..., 1], binomial.interval(X))
    ends = model.interval(X + 5, scale="link")
    assert ends[0].shape == (200, 4) and not ends[0][:, 0].any()


def test_ordinal_is_statsmodels_and_polr():
    X, y = classes()
    model = glm.fit(X + 5, y, family="ordinal")
    theirs, estimates = (
        OrderedModel(y, X + 5, distr="logit"),
        np.append(model.slopes, model.nuisance),
    )

    def likelihood(x):
        return theirs.loglike(np.append(x[:4], np.log(np.diff(x[3:]))))

    def hessian(step):
        return sm.tools.numdiff.approx_hess3(estimates, likelihood, step)

    assert abs(sm.tools.numdiff.approx_fprime(estimates, likelihood, centered=True)).max() < 1e-6
    expected = np.linalg.inv((hessian(2e-3) - 4 * hessian(1e-3)) / 3)
    assert_allclose(errors(model), np.diag(expected) ** 0.5, rtol=1e-6)
    assert_allclose(model.covariance, expected, atol=1e-6)
    assert list(model.standard_errors) == ["x0", "x1", "x2", "0|1", "1|2", "2|3"]
    assert_allclose(model.aic, 12 - 2 * likelihood(estimates))
    first = np.array([*-(X[0] + 5), 1, 0, 0])  # the log-odds of the lowest class
    ends = stats.norm.interval(0.95, first @ estimates, (first @ expected @ first) ** 0.5)
    assert_allclose(np.array(model.interval(X[:1] + 5))[:, 0, 0], special.expit(ends), rtol=1e-5)

    R = reference()
    model = glm.fit(R["X"], R["y"]["multinomial"], family="ordinal", weights=R["weights"])
    assert_allclose([*model.slopes, *model.nuisance], R["ordinal"]["estimates"], atol=1e-6)
    assert_allclose(model.aic, R["ordinal"]["aic"])


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_cox_with_strata_weights_and_an_offset_is_rs(ties, tmp_path):
    R = reference()
    X, theirs, sites = R["X"], R["cox"][ties], np.array([*"-abc"])[R["strata"].astype(int)]
    given = {"weights": R["weights"], "offset": R["offset"], "strata": sites}
    glm.fit(X, R["y"]["cox"], family=families.Cox(ties), **given).save(tmp_path / "cox")
    model = jaxgd.load(tmp_path / "cox")
    assert_allclose([*model.slopes, model.aic], [*theirs["slopes"], theirs["aic"]])
    assert_allclose(model.covariance, theirs["covariance"])
    curves = model.survival(X[:3], [1, 4, 9], R["offset"][:3], sites[:3])
    assert_allclose(curves, theirs["survival"], atol=1e-9)
    mean = np.average(X, 0, R["weights"])[None]
    assert_allclose(model.interval(mean, offset=[0]), 1)
    for strata, message in ((None, "survival needs strata="), (["z"], "strata has the level 'z'")):
        with pytest.raises(ValueError, match=message):
            model.survival(mean, 1, [0], strata)


def test_matched_pairs_lose_a_column_that_is_constant_within_them():
    X, f = data()
    pairs, y = np.arange(300) // 2, (np.exp(-f), np.arange(300) % 5 > 0)
    theirs = sm.PHReg(y[0], X, y[1], strata=pairs, ties="efron").fit()
    X = np.column_stack([X + 1e3 * np.sin(pairs)[:, None], np.cos(pairs)])
    with pytest.warns(glm.CollinearityWarning, match="'x5' is constant within each stratum"):
        model = glm.fit(X, y, family=families.Cox("efron"), strata=pairs)
    assert_allclose(
        [model.slopes, errors(model)], [[*theirs.params, 0], [*theirs.bse, np.nan]], 1e-6
    )
    with pytest.raises(TypeError, match="strata must be a label for each row, got 'x5'"):
        glm.fit(X, y, family="cox", strata="x5")
    with pytest.raises(ValueError, match="ties must be one of"):
        families.Cox("exact")


def test_a_loss_that_may_be_no_likelihood_gets_the_sandwich():
    X, y = data()
    theirs = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC0")
    for family in (families.Custom(lambda y, f: 7 * jnp.square(y - f)), families.Huber(100)):
        model = glm.fit(X, y, family=family)
        assert_allclose(model.covariance, theirs.cov_params())
    assert "Sandwich" in model.summary()
    with pytest.raises(ValueError, match="huber loss is not a likelihood"):
        _ = model.aic
    model, full = glm.fit(X, y, family=families.Huber(1)), sm.add_constant(X)
    residual = y - model.predict(X)
    half = np.linalg.solve(full.T * (abs(residual) < 1) @ full, full.T * residual.clip(-1, 1))
    assert_allclose(model.covariance, half @ half.T)


def test_an_ill_conditioned_polynomial_keeps_the_digits_of_its_errors():
    x, noise = np.random.default_rng(0).uniform(3, 9, (2, 40))
    X = x[:, None] ** np.arange(1, 11)
    rows = np.array([[Fraction(x) for x in (1, *row)] for row in X])
    system = np.hstack([rows.T @ rows, np.eye(11, dtype=int)])
    for k in range(11):
        pivot = system[k] / system[k, k]
        system = system - np.outer(system[:, k], pivot)
        system[k] = pivot
    model = glm.fit(X, noise)
    assert_allclose(
        errors(model) ** 2 / model.dispersion, system[:, 11:].diagonal().astype(float), 1e-5
    )


def test_edges_of_the_likelihood_and_of_the_names():
    X, y = data()
    y = np.exp(X[:, 0] + 1e-3 * y)
    model = glm.fit(X, y, family="gamma")
    density = stats.gamma(1 / model.dispersion, scale=model.predict(X) * model.dispersion)
    assert_allclose(model.log_likelihood, density.logpdf(y).sum(), rtol=1e-8)
    assert np.isnan(errors(glm.fit(X[:, :1] * 0, (y, y > 0), family="cox"))).all()
    with pytest.raises(ValueError, match=r"2 columns are called '\(intercept\)'"):
        errors(glm.fit({"(intercept)": X[:, 0]}, y))
    with pytest.raises(ValueError, match="pass the proportion of successes"):
        glm.fit(X, np.ones((300, 2)), family="binomial")


def test_terms_that_were_left_out_are_marked():
    X, y = data("poisson")
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": np.array([*"uvw"])[np.arange(300) % 3]})
    kept = frame.g != "w"
    expected = glm.fit(frame[kept], y[kept], family="poisson")
    frame = frame.assign(total=frame.a + frame.b, one=1.0)
    with pytest.warns(glm.CollinearityWarning):
        model = glm.fit(frame, y, family="poisson", weights=kept)
    assert_allclose([*errors(model), model.aic], [*errors(expected), *[np.nan] * 3, expected.aic])
    assert np.isnan(model.covariance[4:]).all() and np.isfinite(model.covariance[:4, :4]).all()
    marks = [line.split()[-1] for line in model.summary().splitlines()[-3:]]
    assert marks == ["unseen", "collinear", "constant"]
    ends = np.array(model.interval(frame[:3]))
    assert_allclose(ends, np.c_[np.array(expected.interval(frame[:2])), [0, np.inf]])


@pytest.mark.parametrize("rare", ["a", "z"])
@pytest.mark.parametrize("family", ["binomial", "poisson", "multinomial", "ordinal", "cox"])
def test_separated_terms_are_marked_and_the_others_are_right(family, rare):
    X, y = classes(count=2 if family == "binomial" else 3)
    y[:5], frame = 0, pd.DataFrame(X).assign(g=[rare] * 5 + ["m", "n", "n"] * 65)
    y = np.c_[np.arange(200) % 17, y > 0] if family == "cox" else y
    with pytest.warns(glm.SeparationWarning):
        model = glm.fit(frame, y, family=family)
    found, expected = (
        model.standard_errors,
        glm.fit(frame[5:], y[5:], family=family).standard_errors,
    )
    found, expected = (found[2], expected[2]) if family == "multinomial" else (found, expected)
    # If the reference level is the rare one, everything that is measured from it runs off.
    lost = set(found) - {"0", "1", "2"} if rare == "a" else {"g[z]"}
    assert found == pytest.approx(expected | dict.fromkeys(lost, np.inf), rel=1e-5)
    assert "separated\n" in model.summary() + "\n"
    if family == "binomial":
        ends = np.array(model.interval(frame[4:6]))
        assert_allclose(ends[:, :1], [[0], [1]], atol=1e-9)
        assert_allclose(
            ends[:, 1:], glm.fit(frame[5:], y[5:], family=family).interval(frame[5:6]), 1e-4
        )


@pytest.mark.parametrize("family", ["binomial", "multinomial", "ordinal"])
def test_complete_separation_leaves_no_error(family):
    X, _ = data()
    y = np.digitize(X[:, 0] + X[:, 1], [0] if family == "binomial" else [-1, 1])
    with pytest.warns(glm.SeparationWarning):
        model = glm.fit(X, y, family=family)
    assert set(model.covariance.diagonal()) <= {0, np.inf}


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"l1": 0.1}, "a penalty biases the slopes"),
        ({"l2": 0.1}, "a penalty biases the slopes"),
        ({"weights": 1 / 100, "frequencies": True}, "its weights stand for 3 rows"),
        ({"weights": np.arange(300) < 6}, "it has 6 rows"),
        ({"family": "poisson", "max_rounds": 1}, "did not converge"),
    ],
)
def test_a_fit_with_no_standard_errors_says_why(options, why):
    X, y = data("poisson")
    model = glm.fit(X, y, **options)
    for ask in (lambda: model.standard_errors, lambda: model.covariance, lambda: model.interval(X)):
        with pytest.raises(ValueError, match=f"no standard errors: .*{why}"):
            ask()
    assert why in " ".join(model.summary().split()) and model.deviance > 0


def test_a_lassos_aic_counts_its_slopes_and_a_ridge_has_none():
    X, y = data("poisson")
    lasso = glm.fit(X, y, family="poisson", l1=0.3)
    likelihood = stats.poisson.logpmf(y, lasso.predict(X)).sum()
    assert not lasso.slopes.all()
    assert_allclose(lasso.aic, 2 * np.count_nonzero(coefficients(lasso)) - 2 * likelihood)
    with pytest.raises(ValueError, match="a ridge leaves no count of parameters"):
        _ = glm.fit(X, y, family="poisson", l2=0.3).aic


@pytest.mark.parametrize(
    "options", [{}, {"l1": 0.01, "standardize": True, "penalty_factor": {"x1": 0}}]
)
@pytest.mark.parametrize("family", ["gaussian", "multinomial", "ordinal"])
def test_it_is_all_saved(family, options, tmp_path):
    X, y = classes()
    model = glm.fit(X, y, family=family, **options)
    model.save(tmp_path / "model")
    for copy in (jaxgd.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert (copy.summary(), repr(copy), copy.aic) == (model.summary(), repr(model), model.aic)
        assert copy.penalty_factor == options.get("penalty_factor", {})
        assert_array_equal(copy.predict(X), model.predict(X))
        if not options:
            assert_array_equal(copy.interval(X), model.interval(X))


def test_an_unseen_level_is_unbounded_even_if_the_first_class_has_no_rows():
    X, y = {"g": ["z", *"aabb" * 5]}, [0, *[1, 2] * 10]
    model = glm.fit(X, y, family="multinomial", weights=[0, *[1] * 20])
    lower, upper = model.interval({"g": ["z", "a"]})
    assert (lower[0] == 0).all() and (upper[0] == 1).all()
    assert_allclose(lower[1, 1:], 1 / (1 + np.exp(1.959964 * 0.4**0.5)), rtol=1e-6)


@pytest.mark.parametrize("power", [1.001, 1.01, 1.03, 1.1, 1.5, 1.9])
@pytest.mark.parametrize(("rows", "mean"), [(1000, 2), (50, 5000)])
def test_the_tweedie_likelihood_is_that_of_a_poisson_sum_of_gammas(power, rows, mean):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, 2)), rng.gamma(2.0 * rng.poisson(mean, rows), 0.5)
    model = glm.fit(x, y, family=families.Tweedie(power))
    expected = TweedieBySums(LOG, power).loglike(y, model.predict(x), scale=model.dispersion)
    assert model.log_likelihood == pytest.approx(expected, rel=1e-9)
