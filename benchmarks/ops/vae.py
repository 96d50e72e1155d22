"""The decoder of Stable Diffusion's VAE through the fuse pass, with its published weights."""

import functools
import importlib.util
from typing import Any

import jax
import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.workload import Peers, Workload
from benchmarks.ops import _steps


def workload(dtype: str, side: int, trains: bool) -> Workload:
    import huggingface_hub  # Here, so that the other workloads run without these.
    import safetensors.numpy
    from flax import nnx

    from examples import stereo
    from examples.diffusion import vae
    from jax_ops.nnx import fuse

    path = huggingface_hub.hf_hub_download(vae.REPOSITORY, "diffusion_pytorch_model.safetensors")
    model = vae.load(safetensors.numpy.load_file(path))
    image = jax.image.resize(stereo.photographs()[:1] * 2 - 1, (1, side, side, 3), "linear")
    latents = nnx.jit(fuse(vae.Autoencoder.encode))(model, image)
    inputs = [np.asarray(model.post_quant_conv(latents), dtype)]

    def in_diffusers(diffusers: Any) -> Peers:
        theirs = diffusers.AutoencoderKL.from_pretrained(vae.REPOSITORY, low_cpu_mem_usage=False)
        return _steps.in_torch(theirs.decoder, inputs, trains=trains)

    about = f"sd-vae-ft-mse's decoder, {'a training step' if trains else 'inference'}"
    return Workload(
        f"{about}, on a photograph of {side}x{side}",
        _steps.fused_and_plain(model.decoder, inputs, trains=trains),
        image.nbytes,
        peers=lambda: peers.using("diffusers", in_diffusers),
    )


_WORKLOADS = {
    "vae-inference": functools.partial(workload, side=256, trains=False),
    "vae-step": functools.partial(workload, side=128, trains=True),
}
_HAS_ITS_PACKAGES = all(map(importlib.util.find_spec, ("flax", "huggingface_hub", "skimage")))
FUSED = _WORKLOADS if _HAS_ITS_PACKAGES else {}
