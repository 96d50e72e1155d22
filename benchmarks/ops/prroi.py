"""Precise RoI pooling, as a tracker and as a detector use it."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.harness.workload import (
    Contestant,
    Role,
    Workload,
    counting_passes,
    memory_bound,
    normal,
    scaled,
    training_steps,
)
from benchmarks.ops import _prroi_rivals as rivals


def _in_nchw(pool: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, rois: jnp.moveaxis(pool(jnp.moveaxis(x, 1, -1), rois), -1, 2)


def workload(
    dtype: str,
    shape: tuple[int, int, int, int],
    boxes: int,
    sides: tuple[int, int],
    bins: int,
    layout: Literal["NHWC", "NCHW"] = "NHWC",
) -> Workload:
    rng = np.random.default_rng(0)
    extent = rng.uniform(*sides, (shape[0], boxes, 2))
    corner = rng.uniform(0, np.array([shape[layout.index(axis)] for axis in "WH"]) - 1 - extent)
    rois = jnp.asarray(np.concatenate([corner, corner + extent], -1), jnp.float32)
    plain: dict[str, Callable[..., jax.Array]] = {
        "by windows": functools.partial(rivals.by_windows, bins=bins, longest=sides[1]),
        "by a summed-area table": functools.partial(rivals.by_summed_areas, bins=bins),
        "two einsums": functools.partial(rivals.by_whole_maps, bins=bins, dense=False),
        "one dense product": functools.partial(rivals.by_whole_maps, bins=bins, dense=True),
    }
    if layout == "NCHW":
        plain = {name: _in_nchw(pool) for name, pool in plain.items()}
    op = functools.partial(jax_ops.prroi_pool, output_size=bins, layout=layout)
    return memory_bound(
        f"x {shape}, {boxes} boxes an image of {sides[0]}-{sides[1]} cells, {bins}x{bins} bins",
        training_steps(op, plain, (normal(0, shape, dtype), rois)),
    )


def pyramid(dtype: str, image: tuple[int, int] = (608, 800), boxes: int = 512) -> Workload:
    """A detector's four levels. No plain JAX comes near one map's kernel, so it is beside ours."""
    rng, strides = np.random.default_rng(0), (4, 8, 16, 32)
    sides = min(image) * 2 ** rng.uniform(-4, -0.2, (boxes, 1))
    extent = np.minimum(sides * 2 ** (rng.uniform(-0.5, 0.5, (boxes, 1)) * [1, -1]), image[::-1])
    corner = rng.uniform(0, image[::-1] - extent)
    rois = np.concatenate([corner, corner + extent], -1).astype(np.float32)
    levels = np.clip(np.floor(np.log2(sides[:, 0] / 56)), 0, len(strides) - 1)
    maps = [
        normal(stride, (image[0] // stride, image[1] // stride, 256), dtype) for stride in strides
    ]
    scales = [1 / stride for stride in strides]

    def in_one_call(maps: Any, rois: Any) -> Any:
        return jax_ops.prroi_pool_pyramid(maps, rois, 7, scales)

    def level_by_level(maps: Any, rois: Any) -> Any:
        levels = zip(maps, rois, scales, strict=True)
        return [jax_ops.prroi_pool(x, own, 7, scale) for x, own, scale in levels]

    def contestant(name: str, role: Role, pool: Any, rois: Any) -> Contestant:
        def step(dy: Any, maps: Any, rois: Any) -> Any:
            y, vjp = jax.vjp(pool, maps, rois)
            return y, *vjp(dy)

        dy = jax.tree.map(lambda y: normal(1, y.shape, dtype), jax.eval_shape(pool, maps, rois))
        arguments = dy, maps, jax.device_put(rois)
        return Contestant(name, role, arguments, lambda _, *rest: pool(*rest), step, check=None)

    sorted_rois = [rois[levels == level] for level in range(len(strides))]
    contestants = [
        contestant("jax_ops", Role.OURS, in_one_call, rois),
        contestant("boxes sorted by level", Role.VARIANT, level_by_level, sorted_rois),
    ]
    about = f"4 levels of an image {image}, {boxes} boxes, 7x7 bins"
    return Workload(about, contestants, sum(x.nbytes for x in maps))


def _swept(dtype: str, size: float) -> Workload:
    """Below one image, the channels shrink too."""
    channels = min(scaled(30 * 256, size), 256)
    return workload(dtype, (scaled(30, size), 36, 36, channels), 16, (5, 20), 5)


def _for_a_gpu(dtype: str, size: float) -> Workload:
    """The boxes' gradient reads the maps and dy again."""
    tracker = workload(dtype, (scaled(192, size), 36, 36, 256), 16, (5, 20), 5)
    return counting_passes(tracker, (1, 1), (3, 3))


STANDARD = {
    "prroi-tracker": lambda dtype: workload(dtype, (30, 36, 36, 256), 16, (5, 20), 5),
    "prroi-detector": lambda dtype: workload(dtype, (1, 100, 168, 256), 512, (7, 28), 7),
}
NEIGHBOURS = {
    "prroi-tracker-3": lambda dtype: workload(dtype, (30, 36, 36, 3), 16, (5, 20), 5),
    "prroi-tracker-48": lambda dtype: workload(dtype, (30, 36, 36, 48), 16, (5, 20), 5),
    "prroi-tracker-64": lambda dtype: workload(dtype, (30, 36, 36, 64), 16, (5, 20), 5),
    "prroi-tracker-96": lambda dtype: workload(dtype, (30, 36, 36, 96), 16, (5, 20), 5),
    "prroi-tracker-nchw": lambda dtype: workload(dtype, (30, 256, 36, 36), 16, (5, 20), 5, "NCHW"),
    "prroi-detector-96": lambda dtype: workload(dtype, (1, 100, 168, 96), 512, (7, 28), 7),
    "prroi-detector-nchw": lambda dtype: workload(
        dtype, (1, 256, 100, 168), 512, (7, 28), 7, "NCHW"
    ),
    "prroi-pyramid": pyramid,
}
SWEEP = {"prroi": _swept}
GPU = {"prroi-tracker": _for_a_gpu}
