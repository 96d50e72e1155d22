"""Sampling from a denoising model, and training it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage.data
import skimage.transform
from flax import nnx
from jax.typing import ArrayLike
from tqdm import tqdm, trange

from examples.diffusion.unet import SIDE, UNet

TIMES = 1000
# The share of a noised image's variance that is signal, at each time.
SIGNAL = np.cumprod(1 - np.linspace(1e-4, 0.02, TIMES)).astype(np.float32)


@nnx.jit
def _denoise(model: UNet, x: jax.Array, time: ArrayLike, next_signal: ArrayLike) -> jax.Array:
    signal = jnp.asarray(SIGNAL)[time]
    noise = model(x, jnp.full(len(x), time))
    image = jnp.clip((x - jnp.sqrt(1 - signal) * noise) / jnp.sqrt(signal), -1, 1)
    noise = (x - jnp.sqrt(signal) * image) / jnp.sqrt(1 - signal)
    return jnp.sqrt(next_signal) * image + jnp.sqrt(1 - next_signal) * noise


def sample(model: UNet, count: int, steps: int) -> np.ndarray:
    """Images from -1 to 1, by DDIM (Song et al., 2021), whose times lie closer towards the end."""
    model.eval()
    times = np.unique(np.int32(np.linspace(0.9, 0, steps) ** 2 * TIMES))[::-1]
    next_signals = np.append(SIGNAL[times[1:]], np.float32(1))
    x = jax.random.normal(jax.random.key(0), (count, SIDE, SIDE, 3))
    for time, signal in zip(tqdm(times, "Sampling", leave=False), next_signals, strict=True):
        x = _denoise(model, x, time, signal).block_until_ready()
    return np.asarray(x)


def _noised_crops(rng: np.random.Generator, photograph: np.ndarray, count: int) -> list[np.ndarray]:
    """Noised images, their times and their noise."""
    corners = rng.integers(np.subtract(photograph.shape[:2], SIDE), size=(count, 2))
    crops = np.stack([photograph[top : top + SIDE, left : left + SIDE] for top, left in corners])
    times, noise = rng.integers(TIMES, size=count), rng.standard_normal(crops.shape, np.float32)
    signal = SIGNAL[times, None, None, None]
    return [np.sqrt(signal) * crops + np.sqrt(1 - signal) * noise, times.astype(np.int32), noise]


def _loss(model: UNet, images: Any, times: Any, noise: Any) -> jax.Array:
    return jnp.mean((model(images, times) - noise) ** 2)


@nnx.jit(donate_argnums=(0, 1))
def _train_step(model: UNet, optimizer: nnx.Optimizer, *batch: Any) -> jax.Array:
    loss, gradients = nnx.value_and_grad(_loss)(model, *batch)
    optimizer.update(model, gradients)
    return loss


def fine_tune(model: UNet, steps: int, batch_size: int) -> tuple[float, float]:
    """On crops of a cat. Returns the loss on crops that it does not train on, before and after."""
    photograph = skimage.transform.rescale(skimage.data.chelsea(), 1 / 3, channel_axis=2)
    seen, unseen = np.array_split(np.float32(photograph * 2 - 1), [100], axis=1)
    rng = np.random.default_rng(0)
    held_out = [_noised_crops(rng, unseen, batch_size) for _ in range(4)]
    evaluate = nnx.jit(_loss)

    def held_out_loss() -> float:
        model.eval()
        return float(np.mean([evaluate(model, *batch) for batch in held_out]))

    before = held_out_loss()
    optimizer = nnx.Optimizer(model, optax.adam(1e-5), wrt=nnx.Param)
    model.train()
    for _ in (progress := trange(steps, desc="Fine-tuning", leave=False)):
        loss = _train_step(model, optimizer, *_noised_crops(rng, seen, batch_size))
        progress.set_postfix(loss=float(loss))
    return before, held_out_loss()
