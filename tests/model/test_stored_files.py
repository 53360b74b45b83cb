"""Files of format version 1 must open for good. Never write them again; add a folder instead.

Both were fitted to 30 rows without noise: age from 0 to 3, dose alternating 0 and 1, and three
towns in turn. For the boosted model y = age² + 2·dose + town, with a spline for age and a joint
factor for town. For the Poisson GLM, log y = 1 + age/2 - dose + town + offset.
"""

from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import jaxgd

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


def test_a_glm():
    model = jaxgd.load(FOLDER / "glm.safetensors")
    expected = 2 * np.exp(1 + AGE / 2 - DOSE + TOWN)
    assert_allclose(model.predict(NEW, offset=np.log([2, 2, 2])), expected, rtol=1e-7)
    assert model.has_offset
    assert model.result.converged
