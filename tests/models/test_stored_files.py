"""Files of every format version must open for good. Never write them again; add a folder instead.

Those of version 1 were fitted to 30 rows without noise: age from 0 to 3, dose alternating 0 and 1,
and three towns in turn. For the boosted model y = age² + 2·dose + town, with a spline for age and a
joint factor for town. For the Poisson GLM, log y = 1 + age/2 - dose + town + offset.

The boosted model of version 2 took one Huber step, at rate 1 from 0, on x = (-1, -1, 1, 1) and
y = (-3, -1, 1, 3). Its threshold was 2, so the slope is the mean of 1 and 2.

The other files are of y = 1, 2, 6 in the towns Braga, Faro and Porto. The boosted model of
version 3 took one Poisson step at rate 1, and the GLM of version 2 has no intercept. The boosted
model of version 2 with a ridged factor took three Gaussian steps with df 2. The GLM with errors is
of y = 1, 3 in Braga and 6, 8 in Porto.
The GLM of version 3 is of those four rows, in the groups a, b, a, b.

The structured model of version 3 took 300 steps of the normal family on the rows that
`structured_rows` gives, with a learner of each kind and `dose` mandatory.
"""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxgd
from jaxgd import boosting

FOLDER = Path(__file__).with_name("format-1")
AGE, DOSE, TOWN = np.array([0.5, 2.0, 2.5]), np.array([1, 0, 3]), np.array([-1, 0, 0.5])
NEW = {"town": ["Évora", "Braga", "Porto"], "dose": DOSE, "age": AGE}


def test_a_boosted_model():
    model = jaxgd.load(FOLDER / "boosted.safetensors")
    assert_allclose(model.predict(NEW), AGE**2 + 2 * DOSE + TOWN, atol=0.02)
    assert_allclose(
        model.predict(NEW), [1.2504174615672, 3.9992487910191, 12.748686333325], rtol=1e-12
    )
    assert_allclose(
        model.at(10).predict(NEW), [1.2559809237522, 3.9984985806478, 12.749864781323], rtol=1e-12
    )
    assert (model.steps, set(model.selected)) == (60, {"age", "dose", "town"})
    assert list(model.coef) == ["dose", "town[Porto]", "town[Évora]"]
    assert_allclose(sum(model.importance().values()), model.risk[0] - model.risk[-1])


def test_a_boosted_model_of_version_2():
    model = jaxgd.load(FOLDER.with_name("format-2") / "boosted.safetensors")
    assert_allclose(model.predict([[-1], [2]]), [-1.5, 3])
    assert_allclose(model.importance()["x0"], (4 + 0.5) / 2 - (1.5**2 + 0.5**2) / 4)


def test_a_glm():
    model = jaxgd.load(FOLDER / "glm.safetensors")
    expected = 2 * np.exp(1 + AGE / 2 - DOSE + TOWN)
    assert_allclose(model.predict(NEW, offset=np.log([2, 2, 2])), expected, rtol=1e-7)
    assert model.has_offset
    assert model.result.converged and "No standard errors" in model.summary()
    with pytest.raises(ValueError, match="saved by jaxgd 0.1 has no deviance"):
        _ = model.deviance


TOWNS = {"town": ["Braga", "Faro", "Porto"]}


def test_a_glm_of_version_2():
    model = jaxgd.load(FOLDER.with_name("format-2") / "glm.safetensors")
    assert list(model.coef) == ["town[Braga]", "town[Faro]", "town[Porto]"]
    assert_allclose(model.predict(TOWNS), [1, 2, 6])


def test_the_errors_of_a_glm_of_version_2():
    model = jaxgd.load(FOLDER.with_name("format-2") / "errors.safetensors")
    assert_allclose([model.deviance, *model.covariance.ravel()], [4, 1, -1, -1, 2])
    assert_allclose(np.ravel(model.interval({"town": ["Porto"]})), stats.t.interval(0.95, 2, 7))


def test_the_cluster_robust_errors_of_a_glm_of_version_3():
    model = jaxgd.load(FOLDER.with_name("format-3") / "glm.safetensors")
    assert_allclose(model.predict({"town": ["Braga", "Porto"]}), [2, 7])
    # Each group moves both means by ½, and the factor for a small sample is 2 · 3/2.
    assert_allclose(model.covariance, [[1.5, 0], [0, 0]], atol=1e-12)
    assert "from 2 groups" in model.summary()


def test_a_boosted_model_of_version_3():
    model = jaxgd.load(FOLDER.with_name("format-3") / "boosted.safetensors")
    assert (model.selected, model.step_length) == (["town[Porto]"], "newton")
    assert list(model.importance()) == ["town[Braga]", "town[Faro]", "town[Porto]"]
    assert_allclose(model.predict(TOWNS), 3 * np.exp([-0.5, -0.5, 1]))


def structured_rows():
    i = np.arange(60)
    X = {"a": i / 59, "b": i * 7 % 11, "hour": i * 5 % 24, "dose": i % 4, "site": i % 5, "g": i % 3}
    y = np.sqrt(X["a"]) + np.sin(X["hour"] * np.pi / 12) + X["dose"] * X["b"] / 9 + X["site"] % 2
    return X, y + X["g"] + np.cos(i * i) / 5


def test_a_structured_model_of_version_3():
    model, (X, y) = (
        jaxgd.load(FOLDER.with_name("format-3") / "structured.safetensors"),
        structured_rows(),
    )
    sigma = model.predict(X, parameter="sigma")
    assert_allclose(-stats.norm.logpdf(y, model.predict(X), sigma).mean(), model.risk[-1])
    used = {name.removeprefix("mu: ") for name in model.selected}
    assert used >= {"a", "a:b", "b:dose", "hour", "site", "g"}
    assert model.effect("site", 9, parameter="mu") == 0 and model.coef["mu"]["dose"] > 0


@pytest.mark.filterwarnings("ignore:.*lowest at the last step")
def test_a_ridged_factor_of_version_2_keeps_its_own_penalty():
    model = jaxgd.load(FOLDER.with_name("format-2") / "ridged.safetensors")
    learners = {"town": boosting.categorical(2)}
    again = boosting.fit(TOWNS, [1, 2, 6], steps=3, learners=learners, step_length="gradient")
    assert_allclose(model.predict(TOWNS), again.predict(TOWNS))
    df = [boosting.aic(x, TOWNS, [1, 2, 6], method="gmdl").df for x in (model, again)]
    assert_allclose(*df)
