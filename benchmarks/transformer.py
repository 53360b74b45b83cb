"""A decoder-only transformer in plain JAX, and text for it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax


@dataclasses.dataclass(frozen=True)
class Transformer:
    layers: int = 4
    width: int = 128
    heads: int = 4
    length: int = 64
    tokens: int = 96
    dtype: type = jnp.float32  # of the arithmetic; parameters are float32

    def shapes(self):
        width = self.width
        layer = {
            "attend": (width, 3 * width),
            "mix": (width, width),
            "up": (width, 4 * width),
            "down": (4 * width, width),
            "scale 1": (width,),
            "scale 2": (width,),
        }
        tree = {"token": (self.tokens, width), "place": (self.length, width)}
        tree |= {"layers": [layer] * self.layers}
        is_shape = lambda x: isinstance(x, tuple)  # noqa: E731
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x, np.float32), tree, is_leaf=is_shape)

    def start(self):
        rng = np.random.default_rng(0)

        def draw(x):
            return 0.02 * rng.standard_normal(x.shape, np.float32) + np.float32(x.ndim == 1)

        return jax.device_put(jax.tree.map(draw, self.shapes()))

    def text(self, rows):
        """Each token is the one before plus one to three, so that there is something to learn."""
        strides = np.random.default_rng(0).integers(1, 4, (rows, self.length + 1))
        return (np.int32(strides.cumsum(1) % min(self.tokens, 256)),)

    def loss(self, params, batch):
        (text,), p = batch, jax.tree.map(lambda x: x.astype(self.dtype), params)
        x = p["token"][text[:, :-1]] + p["place"]
        for layer in p["layers"]:
            heads = (_normed(x) * layer["scale 1"] @ layer["attend"]).reshape(
                *x.shape[:2], 3 * self.heads, -1
            )
            seen = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
            x += seen.reshape(x.shape) @ layer["mix"]
            x += jax.nn.gelu(_normed(x) * layer["scale 2"] @ layer["up"]) @ layer["down"]
        logits = (_normed(x) @ p["token"].T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    def operations(self, rows):
        """The arithmetic of the matrix products in a forward and a backward pass."""
        weights = self.layers * 12 * self.width**2 + self.tokens * self.width
        return 6 * rows * self.length * (weights + 2 * self.layers * self.length * self.width)


GPT_2 = Transformer(12, 768, 12, 1024, 50_304, jnp.bfloat16)


def _normed(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
