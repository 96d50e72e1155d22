"""Point clouds for the workloads on octrees and voxels. Each fills 95% of the cube."""

import importlib.util
import os
import pathlib

import numpy as np

import jax_ops
from benchmarks.harness.workload import scaled

DEPTH = 8


def load(name: str = "kinect_bottles") -> tuple[str, np.ndarray]:
    """The name of what was found, and its points. Without the named scan, a stand-in."""
    folder = "terrain" if name.startswith("samp") else "clouds"
    path = pathlib.Path(os.environ.get("JAX_OPS_DATA", ""), folder, f"{name}.npz")
    if os.environ.get("JAX_OPS_DATA") and path.exists():
        with np.load(path) as data:
            points = data["points"]
    elif name == "kinect_bottles" and importlib.util.find_spec("skimage"):
        from examples import stereo

        name, points = "scikit-image's motorcycle", stereo.point_cloud()[0]
    else:
        directions = np.random.default_rng(0).standard_normal((250_000, 3))
        points = directions / np.linalg.norm(directions, axis=1, keepdims=True) * [1, 0.3, 0.2]
        name = "a synthetic ellipsoid"
    return name, jax_ops.octree.normalize_points(points) * np.float32(0.95)


def resized(points: np.ndarray, size: float) -> list[np.ndarray]:
    """A batch of copies, or a patch with that share of the points."""
    if size >= 1:
        return [points] * round(size)
    distances = np.linalg.norm(points - points[len(points) // 2], axis=1)
    return [points[np.sort(np.argsort(distances)[: scaled(len(points), size)])]]


def queries(*clouds: np.ndarray) -> np.ndarray:
    chosen = [points[::4] for points in clouds]
    return jax_ops.octree.pad_points(chosen, sum(map(len, chosen)))
