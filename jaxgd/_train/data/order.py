"""Which rows a step sees: a pure function of the seed and the step, in NumPy or in JAX.

No position is ever multiplied past the row count, so 32 bits hold every number here.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import is_key

SAMPLINGS = ("shuffle", "replace", "sequential", "blocks")

_SORTED_UP_TO = 256  # a Feistel network on fewer items is measurably uneven
_RUN_NUMBERS = 2**16  # "blocks" reads runs of about this many numbers
_RUNS_IN_WINDOW = 256

u16, u32 = np.uint16, np.uint32


def seed_words(seed: Any) -> Any:
    """The two words of a seed: the data of `jax.random.key(seed)`, or of the key given."""
    if is_key(seed) and seed.shape == ():
        return _last_two(jax.random.key_data(seed))
    if _is_key_data(seed):
        return _last_two(seed)
    whole = np.ndim(seed) == 0 and np.dtype(getattr(seed, "dtype", type(seed))).kind in "iu"
    if not whole:
        raise TypeError(f"seed must be an integer or one PRNG key, got {seed!r}")
    if is_tracer(seed):
        return jax.random.key_data(jax.random.key(seed, impl="threefry2x32"))
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
    return np.array(divmod(int(seed), 2**32), u32)


def seed_key(seed: Any) -> Any:
    """The data and the kind of a seed's key. An integer's is of JAX's default kind."""
    if is_key(seed):
        return jax.random.key_data(seed), jax.random.key_impl(seed)
    kind = jax.default_prng_impl.value
    if _is_key_data(seed):
        return seed, kind if seed.shape == _default_key_shape() else "threefry2x32"
    if kind == "threefry2x32":
        return seed_words(seed), kind
    return jax.random.key_data(jax.random.key(seed)), kind


def _is_key_data(seed: Any) -> bool:
    if getattr(seed, "dtype", None) != u32 or seed.ndim != 1:
        return False
    return seed.shape in ((2,), (4,), _default_key_shape())


def _default_key_shape() -> tuple[int, ...]:
    return jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape


def _last_two(words: Any) -> Any:
    return words[np.array([0, 0])] if len(words) == 1 else words[-2:]


