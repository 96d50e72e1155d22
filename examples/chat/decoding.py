"""Generates tokens with SmolLM2 and a key-value cache. The model may be an integer one."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from examples.pretrained.smollm_model import HEAD_WIDTH, SHARED_HEADS, Attention, SmolLm

# One block's keys as `(SHARED_HEADS, HEAD_WIDTH, tokens)`, and its values with the last two axes
# swapped. XLA multiplies them fastest like that.
Memory = tuple[jax.Array, jax.Array]


def _attend(layer: Attention, x: jax.Array, memory: Memory, start: Any) -> tuple[jax.Array, Memory]:
    count = x.shape[1]
    positions = start + jnp.arange(count)
    query, key, value = layer.project(x, positions.astype(np.float32))
    keys = jax.lax.dynamic_update_slice_in_dim(memory[0], key[0].transpose(1, 2, 0), start, 2)
    values = jax.lax.dynamic_update_slice_in_dim(memory[1], value[0].swapaxes(0, 1), start, 1)
    query = query.reshape(count, SHARED_HEADS, -1, HEAD_WIDTH) * HEAD_WIDTH**-0.5
    scores = jnp.einsum("thgd,hds->htgs", query, keys)
    is_visible = jnp.arange(keys.shape[2])[None] <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(is_visible[None, :, None], scores, -jnp.inf))
    mixed = jnp.einsum("htgs,hsd->thgd", weights, values)
    return layer.o_proj(mixed.reshape(x.shape)), (keys, values)


def next_logits(
    model: SmolLm, tokens: jax.Array, cache: list[Memory], start: Any
) -> tuple[jax.Array, list[Memory]]:
    """For the token after these, which follow the `start` tokens that the cache holds."""
    x, updated = model.embed_tokens(tokens[None]), []
    for block, memory in zip(model.layers, cache, strict=True):
        change, memory = _attend(block.self_attn, block.input_layernorm(x), memory, start)
        x += change
        x += block.mlp(block.post_attention_layernorm(x))
        updated.append(memory)
    return model.embed_tokens.attend(model.norm(x[0, -1])), updated


def empty_cache(model: SmolLm, length: int) -> list[Memory]:
    keys, values = (SHARED_HEADS, HEAD_WIDTH, length), (SHARED_HEADS, length, HEAD_WIDTH)
    return [(jnp.zeros(keys), jnp.zeros(values)) for _ in model.layers]


class Decoder:
    """Compiles for one length of prompt, and always takes the likeliest token."""

    def __init__(self, model: SmolLm, prompt_length: int, most_tokens: int) -> None:
        # `nnx.jit` would walk the modules for each token, which takes longer than the token.
        self._arrays, structure = jax.tree.flatten(model)
        self._empty_cache = functools.partial(empty_cache, model, prompt_length + most_tokens)
        self._most_tokens = most_tokens

        @functools.partial(jax.jit, donate_argnames="cache")
        def step(arrays: Any, tokens: jax.Array, cache: Any, start: Any) -> Any:
            logits, cache = next_logits(jax.tree.unflatten(structure, arrays), tokens, cache, start)
            return logits.argmax(keepdims=True), cache

        self._read_prompt, self._step = (
            step.lower(self._arrays, np.zeros(count, np.int32), self._empty_cache(), 0).compile()
            for count in (prompt_length, 1)
        )

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        tokens = np.array(prompt, np.int32)
        token, cache = self._read_prompt(self._arrays, tokens, self._empty_cache(), 0)
        for position in range(len(prompt), len(prompt) + self._most_tokens - 1):
            # The next token is under way while the caller shows this one.
            previous, (token, cache) = token, self._step(self._arrays, token, cache, position)
            yield previous.item()
        yield token.item()
