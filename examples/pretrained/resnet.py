"""timm's ResNet-18, and crops of the photographs that come with scikit-image and scikit-learn."""

import numpy as np
import safetensors.numpy
import skimage.data
import sklearn.datasets
from flax import nnx
from huggingface_hub import hf_hub_download
from PIL import Image

from examples.pretrained.resnet_model import ResNet18
from examples.pretrained.task import Predictor, Task, logit_error, predict
from jax_ops.nnx import fold_batch_norm, load_torch_state

REPOSITORY = "timm/resnet18.a1_in1k"
SIZE = 224  # As the model was trained.
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def crops(
    photographs: list[np.ndarray], rng: np.random.Generator, count: int, size: int
) -> np.ndarray:
    images = []
    for index in rng.integers(len(photographs), size=count):
        picture = Image.fromarray(photographs[index]).convert("RGB")
        side = min(picture.size) * rng.uniform(0.3, 1)
        left, top = (rng.uniform(0, extent - side) for extent in picture.size)
        crop = np.asarray(picture.resize((size, size), box=(left, top, left + side, top + side)))
        images.append(crop[:, :: rng.choice([1, -1])])
    return (np.stack(images).astype(np.float32) / 255 - MEAN) / DEVIATION


def task(small: bool) -> Task:
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    state = safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    load_torch_state(model, state)
    model.eval()

    china, flower = sklearn.datasets.load_sample_images().images
    names = "astronaut", "coffee", "immunohistochemistry", "camera", "coins", "grass", "brick"
    seen = [china, *(getattr(skimage.data, name)() for name in names)]
    unseen = [
        flower,
        skimage.data.chelsea(),
        skimage.data.rocket(),
        skimage.data.stereo_motorcycle()[0],
    ]
    rng = np.random.default_rng(1)
    held_out = [crops(unseen, rng, 8, SIZE) for _ in range(2 if small else 8)]
    model = fold_batch_norm(model, held_out[0])
    expected = np.concatenate([predict(model, batch) for batch in held_out])

    def score(other: Predictor) -> float:
        return logit_error(np.concatenate([other(batch) for batch in held_out]), expected)

    # The first and the last layer are small, and suffer most.
    ends = {"conv1": {"weight_bits": 8}, "fc": {"weight_bits": 8}}
    return Task(
        model,
        lambda rng: crops(seen, rng, 8, SIZE),
        lambda rng: crops(seen, rng, 8, SIZE // 2),  # Four times as many steps in the same time.
        held_out,
        "logit error",
        score,
        at_8_bits={"input_bits": 8},
        at_few_bits={"input_bits": 8, "overrides": ends},
        tries_8_bits=True,
        distance=lambda logits, targets: ((logits - targets) ** 2).mean(),
        learning_rate=5e-5,
        steps=100,
    )
