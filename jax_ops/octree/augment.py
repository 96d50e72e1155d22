"""ocnn's augmentations of a point cloud, in NumPy, for a loader's workers.

Those that move points take optional normals too, and return both in float32. None changes its
arguments.
"""

from typing import Any, Literal

import numpy as np

from jax_ops._core.checks import ArrayOrList, Checks
from jax_ops.octree._tree.points import host_array, parse_cloud

__all__ = ["distort", "flip", "inside_cube", "orient_normals", "rotate", "scale"]

_Cloud = tuple[np.ndarray, np.ndarray | None]


def rotate(points: ArrayOrList, angles: ArrayOrList, normals: ArrayOrList | None = None) -> _Cloud:
    """Turns a cloud about the x axis, then the y axis and then the z axis.

    Args:
        points: `(P, 3)`.
        angles: The three angles, anticlockwise and in radians.
        normals: `(P, 3)`.
    """
    check, matrix = Checks("rotate"), np.eye(3)
    for axis, angle in enumerate(_triple(check, "angles", angles)):
        plane, turn = [(axis + 1) % 3, (axis + 2) % 3], np.eye(3)
        turn[np.ix_(plane, plane)] = [
            [np.cos(angle), np.sin(angle)],
            [-np.sin(angle), np.cos(angle)],
        ]
        matrix = matrix @ turn
    points, normals = _parse(check, points, normals)
    matrix = matrix.astype(np.float32)
    return points @ matrix, None if normals is None else normals @ matrix


def scale(points: ArrayOrList, factors: ArrayOrList, normals: ArrayOrList | None = None) -> _Cloud:
    """Stretches a cloud about the origin. Unequal factors turn its normals, to unit length.

    Args:
        points: `(P, 3)`.
        factors: One for all axes, or one for each. They are positive.
        normals: `(P, 3)`.
    """
    check = Checks("scale")
    stretch = _triple(check, "factors", factors).astype(np.float32)
    if not (stretch > 0).all():
        check.refuse("factors", "be positive", stretch)
    points, normals = _parse(check, points, normals)
    if normals is not None and np.ptp(stretch) > 0:
        turned = normals / stretch
        normals = turned / np.maximum(np.linalg.norm(turned, axis=1, keepdims=True), 1e-12)
    return points * stretch, normals


def flip(points: ArrayOrList, axes: str, normals: ArrayOrList | None = None) -> _Cloud:
    """Mirrors a cloud.

    Args:
        points: `(P, 3)`.
        axes: The coordinates that change sign, such as "xz". It may be empty.
        normals: `(P, 3)`.
    """
    check = Checks("flip")
    if not isinstance(axes, str) or not set(axes) <= set("xyz"):
        check.refuse("axes", "be made of the letters x, y and z", repr(axes))
    signs = np.array([(-1) ** axes.count(axis) for axis in "xyz"], np.float32)
    points, normals = _parse(check, points, normals)
    return points * signs, None if normals is None else normals * signs


def distort(
    rng: np.random.Generator,
    points: ArrayOrList,
    normals: ArrayOrList | None = None,
    *,
    angle: ArrayOrList = 0,
    interval: ArrayOrList = 1,
    stretch: float = 0,
    uniform: bool = False,
    jitter: float = 0,
    flips: ArrayOrList = 0,
) -> _Cloud:
    """Flips, turns, moves and then stretches a cloud at random, as ocnn's `Transform` does.

    Points may leave the cube: keep those that are `inside_cube`.

    Args:
        rng: NumPy's generator.
        points: `(P, 3)`.
        normals: `(P, 3)`.
        angle: The largest angle in degrees, about every axis or about each.
        interval: Angles are whole multiples of this.
        stretch: Each axis is scaled by up to this much more or less than 1. It is below 1.
        uniform: Whether all axes get the same factor.
        jitter: The cloud moves by up to this along each axis.
        flips: The probability of mirroring, for every axis or for each.
    """
    check = Checks("distort")
    if not isinstance(rng, np.random.Generator):
        check.refuse("rng", "be a numpy.random.Generator", type(rng).__name__, TypeError)
    largest, step = np.abs(_triple(check, "angle", angle)), _triple(check, "interval", interval)
    if not (step > 0).all():
        check.refuse("interval", "be positive", step)
    if not 0 <= check.scalar("stretch", stretch) < 1:
        check.refuse("stretch", "be in [0, 1)", stretch)
    points, normals = _parse(check, points, normals)
    mirrored = rng.random(3) < _triple(check, "flips", flips)
    points, normals = flip(points, "".join(np.array([*"xyz"])[mirrored]), normals)
    steps = (largest // step).astype(int)
    degrees = rng.integers(-steps, steps, endpoint=True) * step
    points, normals = rotate(points, np.radians(degrees), normals)
    points += rng.uniform(-1, 1, 3) * _triple(check, "jitter", jitter)
    factors = 1 + rng.uniform(-stretch, stretch, 3)
    return scale(points, factors[0] if check.flag("uniform", uniform) else factors, normals)


def inside_cube(points: ArrayOrList, margin: float = 0.0) -> np.ndarray:
    """`(P,)`: True for the points that `build_octree` takes. Index labels and normals with it too.

    Args:
        points: `(P, 3)`.
        margin: How far inside they must be. ocnn keeps 0.01.
    """
    check = Checks("inside_cube")
    cloud = parse_cloud(check, "points", points, np.float32)
    return (np.abs(cloud) <= 1 - _triple(check, "margin", margin)).all(1)


def orient_normals(normals: ArrayOrList, axis: Literal["x", "y", "z", "xyz"]) -> np.ndarray:
    """Gives normals whose signs are arbitrary one rule.

    Args:
        normals: `(P, 3)`.
        axis: A normal is reversed unless it points along this axis. "xyz" drops every sign.
    """
    check = Checks("orient_normals")
    vectors = parse_cloud(check, "normals", normals, np.float32)
    if check.choice("axis", axis, ("x", "y", "z", "xyz")) == "xyz":
        return np.abs(vectors)
    return np.where(vectors[:, ["xyz".index(axis)]] > 0, vectors, -vectors)


def _parse(check: Checks, points: Any, normals: Any) -> _Cloud:
    cloud = parse_cloud(check, "points", points, np.float32)
    if normals is None:
        return cloud, None
    vectors = parse_cloud(check, "normals", normals, np.float32)
    check.shape("normals", vectors, *cloud.shape, why="to match the points")
    return cloud, vectors.copy()


def _triple(check: Checks, name: str, value: Any) -> np.ndarray:
    array = host_array(check, name, value, np.float64)
    if array.shape not in ((), (3,)) or not np.isfinite(array).all():
        check.refuse(name, "be one finite number, or three", repr(value))
    return np.broadcast_to(array, 3)
