"""SmolLM2-135M, scored by its perplexity."""

import argparse
import functools
import pathlib
from typing import Any

import jax
import numpy as np
import optax
import safetensors.numpy
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from examples.pretrained import texts
from examples.pretrained.smollm_model import SmolLm
from examples.pretrained.task import Predictor, Task, in_batches
from jax_ops.nnx import load_torch_state

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 2


@jax.jit
def surprise(logits: jax.Array, tokens: np.ndarray) -> jax.Array:
    """For each row."""
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean(1)


def perplexity(model: Predictor, batches: list[np.ndarray]) -> float:
    return float(np.exp(np.concatenate([surprise(model(x), x) for x in batches]).mean()))


def divergence(student: SmolLm, teacher: SmolLm, tokens: Any) -> jax.Array:
    found, wanted = jax.nn.log_softmax(student(tokens)), jax.nn.softmax(teacher(tokens))
    return optax.kl_divergence(found, wanted).mean()


@functools.cache
def load_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def load_model() -> SmolLm:
    model = nnx.eval_shape(lambda: SmolLm(nnx.Rngs(0)))
    weights = hf_hub_download(REPOSITORY, "model.safetensors")
    load_torch_state(model, safetensors.numpy.load_file(weights), "model")
    return model


def load_rows(file: pathlib.Path | None, small: bool) -> texts.Rows:
    sizes = (128, 8, 8) if small else (256, 32, 8)
    return texts.load(file, lambda text: load_tokenizer().encode(text).ids, *sizes)


def task(name: str, options: argparse.Namespace) -> Task:
    rows = load_rows(options.text, options.small)
    held_out = in_batches(rows.held_out, BATCH_SIZE)
    return Task(
        load_model(),
        f"{rows.seen.size:,} + {rows.held_out.size:,} tokens of {rows.source}",
        in_batches(rows.seen, BATCH_SIZE),
        held_out,
        lambda other: {"perplexity": perplexity(other, held_out)},
        input_bits=None,
        overrides={"embed_tokens": {"weight_bits": options.embedding_bits}},
        draw_to_train=lambda rng: rng.choice(rows.seen, BATCH_SIZE),
        distance=divergence,
        learning_rate=5e-5,
    )
