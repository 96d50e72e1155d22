"""Octree convolution, and building the octree, on a real depth scan."""

import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks import harness
from examples import stereo

DEPTH = 8


def _cloud() -> tuple[str, np.ndarray]:
    """A scan that fills 95% of the cube."""
    if folder := os.environ.get("JAX_OPS_DATA"):
        with np.load(pathlib.Path(folder, "clouds", "kinect_bottles.npz")) as data:
            name, points = "kinect_bottles", data["points"]
    else:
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
    return sum((padded[table[:, k]] @ weight[k] for k in range(len(weight))), jnp.zeros(()))


def convolution(channels: int) -> harness.Workload:
    name, points = _cloud()
    tree = jax_ops.build_octree(points, DEPTH)
    rows, pairs = tree.num_rows(DEPTH, True), int((tree.neighbors(DEPTH, nonempty=True) >= 0).sum())
    steps = harness.training_steps(
        _ours,
        {"im2col": _im2col, "tap by tap": _tap_by_tap},
        (harness.normal(0, rows, channels), harness.normal(1, 27, channels, channels)),
        (jax.device_put(tree),),
    )
    return harness.Workload(
        f"{name}, depth {DEPTH}, {rows} non-empty rows, {pairs} neighbours, {channels} channels",
        [*steps, harness.arithmetic_floor(6 * pairs * channels**2)],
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
    "octree-32": lambda: convolution(32),
    "octree-128": lambda: convolution(128),
    "octree-build": building,
}
