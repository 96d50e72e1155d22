"""The octree networks' batch norm, with a residual sum and a ReLU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.workload import (
    Peers,
    Workload,
    counting_passes,
    memory_bound,
    normal,
    scaled,
    training_steps,
)
from jax_ops._ops.batch_norm import op as batch_norm_op

EPSILON = 1e-5


def _ours(
    x: Any, scale: Any, bias: Any, other: Any, mask: Any, implementation: Any = "auto"
) -> Any:
    """What `OctreeBatchNorm` calls, so that this runs without Flax."""
    options = batch_norm_op.Options(implementation, None, relu=True, has_residual=True)
    return batch_norm_op.batch_norm(x, mask, scale, bias, other, None, EPSILON, options=options)[0]


def _plain(x: Any, scale: Any, bias: Any, other: Any, mask: Any) -> jax.Array:
    """With both moments from one pass, as in Flax."""
    wide, real = x.astype(jnp.float32), mask[:, None]
    mean, square = (values.mean(0, where=real) for values in (wide, wide * wide))
    y = (wide - mean) * (jax.lax.rsqrt(square - mean * mean + EPSILON) * scale) + bias
    return jnp.where(real, jax.nn.relu(y + other), 0).astype(x.dtype)


def workload(dtype: str, rows: int, channels: int) -> Workload:
    x, other = (normal(seed, (rows, channels), dtype) for seed in (0, 1))
    parameters = x, *(normal(seed, (channels,), "float32") for seed in (2, 3)), other
    # Every row is real, since torch has no mask.
    steps = training_steps(
        _ours, {"one pass": _plain}, parameters, [jnp.asarray(np.ones(rows, bool))]
    )

    def in_torch(torch: Any) -> Peers:
        def norm(x: Any, scale: Any, bias: Any, other: Any) -> Any:
            y = torch.nn.functional.batch_norm(x, None, None, scale, bias, True, eps=EPSILON)
            return y.add_(other).relu_()

        dy = peers.tensor(steps[0].arguments[0])
        return [
            peers.torch_step(name, norm, dy, [*map(peers.tensor, parameters)], compiled=compiled)
            for name, compiled in (("torch", False), ("torch.compile", True))
        ]

    # Three reads of x and one of the residual; then two each of x, y and dy, and three results.
    bound = memory_bound(f"x {x.shape}", steps, lambda: peers.using("torch", in_torch))
    return counting_passes(bound, (4, 1), (8, 5))


STANDARD = {"batchnorm": lambda dtype: workload(dtype, 120_000, 32)}
NEIGHBOURS = {"batchnorm-256": lambda dtype: workload(dtype, 8000, 256)}
SWEEP = {"batchnorm": lambda dtype, size: workload(dtype, scaled(120_000, size), 32)}
GPU = {"batchnorm": lambda dtype, size: workload(dtype, scaled(2**20, size), 64)}
