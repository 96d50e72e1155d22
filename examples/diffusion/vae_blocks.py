"""Takes a training step through the first four residual blocks of Stable Diffusion's VAE.

Their weights load by diffusers' names, into jax_ops' blocks and into plain Flax ones.
"""

import itertools
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

from examples import stereo
from examples.diffusion.plain_block import PlainBlock
from jax_ops.nnx import ResBlock, load_torch_state

NAMES = [f"encoder.down_blocks.{stage}.resnets.{index}" for stage in (0, 1) for index in (0, 1)]
WIDTHS = list(itertools.pairwise([128, 128, 128, 256, 256]))


def random_weights() -> dict[str, np.ndarray]:
    """Named and laid out as in diffusers."""
    rng, shapes = np.random.default_rng(0), {"encoder.conv_in": (128, 3, 3, 3)}
    for name, (first, last) in zip(NAMES, WIDTHS, strict=True):
        layers: dict[str, Any] = {"norm1": (first,), "conv1": (last, first, 3, 3)}
        layers |= {"norm2": (last,), "conv2": (last, last, 3, 3)}
        layers |= {"conv_shortcut": (last, first, 1, 1)} if first != last else {}
        shapes |= {f"{name}.{layer}": shape for layer, shape in layers.items()}
    return {
        f"{layer}.{name}": rng.standard_normal(own, np.float32) / np.prod(own[1:]) ** 0.5
        for layer, shape in shapes.items()
        for name, own in (("weight", shape), ("bias", shape[:1]))
    }


def load(block: Any, weights: Mapping[str, np.ndarray]) -> nnx.Module:
    rngs = nnx.Rngs(0)
    layers = [nnx.Conv(3, 128, (3, 3), rngs=rngs)]
    layers += [block(*widths, epsilon=1e-6, rngs=rngs) for widths in WIDTHS]
    for layer, name in zip(layers, ["encoder.conv_in", *NAMES], strict=True):
        load_torch_state(layer, weights, prefix=name)
    return nnx.Sequential(*layers)


def measure(title: str, model: nnx.Module, image: jax.Array) -> tuple[float, float]:
    """The seconds and the megabytes of temporaries of a step of gradient descent."""
    graph, params = nnx.split(model)

    def step(params: Any, image: jax.Array) -> tuple[jax.Array, Any]:
        def loss(params: Any) -> jax.Array:
            return jnp.mean((nnx.merge(graph, params)(image)[..., :3] - image) ** 2)  # type: ignore[operator]

        value, gradients = jax.value_and_grad(loss)(params)
        return value, jax.tree.map(lambda p, g: p - 1e-6 * g, params, gradients)

    compiled, times, losses = jax.jit(step).lower(params, image).compile(), [], []
    for _ in trange(4, desc=title, leave=False):
        start = time.perf_counter()
        value, params = jax.block_until_ready(compiled(params, image))
        times.append(time.perf_counter() - start)
        losses.append(float(value))
    seconds, memory = float(np.median(times[1:])), compiled.memory_analysis()
    megabytes = memory.temp_size_in_bytes / 1e6 if memory else np.nan
    print(
        f"{title:10} {seconds:5.2f} s {megabytes:6.0f} MB, loss {losses[0]:.5g} -> {losses[-1]:.5g}"
    )
    return seconds, megabytes


def load_both(weights: Mapping[str, np.ndarray]) -> dict[str, nnx.Module]:
    return {"jax_ops": load(ResBlock, weights), "plain Flax": load(PlainBlock, weights)}


def compare(models: dict[str, nnx.Module], size: int) -> Figure:
    image = jax.image.resize(stereo.photographs()[:1] * 2 - 1, (1, size, size, 3), "linear")
    results = [measure(title, model, image) for title, model in models.items()]

    figure = Figure((7, 3.5), layout="constrained")
    labels = "seconds", "temporary memory, MB"
    for axes, values, label in zip(
        figure.subplots(1, 2), np.transpose(results), labels, strict=True
    ):
        axes.bar_label(axes.bar(list(models), values, color=["C0", "grey"]), fmt="%.3g")
        axes.set(ylabel=label, ylim=(0, 1.1 * max(values)))
    figure.suptitle(f"A training step through four blocks at {size}x{size}")
    return figure
