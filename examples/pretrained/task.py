"""What the example needs to know of a model and its data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

# The loss of distillation, from the logits of the quantised and the float model.
Distance = Callable[[jax.Array, jax.Array], jax.Array]
# From a batch to logits: a model in JAX, or its file in onnxruntime.
Predictor = Callable[[np.ndarray], Any]


@dataclasses.dataclass(frozen=True)
class Task:
    model: nnx.Module  # From a batch to logits, in evaluation mode.
    draw_to_calibrate: Callable[[np.random.Generator], np.ndarray]
    draw_to_train: Callable[[np.random.Generator], np.ndarray]
    held_out: list[np.ndarray]
    measure: str  # The name of the score, which is better when it is lower.
    score: Callable[[Predictor], float]
    # The keywords of `quantize_model` at 8 bits, and for fewer bits, but for `weight_bits`.
    at_8_bits: dict[str, Any]
    at_few_bits: dict[str, Any]
    tries_8_bits: bool  # Whether a quick try deploys the model at 8 bits, or that with fewer.
    distance: Distance
    learning_rate: float
    steps: int  # Of fine-tuning.


@nnx.jit
def predict(model: Any, batch: Any) -> Any:
    return model(batch)


def logit_error(logits: np.ndarray, expected: np.ndarray) -> float:
    """The root mean square of the difference, over the deviation of the expected logits."""
    return float(np.sqrt(np.mean((logits - expected) ** 2)) / np.std(expected))
