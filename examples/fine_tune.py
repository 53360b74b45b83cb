"""Tune LoRA adapters of a pretrained MiniLM to find a function's name from its docstring.

Needs `huggingface_hub` and `tokenizers>=1`. An argument names another BERT model, or its folder.
"""

import ast
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation

import jaxgd

MODEL = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
RANK, BATCH, HELD_OUT, STEPS = 8, 32, 256, 200

folder = Path(MODEL if Path(MODEL).is_dir() else snapshot_download(MODEL, allow_patterns=FILES))
config = json.loads((folder / "config.json").read_text())
base = jax.device_put(load_file(folder / "model.safetensors"))
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
rng = np.random.default_rng(0)


def embed(adapters, base, ids):
    """A unit vector for each row of tokens: the mean of BERT's outputs. Token 0 is padding."""

    def linear(name, x):
        y = x @ base[f"{name}.weight"].T + base[f"{name}.bias"]
        return y + x @ adapters[name]["A"].T @ adapters[name]["B"].T if name in adapters else y

    def norm(name, x):
        x = jax.nn.standardize(x, epsilon=config["layer_norm_eps"])
        return x * base[f"{name}.LayerNorm.weight"] + base[f"{name}.LayerNorm.bias"]

    x = base["embeddings.word_embeddings.weight"][ids]
    x += base["embeddings.position_embeddings.weight"][: ids.shape[1]]
    x = norm("embeddings", x + base["embeddings.token_type_embeddings.weight"][0])
    heads = *ids.shape, config["num_attention_heads"], -1
    for at in (f"encoder.layer.{i}" for i in range(config["num_hidden_layers"])):
        q, k, v = (linear(f"{at}.attention.self.{n}", x) for n in ("query", "key", "value"))
        q, k, v = q.reshape(heads), k.reshape(heads), v.reshape(heads)
        seen = jax.nn.dot_product_attention(q, k, v, mask=ids[:, None, None] > 0).reshape(x.shape)
        x = norm(f"{at}.attention.output", x + linear(f"{at}.attention.output.dense", seen))
        hidden = jax.nn.gelu(linear(f"{at}.intermediate.dense", x), approximate=False)
        x = norm(f"{at}.output", x + linear(f"{at}.output.dense", hidden))
    total = jnp.sum(x, 1, where=ids[..., None] > 0)
    return total / jnp.linalg.norm(total, axis=1, keepdims=True)


def loss(adapters, batch, base):
    """Each docstring should be closer to its own name than to the others in the batch."""
    docs, names = (embed(adapters, base, ids) for ids in batch)
    return -jnp.diag(jax.nn.log_softmax(20 * docs @ names.T)).mean()


def documented_functions():
    """The first paragraph and the name of each function in the standard library's own folder."""
    for file in sorted(Path(ast.__file__).parent.glob("[a-z]*.py")):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and (doc := ast.get_docstring(node)):
                yield doc.split("\n\n")[0], f"{file.stem} {node.name}".replace("_", " ")


def tokens(text, most):
    return tokenizer.encode(text, padding=None, truncation=Truncation(max_length=most)).ids


def padded(pairs):
    """A batch whose lengths are multiples of 16, since each new shape is compiled."""
    for column in zip(*pairs, strict=True):
        width = -(-max(map(len, column)) // 16) * 16
        yield np.array([ids + [0] * (width - len(ids)) for ids in column], np.int32)


def batches(pairs):
    """Batches for ever, each of docstrings that are about as long."""
    while True:
        ordered = sorted(pairs, key=lambda pair: len(pair[0]) + 8 * rng.random())
        for start in rng.permutation(len(pairs) // BATCH) * BATCH:
            yield tuple(padded(ordered[start : start + BATCH]))


def validation(adapters):
    """Rank every held-out name for each held-out docstring. No mean over batches gives that."""
    docs, names = (jax.jit(embed)(adapters, base, ids) for ids in padded(pairs[:HELD_OUT]))
    scores = np.asarray(docs @ names.T)
    ranks = np.sum(scores >= np.diag(scores)[:, None], axis=1)
    print(f"mean reciprocal rank {np.mean(1 / ranks):.3f}")
    return 1 - np.mean(1 / ranks), {"first": np.mean(ranks == 1)}


pairs = [(tokens(doc, 48), tokens(name, 16)) for doc, name in documented_functions()]
rng.shuffle(pairs)
width = config["hidden_size"]
x0 = {
    name.removesuffix(".weight"): {
        "A": jnp.asarray(rng.normal(size=(RANK, width)) / width**0.5),
        "B": jnp.zeros((width, RANK)),
    }
    for name in base
    if name.endswith(("query.weight", "value.weight"))
}
options = {"steps": STEPS, "validation": validation, "validate_every": 15, "patience": 2}
result = jaxgd.train(loss, x0, batches(pairs[HELD_OUT:]), optax.adam(3e-3), args=(base,), **options)
print(result)

file = Path(__file__).parents[1] / "output" / "adapters.safetensors"
file.parent.mkdir(exist_ok=True)
result.save(file)
print(f"{file} has, among others,", [name for name in load_file(file) if "layer.0." in name])
