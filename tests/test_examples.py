import runpy
import shutil
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

from jaxgd._train.data.order import Order, seed_words

EXAMPLES = Path(__file__).parents[1] / "examples"

# What is replaced in an example's text, where only repetition makes it slow.
SHORTENED = {
    "additive_model.py": {"folds=10": "folds=3", "q=3,": "q=3, pairs=5,"},
    "batch.py": {"frames=20": "frames=2"},
    "growth_curves.py": {"weight, 30,": "weight, 3,"},
    "new_rule.py": {
        "jaxgd.problems.baselines()": "{'sgd': jaxgd.problems.baselines()['sgd']}",
        "benchmark(rules, problems)": "benchmark(rules, problems[:1])",
    },
    "transformer.py": {"= 2, 96, 4,": "= 1, 48, 2,", "rows[:512]": "rows[:64]"},
}


def run(name, folder):
    """The example's variables, after a run in a copy that lies in `folder`."""
    script = Path(shutil.copytree(EXAMPLES, folder / "examples"), name)
    text = script.read_text("utf-8")
    for old, new in SHORTENED.get(name, {}).items():
        assert old in text
        text = text.replace(old, new)
    script.write_text(text, "utf-8")
    return runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize(
    "name", sorted(path.name for path in EXAMPLES.glob("*.py") if path.stem != "transformer")
)
def test_an_example_runs_and_reports(name, tmp_path, capsys):
    found = run(name, tmp_path)
    plt.close("all")
    assert capsys.readouterr().out
    if "savefig" in (EXAMPLES / name).read_text("utf-8"):
        assert list(tmp_path.glob("output/*.png"))
    if name == "digits.py":
        assert found["accuracy"] >= 0.96
    if name == "hypergradient.py":
        assert found["error"] < 1.2 * found["squared_error"](found["truth"], *found["test"])


def test_the_transformer_validates_as_it_does_in_a_plain_optax_loop(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("sys.argv", ["transformer.py", "30"])
    found = run("transformer.py", tmp_path)
    loss, rule, params, data = (found[name] for name in ("loss", "rule", "x0", "data"))
    assert "def __init__(self" in capsys.readouterr().out

    @jax.jit
    def step(params, state, batch, key):
        grad, _ = jax.grad(loss, has_aux=True)(params, batch, key)
        updates, state = rule.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    state, path = jax.jit(rule.init)(params), []
    for rows in Order(len(data), 32, "shuffle", last_batch="drop").indices(seed_words(0), 0, 30):
        params, state = step(params, state, data[rows], jax.random.key(len(path)))
        path.append(params)
    mean = jax.tree.map(lambda *x: np.average(x, 0, 0.98 ** np.arange(30)[::-1]), *path)
    # The dropout masks differ, and bfloat16 has three digits.
    expected = float(jax.jit(loss)(mean, found["held_out"])[0])
    assert found["best"].value == pytest.approx(expected, rel=0.01)
    assert found["best"].value < 0.7 * found["best"].history.validation[0]
