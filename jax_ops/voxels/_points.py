"""From points to voxels, on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jax_ops._core.checks import ArrayOrList, Checks
from jax_ops._core.ffi.backends import host
from jax_ops._core.refusal import is_known
from jax_ops.voxels._geometry import MOST_ROWS
from jax_ops.voxels._grid import Grid, check_volume, unchecked

_check = Checks("voxelize")


def voxelize(
    points: ArrayLike | Sequence[ArrayOrList],
    voxel_size: float | ArrayOrList,
    bounds: ArrayOrList,
    *,
    max_points: int | None = None,
    capacity: int | None = None,
) -> tuple[np.ndarray, Grid]:
    """Each occupied voxel with the mean of its points, as OpenPCDet makes them.

    It runs on the host, gives NumPy arrays, and starts no JAX backend. So it suits a loader.

    Args:
        points: A list of `(P, 3 + F)` clouds, or one such array: x, y, z and any further features.
            A point outside the bounds, or without a finite position, is left out.
        voxel_size: In x, y and z, or one number for all.
        bounds: The least x, y and z, and then the greatest.
        max_points: A voxel's mean takes only its first so many points.
        capacity: The rows of the result, with padding. By default there are as many as voxels.

    Returns:
        The `(N, 3 + F)` float32 means, and their `Grid`, whose shape is in z, y and x. The rows are
        in the order in which the voxels first appear.

    Examples:
        >>> points = [[0.25, 0.5, 0.5], [0.75, 0.5, 0.5], [1.5, 0.5, 0.5]]
        >>> features, grid = jax_ops.voxels.voxelize([points], 1.0, (0, 0, 0, 4, 2, 1))
        >>> features[:, 0].tolist(), grid.shape
        ([0.5, 1.5], (1, 2, 4))
    """
    clouds = _parse_clouds(points)
    corner, size, extents = _parse_space(voxel_size, bounds)
    check_volume(_check, extents[::-1], len(clouds))
    most = (
        MOST_ROWS if max_points is None else _check.integer("max_points", max_points, 1, MOST_ROWS)
    )
    all_means, all_indices = [], []
    for number, cloud in enumerate(clouds):
        cells, means = np.empty((len(cloud), 3), np.int32), np.empty(cloud.shape, np.float32)
        count = host.voxelize(cloud, corner, size, extents, most, cells, means)
        all_means.append(means[:count])
        all_indices.append(np.insert(cells[:count], 0, number, axis=1))
    features, indices = np.concatenate(all_means), np.concatenate(all_indices)
    if capacity is not None:
        if (spare := _check.integer("capacity", capacity, 0, MOST_ROWS) - len(indices)) < 0:
            _check.refuse("capacity", f"hold the {len(indices)} voxels", capacity)
        features = np.pad(features, [(0, spare), (0, 0)])
        indices = np.pad(indices, [(0, spare), (0, 0)], constant_values=-1)
    return features, unchecked(indices, extents[::-1], len(clouds))


def _parse_clouds(points: Any) -> list[np.ndarray]:
    if getattr(points, "ndim", None) == 2:
        points = [points]
    if not hasattr(points, "__len__") or len(points) == 0:
        _check.refuse("points", "be a list of at least one cloud", repr(points)[:80], TypeError)
    clouds: list[np.ndarray] = []
    for number, given in enumerate(points):
        name = f"points[{number}]"
        if not is_known(cloud := _check.reals(name, given)):
            _check.refuse(name, "be on the host, outside jit", "a traced array", TypeError)
        _check.shape(name, cloud, "P", clouds[0].shape[1] if clouds else "3 + F")
        if cloud.shape[1] < 3:
            _check.refuse(name, "have x, y and z", f"shape {cloud.shape}")
        clouds.append(
            np.ascontiguousarray(cloud, np.float64 if cloud.dtype == np.float64 else np.float32)
        )
    return clouds


def _parse_space(voxel_size: Any, bounds: Any) -> tuple[list[float], list[float], tuple[int, ...]]:
    """The least corner, the voxel's size and the number of voxels, in x, y and z."""
    size = np.asarray(_check.reals("voxel_size", voxel_size), np.float64)
    if size.shape not in ((), (3,)) or not (np.isfinite(size) & (size > 0)).all():
        _check.refuse("voxel_size", "be one positive number, or three", size.tolist())
    corners = np.asarray(_check.reals("bounds", bounds), np.float64)
    if corners.shape not in ((6,), (2, 3)) or not np.isfinite(corners).all():
        _check.refuse("bounds", "be the least x, y and z, and then the greatest", corners.tolist())
    least, greatest = corners.reshape(2, 3)
    extents = np.round((greatest - least) / size)
    if not (np.isfinite(extents) & (extents >= 1)).all():
        expected = "span at least a voxel from the least x, y and z to the greatest"
        _check.refuse("bounds", expected, corners.tolist())
    return least.tolist(), np.broadcast_to(size, 3).tolist(), tuple(map(int, extents))
