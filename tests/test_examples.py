import json
import runpy
import shutil
import string
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
import safetensors.numpy

from jaxgd._train.data.order import Order, seed_words

EXAMPLES = Path(__file__).parents[1] / "examples"

# What is replaced in an example's text, where only repetition makes it slow.
SHORTENED = {
    "additive_model.py": {"folds=10": "folds=3", "q=3,": "q=3, pairs=5,"},
    "batch.py": {"frames=20": "frames=2"},
    "fine_tune.py": {"8, 32, 256, 200": "8, 32, 64, 30", '"[a-z]*.py"': '"[a-h]*.py"'},
    "ode_fit.py": {"starts=12": "starts=6"},
    "growth_curves.py": {"weight, 30,": "weight, 3,"},
    "new_rule.py": {
        "jaxgd.problems.baselines()": "{'sgd': jaxgd.problems.baselines()['sgd']}",
        "benchmark(rules, problems)": "benchmark(rules, problems[:1])",
    },
    "recommender.py": {"1_000_000, 10_000, 8, 1_500_000": "100_000, 1_000, 8, 300_000"},
    "transformer.py": {"= 2, 96, 4,": "= 1, 48, 2,", "rows[:512]": "rows[:64]"},
}
TESTED_APART = ("fine_tune", "transformer")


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
    "name", sorted(path.name for path in EXAMPLES.glob("*.py") if path.stem not in TESTED_APART)
)
def test_an_example_runs_and_reports(name, tmp_path, capsys):
    if name == "ode_fit.py":
        pytest.importorskip("diffrax")
    found = run(name, tmp_path)
    plt.close("all")
    assert capsys.readouterr().out
    if "savefig" in (EXAMPLES / name).read_text("utf-8"):
        assert list(tmp_path.glob("output/*.png"))
    if name == "ode_fit.py":  # SciPy's least squares with odeint
        assert found["found"].best.value == pytest.approx(594.74, rel=1e-4)
    if name == "digits.py":
        assert found["accuracy"] >= 0.96
    if name == "recommender.py":
        assert found["result"].value ** 0.5 < 0.7 * found["stars"].std()
    if name == "hypergradient.py":
        assert found["error"] < 1.2 * found["squared_error"](found["truth"], *found["test"])


def test_the_transformer_learns_and_writes(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("sys.argv", ["transformer.py", "30"])
    best = run("transformer.py", tmp_path)["best"]
    assert "def __init__(self" in capsys.readouterr().out
    assert best.value < 0.7 * best.history.validation[0]


def test_the_transformer_validates_as_it_does_in_a_plain_optax_loop(monkeypatch, tmp_path):
    # Under kl_shampoo, a change of 1e-6 in x0 moves this loss by 2%, so two loops cannot agree.
    rule = optax.adamw(3e-3)
    monkeypatch.setattr("jaxgd.rules.kl_shampoo", rule)
    monkeypatch.setattr("sys.argv", ["transformer.py", "30"])
    found = run("transformer.py", tmp_path)
    loss, params, data = (found[name] for name in ("loss", "x0", "data"))

    @jax.jit
    def step(params, state, batch, key):
        def half(first):  # with the dropout masks of that microbatch
            rows = jax.lax.dynamic_slice_in_dim(batch, first, 16)
            return jax.grad(loss, has_aux=True)(params, rows, jax.random.fold_in(key, first))[0]

        grad = jax.tree.map(lambda x: x.mean(0), jax.lax.map(half, np.int32([0, 16])))
        updates, state = rule.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    state, path = jax.jit(rule.init)(params), []
    for rows in Order(len(data), 32, "shuffle", last_batch="drop").indices(seed_words(0), 0, 30):
        key = jax.random.fold_in(jax.random.key(0), len(path))
        params, state = step(params, state, data[rows], key)
        path.append(params)
    mean = jax.tree.map(lambda *x: np.average(x, 0, 0.95 ** np.arange(30)[::-1]), *path)
    # bfloat16 has three digits.
    expected = float(jax.jit(loss)(mean, found["held_out"])[0])
    assert found["best"].value == pytest.approx(expected, rel=0.01)


def tiny_bert(folder):
    """A model of one random layer, with a token for each letter, in Hugging Face's files."""
    config = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 1e-12}))
    letters = [prefix + x for prefix in ("", "##") for x in string.ascii_lowercase]
    vocabulary = {x: i for i, x in enumerate(["[PAD]", "[UNK]", *letters])}
    model = {"type": "WordPiece", "vocab": vocabulary, "unk_token": "[UNK]"}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "BertPreTokenizer"}}
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"model": model}))

    rng, layer = np.random.default_rng(0), "encoder.layer.0"
    rows = {"word": len(vocabulary), "position": 48, "token_type": 2}
    weights = {f"embeddings.{x}_embeddings.weight": rng.normal(size=(rows[x], 32)) for x in rows}
    linear = [f"attention.self.{x}" for x in ("query", "key", "value")]
    for name in (*linear, "attention.output.dense", "intermediate.dense", "output.dense"):
        weights[f"{layer}.{name}.weight"] = rng.normal(size=(32, 32)) / 6
        weights[f"{layer}.{name}.bias"] = np.zeros(32)
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        weights |= {f"{name}.LayerNorm.weight": np.ones(32), f"{name}.LayerNorm.bias": np.zeros(32)}
    weights = {name: x.astype(np.float32) for name, x in weights.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


def test_fine_tuning_saves_the_adapters_that_ranked_best(monkeypatch, tmp_path):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers", "1")
    assert len((EXAMPLES / "fine_tune.py").read_text("utf-8").splitlines()) < 120
    tiny_bert(tmp_path)
    monkeypatch.setattr("sys.argv", ["fine_tune.py", str(tmp_path)])
    found = run("fine_tune.py", tmp_path)
    history = found["result"].history
    stored = safetensors.numpy.load_file(tmp_path / "output/adapters.safetensors")
    names = [f"encoder.layer.0.attention.self.{x}" for x in ("query", "value")]
    adapters = {name: {x: stored[f"params.{name}.{x}"] for x in "AB"} for name in names}
    assert found["validation"](adapters)[0] == history.validation.min() < history.validation[0]

    embed, ids = jax.jit(found["embed"]), np.array([found["tokens"]("padding", 16)])
    short, long = (embed(adapters, found["base"], np.pad(ids, [(0, 0), (0, n)])) for n in (0, 9))
    np.testing.assert_allclose(short, long, atol=1e-3)
