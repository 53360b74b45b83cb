"""What every family must do. A new one needs a line in `CASES`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import boosting, families
from jaxgd._models.design import columns

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 2))
REAL, COUNTS = X[:, 0] + RNG.normal(size=80), RNG.poisson(np.exp(1 + X[:, 0])) * (X[:, 1] < 1)
CLASSES = np.digitize(REAL, [-1, 0.5])


def log_cosh(y, f):
    return jnp.logaddexp(y - f, f - y)


def student(y, mu, sigma):
    return jnp.log(sigma) + 2 * jnp.log1p(((y - mu) / sigma) ** 2 / 3)


CASES = [
    (families.Gaussian(), REAL),
    (families.Binomial(), REAL > 0),
    (families.Poisson(), COUNTS),
    (families.NegativeBinomial(), COUNTS),
    (families.Gamma(), np.exp(REAL)),
    (families.Tweedie(1.3), COUNTS / 7),
    (families.Laplace(), REAL),
    (families.Quantile(0.7), REAL),
    (families.Expectile(0.7), REAL),
    (families.Huber(1), REAL),
    (families.Cox(), np.column_stack([np.exp(REAL), COUNTS != 2])),
    (families.Custom(log_cosh), REAL),
    (families.Ordinal(), CLASSES + (REAL > 1.5)),
    (families.Multinomial(), CLASSES),
    (families.Normal(), REAL),
    (families.ZeroInflatedPoisson(), COUNTS),
    (families.Distribution(student, {"mu": "identity", "sigma": "log"}), REAL),
]
each_family = pytest.mark.parametrize(("family", "y"), CASES, ids=[x.name for x, _ in CASES])


def predictions(model):
    each = [model.predict(X, parameter=name) for name in model.parameters]
    return np.column_stack(each + ([model.predict(X)] if model.family.has_mean else []))


def test_every_family_is_listed():
    assert {type(family).__name__ for family, _ in CASES} == set(families.__all__) - {"Family"}


@each_family
def test_the_risk_falls_and_a_weight_repeats_a_row(family, y):
    weights = np.arange(80) % 3
    model = boosting.fit(X, y, family=family, weights=weights, steps=20)
    repeated = boosting.fit(X.repeat(weights, 0), y.repeat(weights, 0), family=family, steps=20)
    assert model.risk[-1] < model.risk[0] and model.selected == repeated.selected
    assert_allclose(predictions(model), predictions(repeated), rtol=1e-6)


@each_family
def test_it_is_saved_whole(family, y, tmp_path):
    model = boosting.fit(X, y, family=family, steps=20)
    model.save(tmp_path / "model")
    for copy in (jaxgd.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(predictions(copy.at(9)), predictions(model.at(9)))
        assert (str(copy), copy.coef) == (str(model), model.coef)
    assert "80 rows" in str(model)


@each_family
def test_a_missing_response_is_refused(family, y):
    with pytest.raises(ValueError, match="y has 80 missing"):
        boosting.fit(X, y * np.nan, family=family)


TIED = np.column_stack([np.round(REAL), COUNTS != 2, np.full(80, -np.inf), np.arange(80) % 5])
CLOSED_FORMS = [case for case in CASES if case[0].has_derivatives]
CLOSED_FORMS += [(families.Binomial(), CLASSES / 2), (families.Cox("efron"), TIED)]


@pytest.mark.parametrize(("family", "y"), CLOSED_FORMS, ids=[x.name for x, _ in CLOSED_FORMS])
def test_derivatives_on_the_host_are_those_of_the_deviance(family, y):
    y = y if y is TIED else family.read(y, columns.read_column, None)[0]
    sample = family.sample(y, 1.0 * (np.arange(80) % 3))
    f, move = np.random.default_rng(1).normal(size=(2, *[3] * bool(family.parameters((0,))), 80))
    own = family.derivatives(sample, f, 1.0)

    def by_autodiff(sample, f, move):
        def risk(f, nuisance):
            return family.mean_deviance(sample, f, nuisance) / 2

        both = jax.value_and_grad(risk, (0, 1))
        descent = family.descent(sample, f, own.nuisance)
        return *jax.jvp(both, (f, own.nuisance), (move, follows)), descent

    nearby = [family.derivatives(sample, f + step * move, 1.0).nuisance for step in (1e-5, -1e-5)]
    follows = (nearby[0] - nearby[1]) / 2e-5
    with jax.enable_x64(True):
        (risk, (slope, left)), (_, (bent, _)), descent = jax.jit(by_autodiff)(sample, f, move)
    assert_allclose(own.risk, risk, rtol=1e-12)
    assert_allclose([own.slope, -sample.share * np.asarray(descent)], [slope] * 2, atol=1e-14)
    assert_allclose(own.curvature.times(move), bent, atol=1e-10)
    assert_allclose(left, 0, atol=1e-12)
