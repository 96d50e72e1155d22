"""distilgpt2, and the prose of Python's own reference manual."""

import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from examples.pretrained.task import Predictor, Task
from jax_ops.nnx import load_torch_state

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


def as_torch_layers(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """GPT-2 stores its causal masks, and its kernels the other way round than torch's Linear."""
    if name.endswith(".attn.bias"):
        return {}
    return {name: array.T if ".c_" in name else array}


@jax.jit
def surprise(logits: jax.Array, tokens: np.ndarray) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def divergence(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(targets)).mean()


def task(small: bool) -> Task:
    model = nnx.eval_shape(lambda: Gpt2(nnx.Rngs(0)))
    state = safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    load_torch_state(model, state, "transformer", transform=as_torch_layers)
    model.eval()

    # Topics repeat each other's paragraphs, and none may be both seen and held out.
    text = "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
    prose = "\n".join(paragraph for paragraph in paragraphs if len(paragraph) > 200)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    tokens, length = np.array(tokenizer.encode(prose).ids, np.int32), 32 if small else 128
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    seen, unseen = np.split(rows, [len(rows) * 3 // 4])
    count = 2 if small else 12
    held_out = np.split(np.random.default_rng(1).permutation(unseen)[: 2 * count], count)

    def perplexity(other: Predictor) -> float:
        return float(np.exp(np.mean([surprise(other(batch), batch) for batch in held_out])))

    return Task(
        model,
        lambda rng: rng.choice(seen, 2),
        lambda rng: rng.choice(seen, 2),
        held_out,
        "perplexity",
        perplexity,
        at_8_bits={"input_bits": 8},
        at_few_bits={},
        tries_8_bits=False,
        distance=divergence,
        learning_rate=5e-5,
        steps=40,
    )
