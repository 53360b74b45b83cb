"""A search that has grown resumes, and runs only what is new."""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgd
from jaxgd._studies import tuning
from tests.studies import saved
from tests.studies.problems import any_winner, assert_same_study, bowl, descended, rates

pytestmark = any_winner

STORED = Path(__file__).parent / "format-1"
DRAWN = {"learning_rate": stats.uniform(0.1, 1.8)}


@pytest.fixture
def cells_run(monkeypatch):
    seen = []

    def noting(*inputs, run=tuning.run_groups):
        for group in run(*inputs):
            seen.extend(group.places)
            yield group

    monkeypatch.setattr(tuning, "run_groups", noting)
    return seen


def test_more_trials_run_only_the_new_ones_and_equal_a_fresh_study(cells_run, tmp_path):
    def study(trials, make=optax.sgd, **options):
        return saved.study({"sgd": (make, DRAWN)}, trials=trials, **options)

    def other(learning_rate):
        return optax.sgd(learning_rate * 1.0001)

    study(1, checkpoint=tmp_path)  # whose rate is a constant of its program
    with pytest.raises(ValueError, match="other code or constants"):
        study(3, other, checkpoint=tmp_path)
    for before, trials in ((1, 3), (3, 8)):
        cells_run.clear()
        grown = study(trials, checkpoint=tmp_path)
        tuned = [cell for cell in cells_run if cell.seed < saved.SEEDS]
        assert sorted(tuned) == [(i, seed) for i in range(before, trials) for seed in (0, 1)]
    fresh = study(8)
    for test in (False, True):
        found, expected = grown.table(test=test), fresh.table(test=test)
        assert_array_equal(found["learning_rate"], expected["learning_rate"])
        assert_allclose(found["value"], expected["value"], rtol=1e-9)
    cells_run.clear()
    assert_same_study(study(8, checkpoint=tmp_path), grown)
    assert not cells_run
    with pytest.raises(ValueError, match="leave out a setting that was run"):
        study(7, checkpoint=tmp_path)


def test_a_grid_may_be_widened_at_either_end(cells_run, tmp_path):
    for grid in ([0.5, 1], [0.25, 0.125, 0.5, 1, 1.5], [0.25, 0.125, 0.5, 1, 1.5]):
        options = {"steps": 30, "runs_at_once": 3, "checkpoint": tmp_path}
        table = jaxgd.sweep(bowl, np.ones(3), optax.sgd, rates(*grid), **options).table()
        assert_allclose(table["value"], [descended(1, rate, 30) for rate in grid])
    assert len(cells_run) == 5


@pytest.mark.filterwarnings("ignore:checkpoint .* was saved by:RuntimeWarning")
def test_a_folder_of_release_0_2_takes_more_trials_and_lacks_only_hyperparameters(
    cells_run, tmp_path
):
    folder = shutil.copytree(STORED / "release-0.2-injected", tmp_path / "copy")
    rules = {"sgd": (optax.inject_hyperparams(optax.sgd), DRAWN)}
    options = {"steps": 20, "trials": 5, "checkpoint": folder}
    study = jaxgd.compare(bowl, np.ones(3), rules, **options)
    assert sorted(cells_run) == [(3, 0), (4, 0)]
    drawn = study.table()["learning_rate"]
    assert_allclose(study.table()["value"], [descended(1, rate, 20) for rate in drawn])
    recorded = [each.result.history.metrics["learning_rate"][-1] for each in study.candidates]
    assert_allclose(recorded, [np.nan] * 3 + list(drawn[3:]))
    study.save(tmp_path / "study")
    assert_same_study(jaxgd.load(tmp_path / "study"), study)
