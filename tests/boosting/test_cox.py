"""Strata and Efron's ties, against R's survival package."""

import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import boosting, families
from tests.glm.problems import reference

R = reference()
X, Y = R["X"], R["y"]["cox"]
GIVEN = {"weights": R["weights"], "offset": R["offset"], "strata": R["strata"]}


@pytest.mark.filterwarnings("ignore:.*lowest at the last step")
def test_a_long_path_reaches_coxph(tmp_path):
    theirs, options = R["cox"]["efron"], {"family": families.Cox("efron"), **GIVEN}
    boosting.fit(X, Y, steps=500, rate=1, **options).save(tmp_path / "model")
    model = jaxgd.load(tmp_path / "model")
    assert_allclose(model.slopes, theirs["slopes"], atol=1e-6)
    assert_allclose(2 * R["weights"].sum() * model.risk[-1] + 10, theirs["aic"])
    curves = model.survival(X[:3], [1, 4, 9], R["offset"][:3], R["strata"][:3])
    assert_allclose(curves, theirs["survival"], atol=1e-6)
    assert "3 strata" in str(model.at(3))

    assert boosting.aic(model.at(3), X, Y, **GIVEN).best_steps == 3
    with pytest.raises(ValueError, match="aic needs strata="):
        boosting.aic(model, X, Y, R["weights"], R["offset"])
    folds = boosting.cross_validate(X, Y, 2, steps=10, **options)
    assert (folds.risk[:, -1] < folds.risk[:, 0]).all()
