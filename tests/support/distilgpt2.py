"""distilgpt2 in NNX: a language model that is built quite unlike the example's."""

import jax
import jax.numpy as jnp
import safetensors.numpy
from flax import nnx

from jax_ops.nnx import load_torch_state
from tests.support.outside import published

REPOSITORY = "distilbert/distilgpt2"
WIDTH, HEADS, BLOCKS, TOKENS, POSITIONS = 768, 12, 6, 50257, 1024


class Attention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.c_attn = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.c_proj = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        parts = jnp.split(self.c_attn(x), 3, -1)
        query, key, value = (part.reshape(*x.shape[:2], HEADS, WIDTH // HEADS) for part in parts)
        return self.c_proj(
            jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape)
        )


class Mlp(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.c_fc = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.c_proj = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(nnx.gelu(self.c_fc(x)))


def norm(rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1, self.attn, self.ln_2, self.mlp = (
            norm(rngs),
            Attention(rngs),
            norm(rngs),
            Mlp(rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt2(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(TOKENS, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.h = nnx.Sequential(*(Block(rngs) for _ in range(BLOCKS)))
        self.ln_f = norm(rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        return self.wte.attend(self.ln_f(self.h(x)))


def as_torch_layers(name: str, array: jax.Array) -> dict[str, jax.Array]:
    """GPT-2 stores its causal masks, and its kernels the other way round than torch's Linear."""
    if name.endswith(".attn.bias"):
        return {}
    return {name: array.T if ".c_" in name else array}


def load():
    model = nnx.eval_shape(lambda: Gpt2(nnx.Rngs(0)))
    state = safetensors.numpy.load_file(published(REPOSITORY, "model.safetensors"))
    load_torch_state(model, state, "transformer", transform=as_torch_layers)
    return model
