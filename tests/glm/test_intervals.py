"""Cox models of (start, stop] times, against R and against sums written out by hand."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import jaxgd
from jaxgd import boosting, families, glm
from jaxgd._models.design import columns
from tests.glm.problems import reference

R = reference("intervals_reference")
X, Y = R["X"], (R["start"], R["stop"], R["event"])
GIVEN = {name: R[name] for name in ("weights", "offset", "strata")}
NEW = [0, 19, 49]
each_rule = pytest.mark.parametrize("ties", ["breslow", "efron"])


def curves_of(model):
    return model.survival(X[NEW], [3, 9, 20], R["offset"][NEW], R["strata"][NEW])


@each_rule
def test_a_fit_is_that_of_coxph(ties, tmp_path):
    glm.fit(X, Y, family=families.Cox(ties), **GIVEN).save(tmp_path / "model")
    model, theirs = jaxgd.load(tmp_path / "model"), R["cox"][ties]
    assert_allclose(model.slopes, theirs["slopes"], rtol=1e-8)
    assert_allclose(model.covariance, theirs["covariance"], rtol=1e-7)
    assert_allclose(model.aic, theirs["aic"])
    assert_allclose(curves_of(model), theirs["survival"], atol=1e-8)


@each_rule
def test_cluster_robust_errors_are_those_of_coxph(ties):
    options = {"family": families.Cox(ties), "groups": R["patient"], **GIVEN}
    for y, name in ((Y, "grouped"), (Y[1:], "grouped_from_zero")):
        assert_allclose(glm.fit(X, y, **options).covariance, R["cox"][ties][name], rtol=1e-7)


@each_rule
def test_paths_are_those_of_glmnet(ties):
    net = {"l1_ratio": 0.5, "weights": R["weights"], "strata": R["strata"]}
    for name, options in (("lasso", {}), ("net", net)):
        path = glm.path(X, Y, family=families.Cox(ties), penalties=6, **options)
        assert_allclose(path.penalties, R[name][ties]["penalties"], rtol=1e-6)
        assert_allclose(path.slopes, R[name][ties]["slopes"], atol=1e-6)


def test_a_long_boosted_path_reaches_coxph():
    theirs, options = R["cox"]["efron"], {"family": families.Cox("efron"), **GIVEN}
    model = boosting.fit(X, Y, steps=500, rate=1, **options)
    assert_allclose(model.slopes, theirs["slopes"], atol=1e-6)
    assert_allclose(curves_of(model), theirs["survival"], atol=1e-6)
    folds = boosting.cross_validate(X, Y, 2, groups=R["patient"], steps=40, rate=1, **options)
    assert folds.risk.mean(axis=0).min() < folds.risk[:, 0].mean()


def risk_by_hand(y, weights, f, ties):
    (stop, event, start, stratum), total = y.T, 0.0
    for time, label in {(t, s) for t, e, _, s in y[weights > 0] if e}:
        within = (start < time) & (time <= stop) & (stratum == label) & (weights > 0)
        tied = within & (stop == time) & (event == 1)
        for k in range(tied.sum()):
            parts = 1 - tied * k / tied.sum() * (ties == "efron")
            total += weights[tied].mean() * logsumexp((f + np.log(parts * weights))[within])
        total -= weights[tied] @ f[tied]
    return total / weights.sum()


def random_response(rng, rows, times):
    start = rng.integers(0, times, rows)
    stop = start + rng.integers(1, times + 1, rows)
    y, _ = families.Cox().read((start, stop, rng.random(rows) < 0.7), columns.read_column, None)
    return np.column_stack([y, rng.integers(0, 3, rows)])


@each_rule
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_the_risk_is_exact_however_the_hazard_grows_with_time(ties):
    rng, family = np.random.default_rng(0), families.Cox(ties)
    for times in (1, 2, 3, 5, 17, 64, 500):
        y, weights = random_response(rng, 40, times), 1.0 * rng.integers(0, 4, 40)
        sample = family.sample(y, weights)
        for growth in (0, 60, -60, 3000):
            f = rng.normal(size=40) + growth * y[:, 2] / times
            found = family.derivatives(sample, f, 1.0)
            assert_allclose(found.risk, risk_by_hand(y, weights, f, ties), rtol=1e-10)
            move = 1e-5 * rng.normal(size=40)
            ahead, behind = (risk_by_hand(y, weights, f + x, ties) for x in (move, -move))
            assert_allclose(found.slope @ move, (ahead - behind) / 2, rtol=1e-4, atol=1e-11)


@each_rule
def test_compiled_sums_are_those_of_the_host(ties):
    rng, family = np.random.default_rng(1), families.Cox(ties)
    y = random_response(rng, 60, 12)
    sample = family.sample(y, 1.0 * rng.integers(0, 4, 60))
    f, move = rng.normal(size=(2, 60)) + [5 * y[:, 2], np.zeros(60)]

    def compiled(sample, f, move):
        descent, change = jax.jvp(lambda f: family.descent(sample, f, 1.0), (f,), (move,))
        return family.risk(sample, f, 1.0), -sample.share * descent, -sample.share * change

    with jax.enable_x64(True):
        risk, slope, bent = jax.jit(compiled)(sample, f, move)
    host = family.derivatives(sample, f, 1.0)
    assert_allclose(risk, host.risk, rtol=1e-12)
    assert_allclose([slope, bent], [host.slope, host.curvature.times(move)], atol=1e-14)


@each_rule
def test_cutting_each_row_in_two_changes_nothing(ties):
    stop, event, patient = R["stop"], R["event"], np.arange(len(X))
    cut = np.random.default_rng(0).integers(1, 2 * stop) / 2
    halves = np.append(0 * cut, cut), np.append(cut, stop), np.append(0 * event, event)
    family, twice = families.Cox(ties), scipy.sparse.csr_array(np.vstack([X, X]))
    whole = glm.fit(X, (stop, event), family=family, groups=patient)
    model = glm.fit(twice, np.column_stack(halves), family=family, groups=np.tile(patient, 2))
    assert_allclose(model.slopes, whole.slopes)
    assert_allclose(model.covariance, whole.covariance)
    assert_allclose(model.survival(X, [2, 9]), whole.survival(X, [2, 9]))


def test_a_column_that_only_tells_the_time_is_left_out():
    rng, visit = np.random.default_rng(0), np.arange(200) % 4
    frame = pd.DataFrame({"visit": visit**2, "x": rng.normal(size=200)})
    y = visit, visit + rng.uniform(0.1, 1, 200), rng.random(200) < 0.5
    with pytest.warns(glm.CollinearityWarning, match="'visit' is constant within each risk set"):
        model = glm.fit(frame, y, family="cox")
    assert_allclose(model.coef["x"], glm.fit(frame[["x"]], y, family="cox").coef["x"])


def test_a_start_that_rounds_below_an_event_is_not_at_risk_then():
    shift = 50.1 + R["patient"] / 10
    rounded = (R["start"] / 10 + shift) - shift, (R["stop"] / 10 + shift) - shift, R["event"]
    assert_allclose(glm.fit(X, rounded, family="cox").slopes, glm.fit(X, Y, family="cox").slopes)


@pytest.mark.parametrize("fit", [glm.fit, glm.path, boosting.fit])
def test_a_stop_must_be_after_its_start(fit):
    for stop, message in [
        (1.0, "in 1 of 3 rows it is not. The first, at position 1, has start 1 and stop 1\\."),
        (0.5, "stop must be after start in y"),
        (1 + 1e-14, "differ only by rounding"),
        (np.nan, "stop in y has 1 missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(X[:3], ([0, 1, 2], [3, stop, 4], [1, 0, 1]), family="cox")
    with pytest.raises(ValueError, match=r"\(start, stop, event\), with event 1"):
        fit(X[:3], ([0, 1, 2], [3, 3, 4], [1, 2, 1]), family="cox")
