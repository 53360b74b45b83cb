import runpy
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxgd

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_an_example_runs_and_reports(name, tmp_path, capsys, monkeypatch):
    if name == "new_rule.py":  # the whole race takes minutes
        baselines, suite = jaxgd.problems.baselines(), jaxgd.problems.suite
        monkeypatch.setattr(jaxgd.problems, "baselines", lambda: {"adamw": baselines["adamw"]})
        monkeypatch.setattr(jaxgd.problems, "suite", lambda *names: suite(*names)[:1])
    script = Path(shutil.copytree(EXAMPLES, tmp_path / "examples"), name)
    found = runpy.run_path(str(script), run_name="__main__")
    plt.close("all")
    assert capsys.readouterr().out
    if "savefig" in script.read_text("utf-8"):
        assert list(tmp_path.glob("output/*.png"))
    if name == "digits.py":
        assert found["accuracy"] >= 0.96
    if name == "hypergradient.py":
        assert found["error"] < 1.2 * found["squared_error"](found["truth"], *found["test"])
