"""A training step of the DDPM UNet for CIFAR-10, beside diffusers' with the same random weights."""

import functools
import importlib.util
from typing import Any

import jax.numpy as jnp

from benchmarks.harness import peers
from benchmarks.harness.workload import Missing, Peers, Role, Workload, normal
from benchmarks.ops import _steps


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


def workload(dtype: str, batch: int) -> Workload:
    from flax import nnx  # Here, so that the other workloads run without it.

    from examples.diffusion import unet
    from jax_ops.nnx import fuse, load_torch_state

    x = normal(0, (batch, unet.SIDE, unet.SIDE, 3), "float32")
    inputs = x, jnp.arange(batch) * 999 // batch
    model, plain = unet.UNet(dtype=dtype, rngs=nnx.Rngs(0)), unet.UNet(plain=True, rngs=nnx.Rngs(0))
    nnx.update(plain, nnx.state(model, nnx.Param))

    def in_diffusers(diffusers: Any) -> Peers:
        if dtype != "float32":
            return [Missing("diffusers", "its UNet is compared in float32 only")]
        theirs = diffusers_unet(diffusers, unet.WIDTHS)
        for own in (model, plain):
            load_torch_state(own, theirs.state_dict())
        return _steps.in_torch(theirs, inputs, lambda model, *inputs: model(*inputs).sample)

    contestants = [
        *_steps.fused_and_plain(model, inputs),
        _steps.in_nnx("plain Flax, fused", Role.VARIANT, plain, inputs, fuse(_steps.call)),
    ]
    about = f"the DDPM UNet on `ResBlock`, a training step, on {batch} images"
    return Workload(
        about, contestants, x.nbytes, peers=lambda: peers.using("diffusers", in_diffusers)
    )


FUSED = {"ddpm": functools.partial(workload, batch=8)} if importlib.util.find_spec("flax") else {}
