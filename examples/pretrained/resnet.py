"""timm's ResNet-18, scored by its classes on photographs."""

import argparse
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from huggingface_hub import hf_hub_download

from examples.pretrained import images
from examples.pretrained.resnet_model import ResNet18
from examples.pretrained.task import Predictor, Task, in_batches, logit_error, predict
from jax_ops.nnx import fold_batch_norm, load_torch_state

REPOSITORIES = {"resnet18": "timm/resnet18.tv_in1k", "resnet18-a1": "timm/resnet18.a1_in1k"}
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
BATCH_SIZE, TRAINING_SIZE = 8, 160


def normalised(pixels: np.ndarray) -> np.ndarray:
    return (pixels.astype(np.float32) / 255 - MEAN) / DEVIATION


def distance(student: ResNet18, teacher: ResNet18, batch: Any) -> jax.Array:
    """Of the logits, and of those at each place in the image, which teach far more in a step."""
    found, wanted = student.features(batch), teacher.features(batch)
    of_image = student.fc(found.mean((1, 2))) - teacher.fc(wanted.mean((1, 2)))
    of_places = (found - wanted) @ teacher.fc.kernel[...]
    return (of_image**2).mean() + 0.3 * (of_places**2).mean()


def task(name: str, options: argparse.Namespace) -> Task:
    photographs = images.load(options.images, *((32, 32) if options.small else (256, 400)))
    seen = in_batches(normalised(photographs.seen), BATCH_SIZE)
    held_out = in_batches(normalised(photographs.held_out), BATCH_SIZE)

    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    weights = hf_hub_download(REPOSITORIES[name], "model.safetensors")
    load_torch_state(model, safetensors.numpy.load_file(weights))
    model.eval()
    model = fold_batch_norm(model, seen[0][:1])
    expected = np.concatenate([predict(model, batch) for batch in held_out])

    def score(other: Predictor) -> dict[str, float]:
        logits = np.concatenate([other(batch) for batch in held_out])
        scores = {"agreement, %": 100 * np.mean(logits.argmax(1) == expected.argmax(1))}
        if photographs.labels is not None:
            scores["top-1, %"] = 100 * np.mean(logits.argmax(1) == photographs.labels)
        return scores | {"logit error": logit_error(logits, expected)}

    def draw_to_train(rng: np.random.Generator) -> np.ndarray:
        """Smaller parts of the photographs, which are quicker, and new to the fitted model."""
        parts = []
        for image in rng.choice(photographs.seen, BATCH_SIZE):
            top, left = rng.integers(images.SIZE - TRAINING_SIZE + 1, size=2)
            part = image[top : top + TRAINING_SIZE, left : left + TRAINING_SIZE]
            parts.append(part[:, :: rng.choice([1, -1])])
        return normalised(np.stack(parts))

    # The first and the last layer are small, and suffer most.
    ends = {"weight_bits": 8} | ({} if options.input_bits == 0 else {"input_bits": 8})
    return Task(
        model,
        f"{len(photographs.seen)} + {len(photographs.held_out)} {photographs.source}",
        seen,
        held_out,
        score,
        input_bits=8,
        overrides={"conv1": ends, "fc": ends},
        draw_to_train=draw_to_train,
        distance=distance,
        learning_rate=1e-4,
    )
