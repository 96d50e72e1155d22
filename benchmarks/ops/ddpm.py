"""A training step of the DDPM UNet for CIFAR-10, beside diffusers' with the same random weights."""

import copy
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.workload import (
    Contestant,
    Missing,
    Peers,
    Role,
    Workload,
    gradient_norm,
    normal,
)


def diffusers_unet(diffusers: Any, widths: tuple[int, ...]) -> Any:
    """With the configuration of google/ddpm-cifar10-32, but for the widths."""
    down = ["AttnDownBlock2D" if level == 1 else "DownBlock2D" for level in range(len(widths))]
    return diffusers.UNet2DModel(
        block_out_channels=widths,
        down_block_types=down,
        up_block_types=[name.replace("Down", "Up") for name in reversed(down)],
        attention_head_dim=None,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
        norm_eps=1e-6,
    )


def _in_diffusers(
    diffusers: Any, models: Any, widths: Any, x: Any, times: Any, noise: Any
) -> Peers:
    """Gives `models` the weights of diffusers'."""
    from jax_ops.nnx import load_torch_state

    torch, theirs = peers.load("torch"), diffusers_unet(diffusers, widths)
    for model in models:
        load_torch_state(model, theirs.state_dict())

    def forward(model: Any, x: Any, times: Any, _: Any) -> Any:
        return model(x, times).sample

    def step(model: Any, *inputs: Any) -> tuple[np.ndarray, np.ndarray]:
        y = forward(model, *inputs)
        loss = torch.nn.functional.mse_loss(y, inputs[-1])
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        norm = torch.nn.utils.get_total_norm(gradients)
        return np.moveaxis(peers.to_numpy(y), 1, -1), peers.to_numpy(norm)

    def contestant(last: bool) -> Contestant:
        layout = torch.channels_last if last else torch.contiguous_format
        model = copy.deepcopy(theirs).to(peers.device(), memory_format=layout)
        arguments = model, peers.images(x, last), peers.tensor(times), peers.images(noise, last)
        name = f"torch, {'channels last' if last else 'NCHW'}"
        return Contestant(name, Role.PEER, arguments, torch.no_grad()(forward), step, jit=False)

    return [contestant(False), contestant(True)]


def workload(dtype: str, batch: int) -> Workload:
    from flax import nnx  # Here, so that the other workloads run without it.

    from examples.diffusion import unet

    x, noise = (normal(seed, (batch, unet.SIDE, unet.SIDE, 3), "float32") for seed in (0, 1))
    times = jnp.arange(batch) * 999 // batch
    models = [
        unet.UNet(dtype=dtype, implementation=choice, rngs=nnx.Rngs(0))
        for choice in ("auto", "xla")
    ]

    def others() -> Peers:
        if dtype != "float32":
            return [Missing("diffusers", "its UNet is compared in float32 only")]
        arguments = models, unet.WIDTHS, x, times, noise
        return peers.using("diffusers", lambda diffusers: _in_diffusers(diffusers, *arguments))

    def forward(model: Any, x: jax.Array, times: jax.Array, _: Any) -> jax.Array:
        return model(x, times)

    def step(model: Any, *inputs: Any) -> Any:
        def loss(model: Any) -> tuple[jax.Array, jax.Array]:
            y = forward(model, *inputs)
            return jnp.mean((y - inputs[-1]) ** 2), y

        gradients, y = nnx.grad(loss, has_aux=True)(model)
        return y, gradient_norm(gradients)

    ours = Contestant("jax_ops", Role.OURS, (models[0], x, times, noise), forward, step)
    twin = Contestant(
        'implementation="xla"', Role.TWIN, (models[1], x, times, noise), forward, step
    )
    return Workload(f"the DDPM UNet on {batch} images", [ours, twin], x.nbytes, peers=others)


_HAS_FLAX = importlib.util.find_spec("flax") is not None
STANDARD = {"ddpm": lambda dtype: workload(dtype, 8)} if _HAS_FLAX else {}
NEIGHBOURS = {
    f"ddpm-{batch}": lambda dtype, batch=batch: workload(dtype, batch)
    for batch in ((4, 12) if _HAS_FLAX else ())
}
