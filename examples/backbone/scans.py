"""Scans as the backbone takes them: x points forward, y to the left and z up."""

import pathlib
from typing import Any

import numpy as np

from examples import stereo
from jax_ops import voxels

# OpenPCDet's settings for KITTI, in metres.
KITTI_VOXEL, KITTI_BOUNDS = (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1)
LAYERS, POINTS_IN_A_VOXEL = 40, 5


def read_kitti(path: pathlib.Path) -> np.ndarray:
    """Rows of x, y, z and reflectance. There is no header, so only the values can be checked."""
    layout = "rows of four float32, x, y, z and reflectance, as in KITTI"
    data = path.read_bytes()
    if not data or len(data) % 16:
        raise ValueError(f"its {len(data)} bytes are not {layout}")
    points = np.frombuffer(data, "<f4").reshape(-1, 4)
    points = points[np.isfinite(points[:, :3]).all(1)]
    # In any other layout, coordinates or parts of numbers land in the last column.
    has_reflectance = ((points[:, 3] >= 0) & (points[:, 3] <= 255)).all()
    if not has_reflectance or not 1 < np.abs(points[:, :3]).max(initial=0) < 1e4:
        raise ValueError(f"its values are not metres and reflectances, in {layout}")
    return points


def motorcycle() -> np.ndarray:
    """A stereo camera's scan, with the brightness in place of a reflectance."""
    points, colours = stereo.point_cloud()
    right, down, forward = points.T
    return np.column_stack([forward, -right, -down, colours.mean(1)])


def space_round(points: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The voxel's size and the bounds of a grid that holds a scan, and is so many cells long."""
    least, sides = points[:, :3].min(0), np.ptp(points[:, :3], axis=0) * 1.001
    size = np.array([*[max(sides[:2]) / length] * 2, sides[2] / LAYERS])
    cells = [*np.ceil(sides[:2] / size[:2] / 8 - 1e-6) * 8, LAYERS]
    return size, np.concatenate([least, least + size * cells])


def voxelize(points: np.ndarray, voxel_size: Any, bounds: Any) -> tuple[np.ndarray, voxels.Grid]:
    x, grid = voxels.voxelize(points, voxel_size, bounds, max_points=POINTS_IN_A_VOXEL)
    if not len(x):
        raise ValueError(f"none of its points lies within x, y and z of {bounds}")
    # OpenPCDet puts an empty layer on top, so that the strides leave two.
    height, *plan = grid.shape
    return x, voxels.Grid(grid.indices, (height + 1, *plan), grid.batch_size)
