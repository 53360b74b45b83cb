"""Which rows a step sees: a pure function of the seed and the step, in NumPy or in JAX.

No position is ever multiplied past the row count, so 32 bits hold every number here.
"""

import dataclasses
from typing import TypeAlias

import jax
import numpy as np

from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import Array, is_key
from jaxgd._train.data.permutation import Words, divide, mix, namespace, permute, subkey, uniform

SAMPLINGS = ("shuffle", "replace", "sequential", "blocks")

# An integer, a PRNG key, or a key's data.
Seed: TypeAlias = int | np.integer | np.ndarray | jax.Array

_SORTED_UP_TO = 256  # a Feistel network on fewer items is measurably uneven
_STRETCH_NUMBERS = 2**16  # "blocks" reads stretches of about this many numbers
_STRETCHES_IN_WINDOW = 256

u32 = np.uint32


def seed_words(seed: Seed) -> Words:
    """The two words that fix a seed's row order. An integer's are those of its Threefry key."""
    if (data := _key_data(seed)) is not None:
        return data[np.array([0, 0])] if len(data) == 1 else data[-2:]
    dtype = getattr(seed, "dtype", type(seed))
    if np.ndim(seed) != 0 or np.dtype(dtype).kind not in "iu":
        raise TypeError(f"seed must be an integer or one PRNG key, got {seed!r}")
    if is_tracer(seed):
        return jax.random.key_data(jax.random.key(seed, impl="threefry2x32"))
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
    return np.array(divmod(int(seed), 2**32), u32)


def seed_key(seed: Seed) -> tuple[Words, str]:
    """The data and the kind of a seed's key. An integer's is of JAX's default kind."""
    if isinstance(seed, jax.Array) and is_key(seed):
        return jax.random.key_data(seed), jax.random.key_impl(seed)  # type: ignore[return-value]
    kind = jax.default_prng_impl.value
    if (data := _key_data(seed)) is not None:
        is_threefry = data.shape == (2,) != _default_key_shape()
        return data, "threefry2x32" if is_threefry else kind
    if kind == "threefry2x32":
        return seed_words(seed), kind
    return jax.random.key_data(jax.random.key(seed)), kind


def _key_data(seed: Seed) -> Words | None:
    """The words of one key, which may be given as its words; `None` for anything else."""
    if not isinstance(seed, np.ndarray | jax.Array):
        return None
    if is_key(seed):
        return jax.random.key_data(seed) if seed.shape == () else None
    if seed.dtype != u32 or seed.ndim != 1:
        return None
    return seed if seed.shape in ((2,), (4,)) or seed.shape == _default_key_shape() else None


def _default_key_shape() -> tuple[int, ...]:
    return jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape


def evened_out(size: int, short: int) -> tuple[int, int] | None:
    """The sizes with which a full batch and a tiny last one share their rows; else `None`."""
    is_tiny = 0 < 2 * short < size and short <= max(2, size // 4)
    return ((size + short + 1) // 2, (size + short) // 2) if is_tiny else None


@dataclasses.dataclass(frozen=True)
class Order:
    """A sampling scheme over `rows` rows of `row_numbers` numbers each.

    An epoch's short `last_batch` is to "keep" or to "drop", or to "even" out with the one before
    if it would be tiny.
    """

    rows: int
    batch_size: int
    sampling: str
    row_numbers: int = 1
    last_batch: str = "keep"

    @property
    def size(self) -> int:
        """Rows in a full batch."""
        return self.batch_size if self.sampling == "replace" else min(self.batch_size, self.rows)

    @property
    def short_size(self) -> int:
        """Rows left over after an epoch's full batches."""
        is_even = self.sampling == "replace" or self.last_batch == "drop"
        return 0 if is_even else self.rows % self.size

    @property
    def tail(self) -> tuple[int, ...]:
        """The rows in each of the short batches that end an epoch."""
        short = self.short_size
        if self.last_batch == "even" and (shared := evened_out(self.size, short)):
            return shared
        return (short,) if short else ()

    @property
    def epoch_steps(self) -> int:
        """Batches in an epoch."""
        drops = self.last_batch == "drop" and self.sampling != "replace"
        return self.rows // self.size if drops else -(-self.rows // self.size)

    def indices(self, words: Words, first: int | Array, count: int) -> Words:
        """Row numbers for `count` steps from step `first`, of shape (count, size).

        A short batch has its own rows first, then filling. NumPy `words` give a NumPy answer.
        """
        xp = namespace(words)
        steps = (xp.asarray(first).astype(u32) + xp.arange(count, dtype=u32))[:, None]
        within_batch = xp.arange(self.size, dtype=u32)[None, :]
        high, low = words[:1].reshape(1, 1), words[1:].reshape(1, 1)
        key = subkey(subkey(high, 0) ^ low, 1)
        salt = subkey(low, 2) + high  # keeps seeds apart even where their keys collide
        if self.sampling == "replace":
            return uniform(mix(steps + key) ^ mix(within_batch + salt), self.rows).astype(np.int32)

        epochs, within_epoch = divide(steps, self.epoch_steps)
        starts = within_epoch * u32(self.size)
        if len(self.tail) == 2:
            starts = xp.minimum(starts, u32(self.rows - self.tail[1]))
        places = xp.minimum(starts + within_batch, u32(self.rows - 1))
        if self.sampling == "sequential":
            return places.astype(np.int32)
        return self._shuffled(places, epochs, key, salt).astype(np.int32)

    def _shuffled(self, places: Words, epochs: Words, key: Words, salt: Words) -> Words:
        """The rows at these `places` of the shuffles of consecutive steps' `epochs`."""
        xp = namespace(places)
        most_epochs = (len(epochs) + self.epoch_steps - 2) // self.epoch_steps + 1
        if xp is np and epochs[0] == epochs[-1]:
            epochs, most_epochs = epochs[:1], 1
        if self.rows <= _SORTED_UP_TO:
            keys = mix(epochs[:1] + xp.arange(most_epochs, dtype=u32)[:, None] + key) ^ salt
            draws = mix(mix(keys) + mix(xp.arange(self.rows, dtype=u32) + key))
            return xp.argsort(draws, axis=1)[epochs - epochs[:1], places]
        key = mix(epochs + key) ^ salt
        if self.sampling == "blocks":
            return self._in_stretches(places, key)
        return permute(places, self.rows, key)

    def _in_stretches(self, places: Words, key: Words) -> Words:
        """A shuffle that suits a disk: of stretches of rows, then within windows of those."""
        xp = namespace(places)
        length = max(1, min(_STRETCH_NUMBERS // max(1, self.row_numbers), self.rows // 1024))
        width = length * _STRETCHES_IN_WINDOW
        whole_windows, left_over = divmod(self.rows, width)
        window, inside = divide(places, width)
        window_key = mix(subkey(key, 8) + window)
        mixed = permute(inside, width, window_key)
        if left_over:
            last = permute(xp.minimum(inside, u32(left_over - 1)), left_over, window_key)
            mixed = xp.where(window == whole_windows, last, mixed)

        stretch, inside = divide(window * u32(width) + mixed, length)
        whole = self.rows // length
        moved = permute(xp.minimum(stretch, u32(whole - 1)), whole, subkey(key, 9))
        rows = xp.where(stretch < whole, moved, stretch) * u32(length) + inside
        # Turning the file by a random amount gives each epoch different stretches.
        return divide(rows + uniform(subkey(key, 10), self.rows), self.rows)[1]
