"""Octree convolution, and building the octree, on a real depth scan."""

import importlib.util
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks import harness

DEPTH = 8


def _cloud() -> tuple[str, np.ndarray]:
    """A scan that fills 95% of the cube."""
    if folder := os.environ.get("JAX_OPS_DATA"):
        with np.load(pathlib.Path(folder, "clouds", "kinect_bottles.npz")) as data:
            name, points = "kinect_bottles", data["points"]
    elif not importlib.util.find_spec("skimage"):  # As on a GPU host without a package index.
        directions = np.random.default_rng(0).standard_normal((250_000, 3))
        points = directions / np.linalg.norm(directions, axis=1, keepdims=True) * [1, 0.3, 0.2]
        name = "a synthetic ellipsoid"
    else:
        from examples import stereo

        name, points = "scikit-image's motorcycle", stereo.point_cloud()[0]
    return name, jax_ops.octree.normalize_points(points) * np.float32(0.95)


def _ours(
    x: jax.Array, weight: jax.Array, tree: jax_ops.Octree, implementation: str = "auto"
) -> jax.Array:
    return jax_ops.octree_conv(x, weight, tree, DEPTH, nonempty=True, implementation=implementation)


def _im2col(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree) -> jax.Array:
    columns = jnp.pad(x, ((0, 1), (0, 0)))[tree.neighbors(DEPTH, nonempty=True)]
    return columns.reshape(len(x), -1) @ weight.reshape(-1, weight.shape[2])


def _tap_by_tap(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree) -> jax.Array:
    padded, table = jnp.pad(x, ((0, 1), (0, 0))), tree.neighbors(DEPTH, nonempty=True)
    return sum(
        (padded[table[:, k]] @ weight[k] for k in range(len(weight))), jnp.zeros((), x.dtype)
    )


def convolution(dtype: str, channels: int) -> harness.Workload:
    name, points = _cloud()
    tree = jax_ops.build_octree(points, DEPTH)
    rows, pairs = tree.num_rows(DEPTH, True), int((tree.neighbors(DEPTH, nonempty=True) >= 0).sum())
    steps = harness.training_steps(
        _ours,
        {"im2col": _im2col, "tap by tap": _tap_by_tap},
        (
            harness.normal(0, (rows, channels), dtype),
            harness.normal(1, (27, channels, channels), dtype),
        ),
        (jax.device_put(tree),),
    )
    return harness.Workload(
        f"{name}, depth {DEPTH}, {rows} non-empty rows, {pairs} neighbours, {channels} channels",
        [*steps, harness.arithmetic_floor(6 * pairs * channels**2, dtype)],
    )


def building() -> harness.Workload:
    name, points = _cloud()
    arguments = points, DEPTH
    return harness.Workload(
        f"{name}, {len(points)} points, depth {DEPTH}, with all neighbour tables, on one core",
        [
            harness.Contestant(
                "jax_ops", harness.Role.OURS, jax_ops.build_octree, arguments, jit=False
            )
        ],
    )


WORKLOADS = {
    "octree-32": lambda dtype: convolution(dtype, 32),
    "octree-128": lambda dtype: convolution(dtype, 128),
    "octree-build": lambda _: building(),
}
SMALL = [lambda dtype: convolution(dtype, 2)]
