"""SmolLM2-135M in NNX. Its attributes have the names of the published state dict."""

import jax
import jax.numpy as jnp
from flax import nnx

TOKENS, WIDTH, INNER_WIDTH, BLOCKS = 49152, 576, 1536, 30
HEAD_WIDTH, SHARED_HEADS = 64, 3
LONGEST_WAVE = 1e5


def linear(first: int, last: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(first, last, use_bias=False, rngs=rngs)


def norm(rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs)


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Turns each pair of a head's features by an angle that grows with the token's position."""
    rates = LONGEST_WAVE ** -(jnp.arange(0, HEAD_WIDTH, 2, dtype=jnp.float32) / HEAD_WIDTH)
    angles = (positions[:, None] * rates[None])[None, :, None]
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.q_proj, self.o_proj = linear(WIDTH, WIDTH, rngs), linear(WIDTH, WIDTH, rngs)
        self.k_proj = linear(WIDTH, SHARED_HEADS * HEAD_WIDTH, rngs)
        self.v_proj = linear(WIDTH, SHARED_HEADS * HEAD_WIDTH, rngs)

    def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        """The queries, keys and values, as `(batch, tokens, heads, HEAD_WIDTH)`."""

        def heads(layer: nnx.Linear) -> jax.Array:
            return layer(x).reshape(*x.shape[:2], layer.out_features // HEAD_WIDTH, HEAD_WIDTH)

        query, key = (rotate(heads(layer), positions) for layer in (self.q_proj, self.k_proj))
        return query, key, heads(self.v_proj)

    def __call__(self, x: jax.Array) -> jax.Array:
        positions = jnp.arange(x.shape[1], dtype=jnp.float32)
        mixed = jax.nn.dot_product_attention(*self.project(x, positions), is_causal=True)
        return self.o_proj(mixed.reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.gate_proj = linear(WIDTH, INNER_WIDTH, rngs)
        self.up_proj = linear(WIDTH, INNER_WIDTH, rngs)
        self.down_proj = linear(INNER_WIDTH, WIDTH, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.self_attn = norm(rngs), Attention(rngs)
        self.post_attention_layernorm, self.mlp = norm(rngs), Mlp(rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class SmolLm(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed_tokens = nnx.Embed(TOKENS, WIDTH, rngs=rngs)
        self.layers = nnx.List([Block(rngs) for _ in range(BLOCKS)])
        self.norm = norm(rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed_tokens(tokens)
        for block in self.layers:
            x = block(x)
        return self.embed_tokens.attend(self.norm(x))
