"""Random numbers and permutations as pure functions of 32-bit words, alike in NumPy and in JAX.

Any entry can be computed alone, so a shuffle of a billion rows takes no memory. The row order is
part of the checkpoint format: none of these may change.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Words: TypeAlias = np.ndarray | jax.Array  # of unsigned integers

u16, u32 = np.uint16, np.uint32


def namespace(x: Words) -> ModuleType:
    """`numpy` or `jax.numpy`, whichever `x` belongs to."""
    return np if isinstance(x, np.ndarray) else jnp


def mix(x: Words) -> Words:
    """A bijection of 32-bit words in which every input bit reaches every output bit."""
    x = (x ^ (x >> u32(16))) * u32(0x7FEB352D)
    x = (x ^ (x >> u32(15))) * u32(0x846CA68B)
    return x ^ (x >> u32(16))


def subkey(key: Words, number: int | np.ndarray) -> Words:
    """An independent key for each `number`."""
    return mix(key + np.asarray((number + 1) * 0x9E3779B9 % 2**32).astype(u32))


def divide(x: Words, divisor: int) -> tuple[Words, Words]:
    """The quotient and the remainder. NumPy vectorises the first, but not `%`."""
    quotient = x // u32(divisor)
    return quotient, x - quotient * u32(divisor)


def uniform(counter: Words, size: int) -> Words:
    """An even draw from 0 to size - 1. Words past the last whole multiple are drawn again."""
    largest = 2**32 // size * size - 1
    word = _cycle_walk(lambda x, key: mix(x ^ key), np.zeros((), u32), counter, largest)
    return divide(word, size)[1]


def permute(x: Words, size: int, key: Words) -> Words:
    """The image of `x` under a keyed permutation of 0 to size - 1.

    It is a Feistel network on a high and a low digit, which covers a little more than `size`.
    """
    xp, bits = namespace(x), (size - 1).bit_length()
    high_bits, low_bits = bits // 2, bits - bits // 2
    radix = -(-size // 2**low_bits)  # of the high digit
    round_count = 6 if high_bits >= 7 else 12  # short digits mix slowly

    def modulo_radix(digit: Words) -> Words:
        return xp.minimum(digit, digit - u16(radix))  # wraps upward unless digit >= radix

    def network(x: Words, key: Words) -> Words:
        rounds = np.arange(round_count).reshape(-1, *[1] * key.ndim)
        round_keys = subkey(key[None], rounds).astype(u16)
        high, low = (x >> u32(low_bits)).astype(u16), x.astype(u16) & u16(2**low_bits - 1)
        for number in range(0, round_count, 2):
            low ^= _round_function(high, round_keys[number], low_bits)
            high += modulo_radix(_round_function(low, round_keys[number + 1], high_bits))
            high = modulo_radix(high)
        return (high.astype(u32) << u32(low_bits)) | low

    return _cycle_walk(network, x, key, size - 1)


def _round_function(digit: Words, round_key: Words, bits: int) -> Words:
    """A hash of `bits` bits. Digits of 16 bits and in-place operators each halve NumPy's time."""
    hashed: Words = digit ^ round_key
    hashed *= u16(0x88B5)
    hashed ^= hashed >> u16(7)
    hashed *= u16(0xDB2D)
    hashed >>= u16(16 - bits)
    return hashed


def _cycle_walk(
    advance: Callable[[Words, Words], Words], x: Words, key: Words, largest: int
) -> Words:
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
