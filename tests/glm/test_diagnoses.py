"""Separation, collinearity and fits that fall short are named, and nothing else is."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import families, glm
from jaxgd.glm._solver.newton import NewtonSolver
from tests.glm.problems import coefficients, data, kkt_violation


def test_complete_separation_is_named_and_a_penalty_cures_it():
    X, _ = data()
    y = X[:, 1] + X[:, 2] > 0.3
    with pytest.warns(glm.SeparationWarning, match="classes are separated by .*'x1'") as caught:
        model = glm.fit(X, y, family="binomial")
    assert caught[0].filename == __file__
    assert not model.result.converged and "separated" in model.result.message
    assert "NOT CONVERGED" in repr(model)
    assert np.isfinite(model.slopes).all() and ((model.predict(X) > 0.5) == y).all()
    for penalty in ({"l2": 1e-8}, {"l1": 1e-4}):
        cured = glm.fit(X, y, family="binomial", **penalty)
        assert kkt_violation(cured, X, y, **penalty).max() < 1e-9


@pytest.mark.parametrize(("family", "value"), [("binomial", 0), ("binomial", 1), ("poisson", 0)])
def test_one_separated_level_is_named_and_spoils_no_other_slope(family, value):
    X, y = data(family)
    y[:4] = value
    frame = pd.DataFrame(X).assign(ward=["rare"] * 4 + ["common"] * (len(y) - 4))
    with pytest.warns(glm.SeparationWarning, match=r"by 'ward\[rare\]', so"):
        model = glm.fit(frame, y, family=family)
    assert_allclose(model.slopes[:5], glm.fit(X[4:], y[4:], family=family).slopes, atol=1e-5)


def test_a_cox_likelihood_without_a_maximum_is_named():
    X, f = data()
    X[:, 4] = np.arange(len(f)) < 10
    with pytest.warns(glm.SeparationWarning, match="events are separated .* by 'x4', so"):
        glm.fit(X, (np.exp(f), X[:, 4] == 0), family="cox")


def test_rows_censored_before_the_first_event_tell_a_cox_fit_nothing():
    X, f = data()
    time = np.exp(-f)
    early = time < np.quantile(time, 0.1)
    y, only_early = (time, ~early), early * X[:, 0] ** 2
    expected = sm.PHReg(time, X, ~early).fit().params

    model = glm.fit(np.column_stack([X, 3 + only_early]), y, family="cox")
    assert model.result.converged and model.slopes[5] == 0
    assert_allclose(model.slopes[:5], expected, atol=1e-8)

    with pytest.warns(glm.CollinearityWarning, match="'x5' is a linear combination of 'x1'"):
        model = glm.fit(np.column_stack([X, X[:, 1] + only_early]), y, family="cox")
    assert_allclose(model.slopes, [*expected, 0], atol=1e-8)

    outlying = X + 1e9 * only_early[:, None]
    assert_allclose(glm.fit(outlying, y, family="cox").slopes, expected, atol=1e-8)


def test_a_far_outlier_or_a_single_overlap_is_no_separation():
    X, y = data("binomial")
    X[0, 0], y[0] = 1e9 * np.sign(glm.fit(X, y, family="binomial").slopes[0]), 1
    model, without = (glm.fit(X[k:], y[k:], family="binomial") for k in (0, 1))
    assert_allclose(coefficients(model), coefficients(without), atol=1e-7)

    x = np.arange(200.0)[:, None]
    y = x[:, 0] >= 100
    y[[99, 100]] = True, False
    assert kkt_violation(glm.fit(x, y, family="binomial"), x, y).max() < 1e-10


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_collinear_column_is_named_with_its_partners_and_left_out(dtype):
    X, y = data("binomial")
    frame = pd.DataFrame((X + 100).astype(dtype), columns=list("abcde"))
    expected = glm.fit(frame, y, family="binomial")
    frame.insert(3, "total", frame.a + 0.1 * frame.c + 7)
    with pytest.warns(
        glm.CollinearityWarning, match="'total' is a linear combination of 'a', 'c'."
    ):
        model = glm.fit(frame, y, family="binomial")
    assert model.collinear == ("total",) and model.result.converged
    assert model.coef == pytest.approx(expected.coef | {"total": 0}, abs=1e-5)


def test_a_ridge_shares_the_slope_between_twins_and_a_lasso_keeps_its_sum():
    X, y = data()
    twins = np.column_stack([X, X[:, 0]])
    ridge = glm.fit(twins, y, l2=1e-3)
    assert_allclose(ridge.slopes[0], ridge.slopes[5], rtol=1e-9)
    assert_allclose(glm.fit(twins, y, l1=0.01).predict(twins), glm.fit(X, y, l1=0.01).predict(X))


def test_a_fit_that_runs_out_of_rounds_says_so():
    X, y = data("poisson")
    with pytest.warns(jaxgd.ConvergenceWarning, match="did not converge.*max_rounds") as caught:
        model = glm.fit(X, y, family="poisson", max_rounds=1)
    assert model.result.status is jaxgd.Status.MAX_STEPS and caught[0].filename == __file__


def test_a_custom_loss_with_a_kink_is_not_called_converged():
    X, y = data()
    with pytest.warns(jaxgd.ConvergenceWarning, match="did not converge"):
        model = glm.fit(X, y, family=families.Custom(lambda y, f: jnp.abs(y - f)), max_rounds=20)
    assert not model.result.converged


def test_ctrl_c_hands_back_the_model_so_far(monkeypatch):
    X, y = data("poisson")
    with pytest.warns(jaxgd.ConvergenceWarning):
        one_round = glm.fit(X, y, family="poisson", max_rounds=1)
    advance = NewtonSolver.advance

    def interrupt_the_second(solver, point, *args):
        if point.coefficients[1]:
            raise KeyboardInterrupt
        return advance(solver, point, *args)

    monkeypatch.setattr(NewtonSolver, "advance", interrupt_the_second)
    with pytest.raises(jaxgd.Interrupted) as caught:
        glm.fit(X, y, family="poisson")
    assert caught.value.result.result.status is jaxgd.Status.INTERRUPTED
    assert caught.value.result.coef == one_round.coef


@pytest.mark.parametrize("options", [{}, {"l1": 1e-3, "standardize": True}], ids=str)
@pytest.mark.parametrize(
    ("step", "value", "factor", "dtype"),
    [
        (1, 0.1, 1, float),
        (1 / 3, 0.1, 1 / 7, float),
        (1e4, -0.7, 1, float),
        (np.pi, 1e-3, 1, float),
        (1, 0.3, 1, np.float32),
    ],
)
def test_a_column_that_varies_only_by_rounding_is_constant(step, value, factor, dtype, options):
    X, y = data()
    large = (step * np.arange(300)).astype(dtype)
    X = np.column_stack([X, factor * ((large + value) - large)]).astype(dtype)
    assert np.ptp(X[:, 5]) > 8 * np.finfo(dtype).eps * abs(factor * value)
    expected = glm.fit(X[:, :5], y, **options).slopes
    assert_allclose(glm.fit(X, y, **options).slopes, [*expected, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("origin", "digits", "dtype"),
    [(1e10, 9, float), (1e9, 1, float), (1e13, 0, float), (1e4, 1, np.float32)],
)
def test_a_measurement_far_from_zero_is_not(origin, digits, dtype):
    X, y = data()
    x = (origin + np.round(X[:, :1] / 4, digits)).astype(dtype)
    assert_allclose(glm.fit(x, y).slopes, np.polyfit(x[:, 0] - origin, y, 1)[0], rtol=1e-4)
