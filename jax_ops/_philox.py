"""Dropout's pinned random stream in plain JAX. Changing anything here changes users' masks."""

import jax
import jax.numpy as jnp
import numpy as np

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_DRAWS_PER_COUNTER = 8


def _multiply(word: jax.Array, constant: int) -> tuple[jax.Array, jax.Array]:
    """The high and low words of a product, from 16-bit halves, since x64 may be off."""
    word_high, word_low = word >> 16, word & 0xFFFF
    high, low = np.uint32(constant >> 16), np.uint32(constant & 0xFFFF)
    middle = word_high * low + (word_low * low >> 16)
    carry = (word_low * high + (middle & 0xFFFF)) >> 16
    return word_high * high + (middle >> 16) + carry, word * np.uint32(constant)


def philox(counter: list[jax.Array], key: list[jax.Array]) -> list[jax.Array]:
    """Philox4x32-10 (Salmon et al., 2011) of four counter words and two key words."""
    for _ in range(_ROUNDS):
        high0, low0 = _multiply(counter[0], _MULTIPLIERS[0])
        high1, low1 = _multiply(counter[2], _MULTIPLIERS[1])
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [word + np.uint32(step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def draws(key: jax.Array, first_index: int, count: int) -> jax.Array:
    """`count` 16-bit draws, as uint32, from element `first_index` on. `key` has four words."""
    first, skipped = divmod(first_index, _DRAWS_PER_COUNTER)
    counters = -(-(skipped + count) // _DRAWS_PER_COUNTER)
    if counters > 2**32:
        raise ValueError(f"dropout: in plain JAX a mask must have under 2^35 elements, got {count}")
    start = np.uint32(first & 0xFFFFFFFF)
    low = jax.lax.iota(jnp.uint32, counters) + start
    high = (low < start).astype(jnp.uint32) + np.uint32(first >> 32)
    words = jnp.stack(philox([low, high, key[2], key[3]], [key[0], key[1]]), -1)
    return jnp.stack([words & 0xFFFF, words >> 16], -1).reshape(-1)[skipped : skipped + count]
