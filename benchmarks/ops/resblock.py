"""Training steps through residual blocks."""

import functools
from collections.abc import Callable
from typing import Any

import jax

import jax_ops
from benchmarks import harness
from benchmarks.ops import group_norm


def _plain(x: jax.Array, params: Any, by_channel: bool) -> jax.Array:
    h, axes = x, ("NHWC", "HWIO", "NHWC")
    for norm, conv in ((params["norm1"], params["conv1"]), (params["norm2"], params["conv2"])):
        h = group_norm.plain(h, norm["scale"], norm["bias"], by_channel)
        kernel, bias = conv["kernel"].astype(x.dtype), conv["bias"].astype(x.dtype)
        h = jax.lax.conv_general_dilated(h, kernel, (1, 1), "SAME", dimension_numbers=axes) + bias
    return x + h


def _stacked(block: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def run(x: jax.Array, blocks: Any, **options: str) -> jax.Array:
        return functools.reduce(functools.partial(block, **options), blocks, x)

    return run


def workload(
    dtype: str, shape: tuple[int, ...], count: int, timed: bool = True
) -> harness.Workload:
    channels = shape[-1]
    vector = harness.normal(1, (channels,), "float32")
    kernel = harness.normal(2, (3, 3, channels, channels), "float32") / (3 * channels**0.5)
    norm, conv = {"scale": vector, "bias": vector / 2}, {"kernel": kernel, "bias": vector / 4}
    params = {"norm1": norm, "conv1": conv, "norm2": norm, "conv2": conv}
    by_group, by_channel = (functools.partial(_plain, by_channel=flag) for flag in (False, True))
    rivals: dict[str, Callable[..., jax.Array]] = {
        "by group": by_group,
        "by channel": by_channel,
        "by channel, checkpoint": jax.checkpoint(by_channel),
    }
    steps = harness.training_steps(
        _stacked(functools.partial(jax_ops.resblock, epsilon=group_norm.EPSILON)),
        {name: _stacked(block) for name, block in rivals.items()},
        (harness.normal(0, shape, dtype), [params] * count),
    )
    return harness.Workload(f"x {shape}, {count} block{'s' * (count > 1)}", steps, timed)


WORKLOADS = {
    "resblock-unet": lambda dtype: workload(dtype, (2, 64, 64, 320), 1),
    "resblock-vae": lambda dtype: workload(dtype, (1, 256, 256, 128), 1),
    "resblock-memory-1": lambda dtype: workload(dtype, (1, 256, 256, 256), 1, timed=False),
    "resblock-memory-4": lambda dtype: workload(dtype, (1, 256, 256, 256), 4, timed=False),
}
SMALL = [lambda dtype: workload(dtype, (2, 4, 4, 64), 1)]
