"""What the example needs to know of a model and its data."""

import dataclasses
import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

# The loss of distillation, from the quantised model, the float model and a batch.
Distance = Callable[[Any, Any, np.ndarray], jax.Array]
# From a batch to logits: a model in JAX, or its file in onnxruntime.
Predictor = Callable[[np.ndarray], Any]


class BadData(Exception):
    """Its message names a file or a folder, and what is wrong with it."""


@dataclasses.dataclass(frozen=True)
class Task:
    model: nnx.Module  # From a batch to logits, in evaluation mode.
    source: str  # Says what the data is.
    seen: list[np.ndarray]  # The batches to fit on.
    held_out: list[np.ndarray]
    score: Callable[[Predictor], dict[str, float]]  # On those. The first is the one to draw.
    input_bits: int | None  # The default.
    overrides: dict[str, dict[str, int]]  # For `quantize_model`.
    draw_to_train: Callable[[np.random.Generator], np.ndarray]
    distance: Distance
    learning_rate: float


@nnx.jit
def predict(model: Any, batch: Any) -> Any:
    return model(batch)


def logit_error(logits: np.ndarray, expected: np.ndarray) -> float:
    """The root mean square of the difference, over the deviation of the expected logits."""
    return float(np.sqrt(np.mean((logits - expected) ** 2)) / np.std(expected))


def describe(scores: dict[str, float]) -> str:
    return "  ".join(f"{measure}: {value:#.4g}" for measure, value in scores.items())


def external(name: str) -> pathlib.Path | None:
    """A folder in the one that `JAX_OPS_DATA` names, if it is there."""
    root = os.environ.get("JAX_OPS_DATA")
    return pathlib.Path(root, name) if root and pathlib.Path(root, name).is_dir() else None


def in_batches(samples: np.ndarray, size: int) -> list[np.ndarray]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]
