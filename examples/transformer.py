"""Train a character model on Python's own standard library, restore its best point and sample.

Usage: transformer.py [steps]. After a SIGTERM or a kill, run it again, and it goes on.
"""

import shutil
import sys
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

STEPS = int(sys.argv[1]) if sys.argv[1:] and sys.argv[1].isdigit() else 620
LAYERS, WIDTH, HEADS, LENGTH, TOKENS = 2, 96, 4, 64, 128

files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8) % TOKENS
rows = text[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
rows = np.random.default_rng(0).permutation(rows).astype(np.int32)
held_out, data = rows[:512], rows[512:]


def start(rng):
    def normal(*shape):
        return jax.device_put(np.float32(rng.normal(0, 0.7 * shape[0] ** -0.5, shape)))

    sizes = {"attend": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {k: normal(WIDTH * a, WIDTH * b) for k, (a, b) in sizes.items()} for _ in range(LAYERS)
    ]
    return {"token": normal(TOKENS, WIDTH), "place": normal(LENGTH, WIDTH), "layers": layers}


def logits(params, tokens, key=None):
    """The parameters stay in float32, and the arithmetic is bfloat16. A key turns dropout on."""

    def dropout(x, number):
        if key is None:
            return x
        return x * jax.random.bernoulli(jax.random.fold_in(key, number), 0.95, x.shape) / 0.95

    p, norm = optax.tree.cast(params, jnp.bfloat16), jax.nn.standardize
    x = p["token"][tokens] + p["place"]
    for number, layer in enumerate(p["layers"]):
        heads = (norm(x) @ layer["attend"]).reshape(*tokens.shape, 3 * HEADS, -1)
        seen = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += seen.reshape(x.shape) @ layer["mix"]
        x += dropout(jax.nn.gelu(norm(x) @ layer["up"]) @ layer["down"], number)
    return jnp.float32(norm(x) @ p["token"].T)


def loss(params, batch, key=None):
    scores, targets = logits(params, batch[:, :-1], key), batch[:, 1:]
    value = optax.softmax_cross_entropy_with_integer_labels(scores, targets).mean()
    return value, {"accuracy": jnp.mean(scores.argmax(-1) == targets)}


def show(step, scalars):
    if "validation" in scalars:
        value, accuracy = scalars["validation"], scalars["validation/accuracy"]
        print(f"step {step:5}: validation loss {value:.3f}, accuracy {accuracy:.1%}")


def sample(params, prompt, count):
    scores_of, text = jax.jit(logits), list(prompt.rjust(LENGTH).encode())
    for noise in np.random.default_rng(1).gumbel(size=(count, TOKENS)):
        last = np.asarray(scores_of(params, np.array([text[-LENGTH:]])))[0, -1]
        text.append(np.argmax(last / 0.7 + noise))  # a draw from the softmax
    return bytes(text).decode().strip()


x0 = start(np.random.default_rng(0))
if jax.device_count() > 1:
    x0 = jaxgd.shard(x0, jax.devices())

folder = Path(__file__).parents[1] / "output" / f"transformer-{STEPS}"
jaxgd.train(
    loss, x0, data, jaxgd.rules.kl_shampoo, steps=STEPS, batch_size=32, microbatch=16,
    drop_last=True, keyed=True, has_aux=True, average=0.95, checkpoint=folder, log=show,
    validation=held_out, validation_loss=loss, validate_every=STEPS // 5,
)  # fmt: skip
best = jaxgd.restore(folder, x0, which="best")
shutil.rmtree(folder)  # so that the next run starts afresh
print(f"\nThe best point has a validation loss of {best.value:.3f}, and writes:\n")
print(sample(best.params, "def __init__(self", 300))