def evened_out(size: int, short: int) -> tuple[int, int] | None:
    """How a full batch and a last one share their rows, if the last would be tiny."""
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
        drops = self.last_batch == "drop" and self.sampling != "replace"
        return self.rows // self.size if drops else -(-self.rows // self.size)

    def indices(self, words: Any, first: Any, count: int) -> Any:
        """Row numbers for `count` steps from step `first`, of shape (count, size).

        A short batch has its own rows first, then filling. NumPy `words` give a NumPy answer.
        """
        xp: Any = np if isinstance(words, np.ndarray) else jnp
        steps = (xp.asarray(first).astype(u32) + xp.arange(count, dtype=u32))[:, None]
        lanes = xp.arange(self.size, dtype=u32)[None, :]
        key = _subkey(_subkey(words[:1].reshape(1, 1), 0) ^ words[1:].reshape(1, 1), 1)
        # A second path from the seed keeps seeds apart even where the first collides.
        salt = _subkey(words[1:].reshape(1, 1), 2) + words[:1].reshape(1, 1)
        if self.sampling == "replace":
            return _uniform(_mix(steps + key) ^ _mix(lanes + salt), self.rows).astype(np.int32)
        epochs, offsets = _divmod(steps, self.epoch_steps)
        begins = offsets * u32(self.size)
        if len(self.tail) == 2:
            begins = xp.minimum(begins, u32(self.rows - self.tail[1]))
        places = xp.minimum(begins + lanes, u32(self.rows - 1))
        if self.sampling == "sequential":
            return places.astype(np.int32)
        spanned = (count + self.epoch_steps - 2) // self.epoch_steps + 1
        if xp is np and epochs[0] == epochs[-1]:
            epochs, spanned = epochs[:1], 1
        if self.rows <= _SORTED_UP_TO:
            keys = _mix(epochs[:1] + xp.arange(spanned, dtype=u32)[:, None] + key) ^ salt
            draws = _mix(_mix(keys) + _mix(xp.arange(self.rows, dtype=u32) + key))
            table = xp.argsort(draws, axis=1)
            return table[epochs - epochs[:1], places].astype(np.int32)
        key = _mix(epochs + key) ^ salt
        if self.sampling == "blocks":
            return self._in_blocks(xp, places, key).astype(np.int32)
        return _permute(xp, places, self.rows, key).astype(np.int32)

    def _in_blocks(self, xp: Any, places: Any, key: Any) -> Any:
        run = max(1, min(_RUN_NUMBERS // max(1, self.row_numbers), self.rows // 1024))
        width = run * _RUNS_IN_WINDOW
        whole_windows, left_over = divmod(self.rows, width)
        window, inside = _divmod(places, width)
        window_key = _mix(_subkey(key, 8) + window)
        mixed = _permute(xp, inside, width, window_key)
        if left_over:
            last = _permute(xp, xp.minimum(inside, u32(left_over - 1)), left_over, window_key)
            mixed = xp.where(window == whole_windows, last, mixed)
        number, inside = _divmod(window * u32(width) + mixed, run)
        whole_runs = self.rows // run
        moved = _permute(xp, xp.minimum(number, u32(whole_runs - 1)), whole_runs, _subkey(key, 9))
        rows = xp.where(number < whole_runs, moved, number) * u32(run) + inside
        # Turning the file by a random amount gives each epoch different runs.
        return _divmod(rows + _uniform(_subkey(key, 10), self.rows), self.rows)[1]


def _mix(x: Any) -> Any:
    """A bijection of 32-bit words in which every input bit reaches every output bit."""
    x = (x ^ (x >> u32(16))) * u32(0x7FEB352D)
    x = (x ^ (x >> u32(15))) * u32(0x846CA68B)
    return x ^ (x >> u32(16))


def _subkey(key: Any, number: Any) -> Any:
    return _mix(key + np.asarray((number + 1) * 0x9E3779B9 % 2**32).astype(u32))


def _divmod(x: Any, divisor: int) -> tuple[Any, Any]:
    quotient = x // u32(divisor)  # NumPy vectorises this, but not the remainder
    return quotient, x - quotient * u32(divisor)


def _uniform(counter: Any, size: int) -> Any:
    """An even draw from 0 to size - 1. Words past the last whole multiple are drawn again."""
    largest = 2**32 // size * size - 1
    return _divmod(_walk(lambda x, key: _mix(x ^ key), u32(0), counter, largest), size)[1]


def _permute(xp: Any, x: Any, size: int, key: Any) -> Any:
    """A keyed permutation of 0 to size - 1: a Feistel network on (high, low) digits."""
    high_bits = (size - 1).bit_length() // 2
    low_bits = (size - 1).bit_length() - high_bits
    radix = -(-size // 2**low_bits)
    round_count = 6 if high_bits >= 7 else 12  # short digits mix slowly

    # Digits of 16 bits and in-place operators each nearly halve NumPy's time.
    def scramble(digit: Any, round_key: Any, bits: int) -> Any:
        h = digit ^ round_key
        h *= u16(0x88B5)
        h ^= h >> u16(7)
        h *= u16(0xDB2D)
        h >>= u16(16 - bits)
        return h

    def wrapped(digit: Any) -> Any:
        return xp.minimum(digit, digit - u16(radix))  # wraps upward unless digit >= radix

    def network(x: Any, key: Any) -> Any:
        rounds = np.arange(round_count).reshape(-1, *[1] * key.ndim)
        round_keys = _subkey(key[None], rounds).astype(u16)
        high, low = (x >> u32(low_bits)).astype(u16), x.astype(u16) & u16(2**low_bits - 1)
        for number in range(0, round_count, 2):
            low ^= scramble(high, round_keys[number], low_bits)
            high += wrapped(scramble(low, round_keys[number + 1], high_bits))
            high = wrapped(high)
        return (high.astype(u32) << u32(low_bits)) | low

    return _walk(network, x, key, size - 1)


def _walk(advance: Callable[[Any, Any], Any], x: Any, key: Any, largest: int) -> Any:
    """Advance each entry once, then again until it is at most `largest`.

    This ends, because `advance` is a bijection and each entry starts in range.
    """
    x = advance(x, key)
    if isinstance(x, np.ndarray):
        while (outside := np.flatnonzero(x > u32(largest))).size:
            x.flat[outside] = advance(x.flat[outside], np.broadcast_to(key, x.shape).flat[outside])
        return x
    return jax.lax.while_loop(
        lambda x: jnp.any(x > u32(largest)),
        lambda x: jnp.where(x > u32(largest), advance(x, key), x),
        x,
    )
