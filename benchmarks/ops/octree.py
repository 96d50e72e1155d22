"""Octree convolution, and building the octree, on a real depth scan."""

import dataclasses
import functools
import importlib.util
import os
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks import harness

DEPTH = 8


def cloud() -> tuple[str, np.ndarray]:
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


def _ours(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree, **options: Any) -> jax.Array:
    return jax_ops.octree_conv(x, weight, tree, DEPTH, nonempty=True, **options)


def _im2col(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree) -> jax.Array:
    columns = jnp.pad(x, ((0, 1), (0, 0)))[tree.neighbors(DEPTH, nonempty=True)]
    return columns.reshape(len(x), -1) @ weight.reshape(-1, weight.shape[2])


def _tap_by_tap(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree) -> jax.Array:
    padded, table = jnp.pad(x, ((0, 1), (0, 0))), tree.neighbors(DEPTH, nonempty=True)
    return sum(
        (padded[table[:, k]] @ weight[k] for k in range(len(weight))), jnp.zeros((), x.dtype)
    )


def convolution(dtype: str, channels: int) -> harness.Workload:
    name, points = cloud()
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


def padding(dtype: str, channels: int) -> harness.Workload:
    name, points = cloud()
    exact = jax_ops.build_octree(points, DEPTH)
    weight = harness.normal(1, (27, channels, channels), dtype)

    def step(tree: jax_ops.Octree) -> harness.Contestant:
        x = harness.normal(0, (tree.num_rows(DEPTH, True), channels), dtype)
        return harness.training_steps(_ours, {}, (x, weight), (jax.device_put(tree),))[0]

    padded = step(exact.with_capacity(jax_ops.octree.plan_capacity([exact], headroom=2)))
    changes: Any = {"name": "twice the rows", "role": harness.Role.VARIANT, "same_result": False}
    about = f"{name}, depth {DEPTH}, {channels} channels, with and without padding"
    return harness.Workload(about, [step(exact), dataclasses.replace(padded, **changes)])


def grouped(dtype: str, channels: int, groups: int) -> harness.Workload:
    name, points = cloud()
    tree, width = jax_ops.build_octree(points, DEPTH), channels // groups

    def tap_by_tap(x: jax.Array, weight: jax.Array, tree: jax_ops.Octree) -> jax.Array:
        padded = jnp.pad(x, ((0, 1), (0, 0))).reshape(-1, groups, width)
        table, weight = (
            tree.neighbors(DEPTH, nonempty=True),
            weight.reshape(27, width, groups, width),
        )
        parts = [jnp.einsum("rgi,igo->rgo", padded[table[:, k]], weight[k]) for k in range(27)]
        return sum(parts[1:], parts[0]).reshape(x.shape)

    shapes = (tree.num_rows(DEPTH, True), channels), (27, width, channels)
    steps = harness.training_steps(
        functools.partial(_ours, groups=groups),
        {"tap by tap": tap_by_tap},
        [harness.normal(seed, shape, dtype) for seed, shape in enumerate(shapes)],
        (jax.device_put(tree),),
    )
    about = f"{name}, depth {DEPTH}, {channels} channels in {groups} groups"
    return harness.Workload(about, [*steps, harness.memory_floor(steps[0])])


def interpolation(dtype: str, channels: int) -> harness.Workload:
    name, points = cloud()
    tree, queries = jax_ops.build_octree(points, DEPTH), queries_of(points)

    def op(x: jax.Array, tree: jax_ops.Octree, queries: jax.Array, **options: Any) -> jax.Array:
        return jax_ops.octree.interpolate(x, tree, DEPTH, points=queries, nonempty=True, **options)

    x = harness.normal(0, (tree.num_rows(DEPTH, True), channels), dtype)
    steps = harness.training_steps(op, {}, [x], jax.device_put((tree, queries)))
    about = f"{name}, depth {DEPTH}, {channels} channels at {len(queries)} points"
    return harness.Workload(about, [*steps, harness.memory_floor(steps[0])])


def queries_of(points: np.ndarray) -> np.ndarray:
    return jax_ops.octree.pad_points([points[::4]], len(points[::4]))


def building() -> harness.Workload:
    name, points = cloud()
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
    "octree-padding-32": lambda dtype: padding(dtype, 32),
    "octree-padding-128": lambda dtype: padding(dtype, 128),
    "octree-depthwise": lambda dtype: grouped(dtype, 64, 64),
    "octree-groups": lambda dtype: grouped(dtype, 64, 8),
    "octree-interpolate": lambda dtype: interpolation(dtype, 64),
    "octree-build": lambda _: building(),
}
SMALL = [lambda dtype: convolution(dtype, 2)]
