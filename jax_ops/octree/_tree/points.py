"""Point clouds on the host, in NumPy."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jax_ops._core.checks import ArrayOrList, Checks
from jax_ops._core.unpromised import Tracer
from jax_ops.octree._tree.capacity import CapacityError


def bounding_cube(points: ArrayOrList) -> tuple[np.ndarray, float]:
    """The smallest axis-aligned cube around some points.

    Args:
        points: `(P, 3)`, in any units.

    Returns:
        Its centre, `(3,)`, and half its side, both in float64. That is 1 if the points have no
        extent.
    """
    check = Checks("bounding_cube")
    return _bounding_cube(_finite_points(check, points))


def normalize_points(
    points: ArrayOrList, *, center: ArrayOrList | None = None, radius: float | None = None
) -> np.ndarray:
    """Brings points into the cube [-1, 1] of `build_octree`, as `(points - center) / radius`.

    It is computed in float64, so that map coordinates keep their detail.

    Args:
        points: `(P, 3)`, in any units.
        center: `(3,)`. Defaults to that of `bounding_cube`.
        radius: Defaults to that of `bounding_cube`. A fixed one gives all scans one voxel size.

    Returns:
        `(P, 3)` in float32.
    """
    check = Checks("normalize_points")
    cloud = _finite_points(check, points)
    middle, size = _bounding_cube(cloud)
    if center is not None:
        middle = host_array(check, "center", center, np.float64)
        check.shape("center", middle, 3)
        if not np.isfinite(middle).all():
            check.refuse("center", "be finite", middle)
    if radius is not None:
        size = check.positive("radius", radius)
    return ((cloud - middle) / size).astype(np.float32)


def pad_points(clouds: Iterable[ArrayOrList], size: int) -> np.ndarray:
    """Joins clouds into a fixed number of queries for `interpolate`.

    Args:
        clouds: Each `(P, 3)`.
        size: The number of queries. More points than that raise `CapacityError`.

    Returns:
        `(size, 4)` in float32: each cloud's points in turn, with its number. The remaining rows
        are padding, with the number -1.
    """
    check = Checks("pad_points")
    size = check.integer("size", size, 0)
    if not isinstance(clouds, Iterable):
        check.refuse("clouds", "be a list of clouds", type(clouds).__name__, TypeError)
    parts = [
        parse_cloud(check, f"clouds[{i}]", cloud, np.float32) for i, cloud in enumerate(clouds)
    ]
    lengths = [len(part) for part in parts]
    if (total := sum(lengths)) > size:
        raise CapacityError(f"pad_points: the clouds have {total} points, but size is {size}")
    queries = np.zeros((size, 4), np.float32)
    queries[:total, :3] = np.concatenate([queries[:0, :3], *parts])
    queries[:, 3] = np.repeat([*range(len(parts)), -1], [*lengths, size - total])
    return queries


def host_array(check: Checks, name: str, value: Any, dtype: type) -> np.ndarray:
    array = check.reals(name, value)
    refuse_tracer(check, name, array)
    with np.errstate(over="ignore"):  # Callers refuse what is not finite.
        return np.asarray(array, dtype, order="C")


def refuse_tracer(check: Checks, name: str, value: Any) -> None:
    if isinstance(value, Tracer):
        check.refuse(name, "be concrete, since this runs on the host", "a tracer", TypeError)


def parse_cloud(check: Checks, name: str, points: Any, dtype: type) -> np.ndarray:
    cloud = host_array(check, name, points, dtype)
    cloud = cloud.reshape(0, 3) if cloud.shape == (0,) else cloud
    check.shape(name, cloud, "P", 3)
    return cloud


def _finite_points(check: Checks, points: Any) -> np.ndarray:
    cloud = parse_cloud(check, "points", points, np.float64)
    if bad := np.count_nonzero(~np.isfinite(cloud).all(1)):
        check.refuse("points", "be finite", f"{bad} of {len(cloud)} that are not")
    return cloud


def _bounding_cube(cloud: np.ndarray) -> tuple[np.ndarray, float]:
    if not len(cloud):
        return np.zeros(3), 1.0
    low, high = cloud.min(0), cloud.max(0)
    center = low / 2 + high / 2
    # Measured from the rounded centre, so that no point lands outside.
    return center, float(max((high - center).max(), (center - low).max())) or 1.0
