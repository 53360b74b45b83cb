"""A preconditioner's factors are split over the devices when the model is."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rules import split_job


def test_the_factors_are_split_and_one_device_ends_the_run_alike(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.rules.split_job", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        timeout=600,
    )
    for name, half in json.loads(printed).items():
        assert half == {"steps": 20, "share": pytest.approx(0.25, abs=0.001)}
        resumed = split_job.fit(name, split_job.START, record_every=1, checkpoint=tmp_path / name)
        alone = split_job.fit(name, split_job.START, record_every=1)
        assert alone.history.value[-1] < 0.6 * alone.history.value[0]
        assert resumed.history.value == pytest.approx(alone.history.value, rel=0.01)
