"""Precise RoI pooling and RoIAlign, as a tracker and as a detector use them."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.harness import peers
from benchmarks.harness.workload import (
    Contestant,
    Peers,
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


def _boxes(images: int, count: int, sides: tuple[int, int], size: Sequence[int]) -> jax.Array:
    rng = np.random.default_rng(0)
    extent = rng.uniform(*sides, (images, count, 2))
    corner = rng.uniform(0, np.array(size) - 1 - extent)
    return jnp.asarray(np.concatenate([corner, corner + extent], -1), jnp.float32)


def workload(
    dtype: str,
    shape: tuple[int, int, int, int],
    boxes: int,
    sides: tuple[int, int],
    bins: int,
    layout: Literal["NHWC", "NCHW"] = "NHWC",
) -> Workload:
    rois = _boxes(shape[0], boxes, sides, [shape[layout.index(axis)] for axis in "WH"])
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


def roi_align(dtype: str, shape: tuple[int, ...] = (2, 50, 68, 256), boxes: int = 256) -> Workload:
    """Only the map has a gradient, as in torchvision."""
    sides, bins = (4, min(28, shape[1] - 2)), 7
    x, rois = normal(0, shape, dtype), _boxes(shape[0], boxes, sides, shape[2:0:-1])
    windows = {"longest": sides[1], "weigh": rivals.weights_of_samples}
    plain: dict[str, Callable[..., jax.Array]] = {
        "by samples": functools.partial(rivals.by_samples, bins=bins),
        "by windows": functools.partial(rivals.by_windows, bins=bins, **windows),  # type: ignore[arg-type]
    }
    op = functools.partial(jax_ops.roi_align, output_size=bins, sampling_ratio=2)
    steps = training_steps(op, plain, (x,), (rois,))

    def in_torchvision(torchvision: Any) -> Peers:
        dy, lists = jax.lax.collapse(steps[0].arguments[0], 0, 2), list(peers.tensor(rois))
        return [
            peers.torch_step(
                "torchvision",
                lambda x: torchvision.ops.roi_align(x, lists, bins, sampling_ratio=2),
                peers.images(dy, channels_last=False),
                [peers.images(x, channels_last=False)],
                lambda y, dx: (
                    np.moveaxis(y, 1, 3).reshape(shape[0], boxes, bins, bins, -1),
                    np.moveaxis(dx, 1, 3),
                ),
            )
        ]

    def others() -> Peers:
        """It is none of `make peers`, since PyPI's does not load beside a torch for the CPU."""
        return (
            peers.using("torchvision", in_torchvision)
            if importlib.util.find_spec("torchvision")
            else []
        )

    about = (
        f"x {shape}, {boxes} boxes an image of {sides[0]}-{sides[1]} cells, 7x7 bins of 2x2 samples"
    )
    return memory_bound(about, steps, others)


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
    "roi-align": roi_align,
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
