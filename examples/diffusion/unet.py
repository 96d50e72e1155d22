"""The UNet of DDPM (Ho et al., 2020) for CIFAR-10, with the attribute names that diffusers uses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from examples.diffusion.plain_block import PlainBlock, PlainNormSiLU
from jax_ops.nnx import GroupNormSiLU, ResBlock, load_torch_state

REPOSITORY = "google/ddpm-cifar10-32"
WIDTHS = 128, 256, 256, 256
SIDE = 32
EPSILON = 1e-6
_LEVEL_WITH_ATTENTION = 1
# diffusers has renamed these since the model was published.
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


class TimeEmbedding(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.linear_1 = nnx.Linear(width, 4 * width, rngs=rngs)
        self.linear_2 = nnx.Linear(4 * width, 4 * width, rngs=rngs)

    def __call__(self, times: jax.Array) -> jax.Array:
        frequencies = np.float32(10000 ** -np.linspace(0, 1, self.linear_1.in_features // 2))
        angles = times[:, None].astype(jnp.float32) * frequencies
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)
        return self.linear_2(nnx.silu(self.linear_1(waves)))


class Attention(nnx.Module):
    """One head, over all the pixels."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.group_norm = nnx.GroupNorm(width, epsilon=EPSILON, rngs=rngs)
        self.to_q, self.to_k, self.to_v = (nnx.Linear(width, width, rngs=rngs) for _ in "qkv")
        self.to_out = nnx.Sequential(nnx.Linear(width, width, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        pixels = self.group_norm(x).reshape(len(x), -1, x.shape[3])
        logits = self.to_q(pixels) @ self.to_k(pixels).mT * x.shape[3] ** -0.5
        return x + self.to_out(nnx.softmax(logits) @ self.to_v(pixels)).reshape(x.shape)


class Downsampler(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(width, width, (3, 3), strides=2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x)


class Upsampler(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(width, width, (3, 3), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x.repeat(2, axis=1).repeat(2, axis=2))


class Stage(nnx.Module):
    """The layers of one level, on the way down or up, or in the middle."""

    def __init__(
        self,
        blocks: Sequence[ResBlock | PlainBlock],
        attentions: int,
        rngs: nnx.Rngs,
        down: bool = False,
        up: bool = False,
    ) -> None:
        width = blocks[0].out_features
        self.resnets = nnx.List(blocks)
        self.attentions = nnx.List(Attention(width, rngs) for _ in range(attentions))
        self.downsamplers = nnx.List([Downsampler(width, rngs)] if down else [])
        self.upsamplers = nnx.List([Upsampler(width, rngs)] if up else [])

    def __call__(self, index: int, x: jax.Array, temb: jax.Array | None) -> jax.Array:
        """One block, and its attention if it has any."""
        x = self.resnets[index](x, temb)
        return self.attentions[index](x) if index < len(self.attentions) else x


class UNet(nnx.Module):
    """Predicts the noise in `(N, H, W, 3)` images, given their `(N,)` times from 0 to 999."""

    def __init__(
        self, widths: Sequence[int] = WIDTHS, *, plain: bool = False, rngs: nnx.Rngs, **options: Any
    ) -> None:
        """`options` go to every `ResBlock`. A `plain` one has only Flax's own layers."""
        block: Callable[[int, int], ResBlock | PlainBlock] = functools.partial(
            PlainBlock if plain else ResBlock,
            epsilon=EPSILON,
            temb_features=4 * widths[0],
            rngs=rngs,
            **options,
        )
        self.time_embedding = TimeEmbedding(widths[0], rngs)
        self.conv_in = nnx.Conv(3, widths[0], (3, 3), rngs=rngs)
        self.down_blocks, self.up_blocks = nnx.List[Stage](), nnx.List[Stage]()
        skips = [widths[0]]
        for level, width in enumerate(widths):
            blocks, down = [block(skips[-1], width), block(width, width)], level + 1 < len(widths)
            attentions = 2 if level == _LEVEL_WITH_ATTENTION else 0
            self.down_blocks.append(Stage(blocks, attentions, rngs, down=down))
            skips += [width] * (3 if down else 2)
        last = widths[-1]
        self.mid_block = Stage([block(last, last), block(last, last)], 1, rngs)
        for level, width in reversed(list(enumerate(widths))):
            blocks = [block(first + skips.pop(), width) for first in (last, width, width)]
            attentions = 3 if level == _LEVEL_WITH_ATTENTION else 0
            self.up_blocks.append(Stage(blocks, attentions, rngs, up=level > 0))
            last = width
        self.conv_norm_out = (
            PlainNormSiLU(last, epsilon=EPSILON, rngs=rngs)
            if plain
            else GroupNormSiLU(last, epsilon=EPSILON)
        )
        self.conv_out = nnx.Conv(last, 3, (3, 3), rngs=rngs)

    def __call__(self, images: jax.Array, times: jax.Array) -> jax.Array:
        temb, skips = self.time_embedding(times), [self.conv_in(images)]
        for stage in self.down_blocks:
            for index in range(2):
                skips.append(stage(index, skips[-1], temb))
            for sampler in stage.downsamplers:
                skips.append(sampler(skips[-1]))
        x = self.mid_block(1, self.mid_block(0, skips[-1], temb), temb)
        for stage in self.up_blocks:
            for index in range(3):
                x = stage(index, jnp.concatenate([x, skips.pop()], axis=3), temb)
            for upsampler in stage.upsamplers:
                x = upsampler(x)
        return self.conv_out(self.conv_norm_out(x))


def with_current_names(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    return {".".join(_OLD_NAMES.get(part, part) for part in name.split(".")): array}


def load(weights: Mapping[str, Any], **options: Any) -> UNet:
    # Only the shapes are made, since every parameter is about to be replaced.
    model = nnx.eval_shape(lambda: UNet(rngs=nnx.Rngs(0), **options))
    load_torch_state(model, weights, transform=with_current_names)
    streams = nnx.state(model, nnx.RngState)
    for number, (_, variable) in enumerate(nnx.to_flat_state(streams)):
        is_key = isinstance(variable, nnx.RngKey)
        variable.set_value(jax.random.key(number) if is_key else jnp.uint32(0))
    return model
