"""Dropout's pinned random stream in plain JAX. Changing anything here changes users' masks."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.xla_tricks import multiply_wide

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 2**32


def draws(key: jax.Array, first_index: int, shape: tuple[int, ...]) -> jax.Array:
    """The 16-bit draws, as uint32, of elements from `first_index` on. `key` has four words.

    Each element runs its own Philox and uses an eighth of it. That fuses and shards like any
    elementwise op, and on the CPU it is faster than drawing once and spreading the words.
    """
    high, low = _flat_index(first_index, shape)
    # Eight elements share a counter, whose low words are the 64-bit index divided by 8.
    counter = [(high << 29) | (low >> 3), high >> 3, key[2], key[3]]
    words = _philox(counter, [key[0], key[1]])
    # The index's last three bits pick the pair of words, the word, and its half.
    is_second = (low & 2) != 0
    front = jnp.where(is_second, words[1], words[0])
    back = jnp.where(is_second, words[3], words[2])
    word = jnp.where((low & 4) != 0, back, front)
    return (word >> (16 * (low & 1))) & 0xFFFF


def _philox(counter: list[jax.Array], key: list[jax.Array]) -> list[jax.Array]:
    """Philox4x32-10 (Salmon et al., 2011) of four counter words and two key words."""
    for _ in range(_ROUNDS):
        high0, low0 = multiply_wide(counter[0], _MULTIPLIERS[0])
        high1, low1 = multiply_wide(counter[2], _MULTIPLIERS[1])
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [word + np.uint32(step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def _flat_index(first: int, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The high and the low word of each element's row-major index, since x64 may be off."""
    if max(shape, default=0) > _WORD:
        raise ValueError(f"dropout: in plain JAX no axis may be longer than 2^32, got {shape}")
    high, low = (jnp.full(shape, np.uint32(word)) for word in divmod(first, _WORD))
    for axis in range(len(shape)):
        place = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        stride_high, stride_low = divmod(math.prod(shape[axis + 1 :]), _WORD)
        carried, step = multiply_wide(place, stride_low)
        low += step
        if first + math.prod(shape) > _WORD:
            high += carried + place * np.uint32(stride_high) + (low < step).astype(jnp.uint32)
    return high, low
