"""Training steps through residual blocks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_ops
from benchmarks.harness import peers
from benchmarks.harness.results import Work
from benchmarks.harness.workload import (
    Peers,
    Workload,
    arithmetic_floor,
    normal,
    scaled,
    training_steps,
)
from benchmarks.ops import group_norm


def _plain(x: jax.Array, params: Any, by_channel: bool) -> jax.Array:
    h, axes = x, ("NHWC", "HWIO", "NHWC")
    for norm, conv in ((params["norm1"], params["conv1"]), (params["norm2"], params["conv2"])):
        h = group_norm.plain(h, norm["scale"], norm["bias"], by_channel)
        kernel = conv["kernel"].astype(x.dtype)
        h = jax.lax.conv_general_dilated(h, kernel, (1, 1), "SAME", dimension_numbers=axes)
        # In float32, since its gradient is a long sum, which half precision gets wrong.
        h = (h.astype(np.float32) + conv["bias"]).astype(x.dtype)
    return x + h


def _stacked(block: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def run(x: jax.Array, blocks: Any, **options: str) -> jax.Array:
        return functools.reduce(functools.partial(block, **options), blocks, x)

    return run


def _in_torch(torch: Any, dy: jax.Array, x: jax.Array, blocks: Any, compiled: bool) -> Peers:
    leaves, structure = jax.tree.flatten(blocks)

    # torch.compile cannot trace JAX's pytrees, so the blocks hold their leaves' numbers.
    numbered = jax.tree.unflatten(structure, range(len(leaves)))

    def run(x: Any, *leaves: Any) -> Any:
        for numbers in numbered:
            params = {
                layer: {name: leaves[number].to(x.dtype) for name, number in own.items()}
                for layer, own in numbers.items()
            }
            h = x
            for norm, conv in ((params[f"norm{i}"], params[f"conv{i}"]) for i in (1, 2)):
                h = torch.group_norm(
                    h, group_norm.GROUPS, norm["scale"], norm["bias"], group_norm.EPSILON
                )
                h = torch.conv2d(torch.nn.functional.silu(h), conv["kernel"], conv["bias"], 1, 1)
            x = x + h
        return x

    def parameter(leaf: jax.Array, last: bool) -> Any:
        if leaf.ndim == 1:
            return peers.tensor(leaf)
        return peers.images(leaf.transpose(3, 0, 1, 2), last)

    def in_our_layout(y: Any, dx: Any, *gradients: Any) -> list[np.ndarray]:
        rest = (each.transpose(2, 3, 1, 0) if each.ndim == 4 else each for each in gradients)
        return [np.moveaxis(y, 1, -1), np.moveaxis(dx, 1, -1), *rest]

    return [
        peers.torch_step(
            f"{library}, {'channels last' if last else 'NCHW'}",
            run,
            peers.images(dy, last),
            [peers.images(x, last), *(parameter(leaf, last) for leaf in leaves)],
            in_our_layout,
            compiled=library != "torch",
        )
        for library in ("torch", "torch.compile")[: 1 + compiled]
        for last in (False, True)
    ]


def workload(
    dtype: str, shape: tuple[int, ...], count: int, timed: bool = True, compiled: bool = False
) -> Workload:
    channels = shape[-1]
    vector = normal(1, (channels,), "float32")
    kernel = normal(2, (3, 3, channels, channels), "float32") / (3 * channels**0.5)
    norm, conv = {"scale": vector, "bias": vector / 2}, {"kernel": kernel, "bias": vector / 4}
    params = {"norm1": norm, "conv1": conv, "norm2": norm, "conv2": conv}
    by_group, by_channel = (functools.partial(_plain, by_channel=flag) for flag in (False, True))
    rivals: dict[str, Callable[..., jax.Array]] = {
        "by group": by_group,
        "by channel": by_channel,
        "by channel, checkpoint": jax.checkpoint(by_channel),
    }
    steps = training_steps(
        _stacked(functools.partial(jax_ops.resblock, epsilon=group_norm.EPSILON)),
        {name: _stacked(block) for name, block in rivals.items()},
        (normal(0, shape, dtype), [params] * count),
    )
    dy, (x, blocks), _ = steps[0].arguments
    operations = count * 2 * 2 * 9 * x.size * channels
    work = Work("FLOP", operations, 3 * operations)
    return Workload(
        f"x {shape}, {count} block{'s' * (count > 1)}",
        [*steps, arithmetic_floor(work, dtype)] if timed else steps,
        x.nbytes,
        work,
        lambda: peers.using("torch", lambda torch: _in_torch(torch, dy, x, blocks, compiled)),
        timed,
    )


STANDARD = {
    "resblock-unet": lambda dtype: workload(dtype, (2, 64, 64, 320), 1, compiled=True),
    "resblock-vae": lambda dtype: workload(dtype, (1, 256, 256, 128), 1, compiled=True),
    "resblock-memory-1": lambda dtype: workload(dtype, (1, 256, 256, 256), 1, timed=False),
    "resblock-memory-4": lambda dtype: workload(dtype, (1, 256, 256, 256), 4, timed=False),
}
NEIGHBOURS = {
    "resblock-odd": lambda dtype: workload(dtype, (6, 30, 22, 192), 1),
    "resblock-small-maps": lambda dtype: workload(dtype, (8, 8, 8, 256), 1),
    "resblock-narrow": lambda dtype: workload(dtype, (4, 96, 96, 64), 1),
    "resblock-wide": lambda dtype: workload(dtype, (2, 16, 16, 1280), 1),
}
SWEEP = {
    "resblock": lambda dtype, size: workload(dtype, (1, *[scaled(64, size**0.5) + 1] * 2, 128), 1)
}
GPU = {
    "resblock-vae": lambda dtype, size: workload(
        dtype, (8, scaled(256, size), 256, 128), 1, compiled=True
    )
}
