import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

from jaxgd import families
from jaxgd.families import _names, _special

RNG = np.random.default_rng(0)
F, WEIGHTS, OFFSET = RNG.normal(size=60) / 2, RNG.uniform(0.2, 2, 60), RNG.normal(size=60) / 3
REAL, BINARY = RNG.normal(3, 2, 60), RNG.integers(0, 2, 60) * 1.0
COUNTS, POSITIVE = RNG.negative_binomial(2, 0.4, 60) * 1.0, RNG.gamma(3, 1, 60)
SURVIVAL = np.column_stack([np.ceil(3 * POSITIVE), BINARY])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(
    ("family", "reference", "y"),
    [
        (families.Gaussian(), sm.families.Gaussian(), REAL),
        (families.Binomial(), sm.families.Binomial(), BINARY),
        (families.Binomial(), sm.families.Binomial(), np.minimum(COUNTS / 5, 1)),
        (families.Poisson(), sm.families.Poisson(), COUNTS),
        (families.Gamma(), sm.families.Gamma(sm.families.links.Log()), POSITIVE),
        (families.NegativeBinomial(2.5), sm.families.NegativeBinomial(alpha=0.4), COUNTS),
    ],
)
def test_deviance_is_that_of_statsmodels(family, reference, y):
    found = jax.jit(family.mean_deviance)(family.sample(y, WEIGHTS), F, 1.0)
    expected = reference.deviance(y, family.inverse_link(F), var_weights=WEIGHTS) / WEIGHTS.sum()
    assert float(found) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("family", "y", "log_density"),
    [
        (families.Gamma(), POSITIVE, lambda y, mu, k: stats.gamma.logpdf(y, k, scale=mu / k)),
        (
            families.NegativeBinomial(),
            COUNTS,
            lambda y, mu, k: stats.nbinom.logpmf(y, k, k / (k + mu)),
        ),
    ],
)
def test_the_nuisance_maximises_the_likelihood(family, y, log_density):
    found = jax.jit(family.fit_nuisance)(family.sample(y, WEIGHTS), F + 1, 1.0)
    expected = optimize.minimize_scalar(
        lambda k: -WEIGHTS @ log_density(y, np.exp(F + 1), k),
        bounds=(0.01, 100),
        options={"xatol": 1e-10},
    )
    assert float(found) == pytest.approx(expected.x, rel=1e-6)


def test_cox_risk_and_gradient_are_those_of_statsmodels():
    family, reference = families.Cox(), sm.PHReg(SURVIVAL[:, 0], np.eye(60), SURVIVAL[:, 1])
    sample = family.sample(SURVIVAL, np.ones(60))
    assert 60 * float(jax.jit(family.risk)(sample, F, 1.0)) == pytest.approx(
        -reference.loglike(F), rel=1e-12
    )
    descent = jax.jit(family.descent)(sample, F, 1.0)
    np.testing.assert_allclose(descent, reference.score(F), atol=1e-12)


@pytest.mark.parametrize(
    ("family", "y"),
    [
        (families.Gaussian(), REAL),
        (families.Binomial(), BINARY),
        (families.Poisson(), COUNTS),
        (families.Gamma(), POSITIVE),
        (families.NegativeBinomial(2.5), COUNTS),
        (families.Laplace(), REAL),
        (families.Huber(0.7), REAL),
        (families.Quantile(0.9), REAL),
        (families.Expectile(0.8), REAL),
        (families.Custom(lambda y, f: jnp.exp(f) - y * f), COUNTS),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_no_constant_beats_the_best_constant(family, y):
    sample = family.sample(y, WEIGHTS)
    risks = jax.jit(jax.vmap(lambda f: family.risk(sample, f, 2.0)))
    for offset in (0 * OFFSET, OFFSET):
        best = family.traced(sample).best_constant(sample, offset)
        constants = best + np.array([0, -1e-6, 1e-6, -0.1, 0.1])
        assert np.asarray(risks(offset + constants[:, None])).argmin() == 0


def test_special_functions_reach_rounding_error():
    x = np.concatenate([np.linspace(-40, 40, 201), [-700, 700]])
    np.testing.assert_allclose(jax.jit(_special.softplus)(x), np.logaddexp(0, x), rtol=2e-15)
    np.testing.assert_allclose(jax.jit(_special.sigmoid)(x), special.expit(x), rtol=2e-15)
    x = np.geomspace(1e-8, 1e8, 50)
    rebuilt = np.log(x) - jax.jit(_special.log_less_digamma)(x)
    np.testing.assert_allclose(rebuilt, special.digamma(x), rtol=1e-13)
    large = x > 1e3  # where SciPy's differences cancel, and two terms of the series are enough
    expected = np.where(large, 1 / (2 * x) + 1 / (12 * x**2), np.log(x) - special.digamma(x))
    np.testing.assert_allclose(jax.jit(_special.log_less_digamma)(x), expected, rtol=1e-10)
    expected = special.gammaln(x) - (x - 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2
    expected = np.where(large, 1 / (12 * x) - 1 / (360 * x**3), expected)
    np.testing.assert_allclose(jax.jit(_special.stirling_error)(x), expected, rtol=0, atol=2e-12)


def test_families_are_values_that_survive_files_and_pickles():
    for family in (*(kind() for kind in _names.BY_NAME.values()), families.Quantile(0.9)):
        assert _names.restore(_names.describe(family)) == family
        assert pickle.loads(pickle.dumps(family)) == family


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: families.Quantile(1), ValueError, "q must be above 0 and below 1, got 1"),
        (lambda: families.Huber(-1), ValueError, "delta must be above 0"),
        (lambda: families.Expectile("high"), TypeError, "q must be a number"),
        (lambda: families.Custom(3), TypeError, "loss must be a function"),
        (lambda: _names.resolve("weibull"), ValueError, "family must be one of .*'gaussian'"),
        (lambda: _names.resolve(abs), TypeError, "Custom"),
    ],
)
def test_bad_settings_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
