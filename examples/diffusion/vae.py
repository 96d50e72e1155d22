"""Stable Diffusion's VAE in Flax's own layers, with the attribute names that diffusers uses."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from examples.diffusion.plain_block import PlainBlock, PlainNormSiLU
from examples.diffusion.unet import EPSILON, Stage, with_current_names
from jax_ops.nnx import load_torch_state

REPOSITORY = "stabilityai/sd-vae-ft-mse"
WIDTHS = 128, 256, 512, 512
LATENTS = 4


class Half(nnx.Module):
    """The encoder, or the decoder."""

    def __init__(self, widths: Sequence[int], decodes: bool, rngs: nnx.Rngs) -> None:
        def stage(
            first: int, last: int, count: int, attentions: int = 0, **sampling: bool
        ) -> Stage:
            inputs = [first, *[last] * (count - 1)]
            blocks = [PlainBlock(width, last, epsilon=EPSILON, rngs=rngs) for width in inputs]
            return Stage(blocks, attentions, rngs, **sampling)

        self.decodes = decodes
        self.mid_block = stage(widths[-1], widths[-1], 2, attentions=1)
        widths = widths[::-1] if decodes else widths
        self.conv_in = nnx.Conv(LATENTS if decodes else 3, widths[0], (3, 3), rngs=rngs)
        self.down_blocks, self.up_blocks = nnx.List[Stage](), nnx.List[Stage]()
        for level, pair in enumerate(itertools.pairwise([widths[0], *widths])):
            resamples = level + 1 < len(widths)
            if decodes:
                self.up_blocks.append(stage(*pair, 3, up=resamples))
            else:
                self.down_blocks.append(stage(*pair, 2, down=resamples))
        self.conv_norm_out = PlainNormSiLU(widths[-1], epsilon=EPSILON, rngs=rngs)
        self.conv_out = nnx.Conv(widths[-1], 3 if decodes else 2 * LATENTS, (3, 3), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.conv_in(x)
        for stage in (*self.down_blocks, self.mid_block, *self.up_blocks):
            for index in range(len(stage.resnets)):
                x = stage(index, x, None)
            for sampler in (*stage.downsamplers, *stage.upsamplers):
                x = sampler(x)
        return self.conv_out(self.conv_norm_out(x))


class Autoencoder(nnx.Module):
    def __init__(self, widths: Sequence[int] = WIDTHS, *, rngs: nnx.Rngs) -> None:
        self.encoder, self.decoder = Half(widths, False, rngs), Half(widths, True, rngs)
        self.quant_conv = nnx.Conv(2 * LATENTS, 2 * LATENTS, (1, 1), rngs=rngs)
        self.post_quant_conv = nnx.Conv(LATENTS, LATENTS, (1, 1), rngs=rngs)

    def encode(self, images: jax.Array) -> jax.Array:
        """The mean of the latents, for `(N, H, W, 3)` images from -1 to 1."""
        return self.quant_conv(self.encoder(images))[..., :LATENTS]

    def decode(self, latents: jax.Array) -> jax.Array:
        return self.decoder(self.post_quant_conv(latents))


def load(weights: Mapping[str, Any], widths: Sequence[int] = WIDTHS) -> Autoencoder:
    # Only the shapes are made, since every parameter is about to be replaced.
    model = nnx.eval_shape(lambda: Autoencoder(widths, rngs=nnx.Rngs(0)))
    load_torch_state(model, weights, transform=with_current_names)
    return model
