"""Cuts scans into crops of one size, and makes those into batches of one shape."""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.ndimage
import scipy.spatial

from examples.lidar.scans import Scan
from jax_ops import octree

DEPTH = 9
RADIUS = 2 ** (DEPTH - 1)  # Of the cube, in voxels.
WINDOWS = (5, 11, 21, 41, 81)  # In voxels.
FEATURES = 3 + 1 + len(WINDOWS)

Item = TypeVar("Item")
Result = TypeVar("Result")


class Crop(NamedTuple):
    indices: np.ndarray  # In its scan, from the centre outwards.
    points: np.ndarray
    features: np.ndarray
    ground: np.ndarray


class Batch(NamedTuple):
    tree: octree.Octree
    queries: np.ndarray
    ground: np.ndarray


class Tile:
    """A scan, in voxels, ready to be cropped."""

    def __init__(self, scan: Scan, voxel: float, size: int) -> None:
        self.scan, self.size = scan, min(size, len(scan.points))
        self.points = (scan.points - scan.points.min(0)) / voxel
        self.objects = np.flatnonzero(~scan.ground)
        self.index = scipy.spatial.KDTree(self.points[:, :2])

    def crop(self, centre: int, rng: np.random.Generator | None = None) -> Crop:
        """The points nearest to one. With `rng`, turned, mirrored and stretched at random."""
        distances, indices = map(
            np.atleast_1d, self.index.query(self.points[centre, :2], self.size)
        )
        indices = np.concatenate(
            [[centre], indices[(distances < 0.65 * RADIUS) & (indices != centre)]]
        )
        indices = indices[: self.size]
        points = self.points[indices] - [
            *self.points[centre, :2],
            np.median(self.points[indices, 2]),
        ]
        if rng:
            angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])
            cos, sin = np.cos(angle), np.sin(angle)
            points = points @ [[cos, sin, 0], [-sin * mirror, cos * mirror, 0], [0, 0, 1]]
            points = points * rng.uniform(0.75, 1.4, 3) + rng.uniform(-8, 8, 3)
        inside = (points / RADIUS).clip(-1, 1)  # Only a stray point is that far above or below.
        features = np.column_stack([np.ones(len(points)), *_heights(points - points.min(0))])
        return Crop(indices, inside, features, self.scan.ground[indices])

    def cover(self) -> list[Crop]:
        """Crops that have every point well inside one of them."""
        crops, covered = [], np.zeros(len(self.points), bool)
        while not covered.all():
            crops.append(self.crop(int(covered.argmin())))
            covered[crops[-1].indices[: len(crops[-1].indices) // 4 + 1]] = True
        return crops


def _heights(points: np.ndarray) -> Iterator[np.ndarray]:
    """Above the lowest surface, once all that is narrower than each window is cut off it."""
    cells = tuple(points[:, :2].astype(int).T)
    lowest = np.full([axis.max() + 1 for axis in cells], np.inf, np.float32)
    np.minimum.at(lowest, cells, points[:, 2].astype(np.float32))
    for window in WINDOWS:
        opened = scipy.ndimage.grey_opening(lowest, window)
        yield np.arcsinh(2 * (points[:, 2] - opened[cells])) / 2


def random_crops(tiles: Sequence[Tile], count: int, rng: np.random.Generator) -> list[Crop]:
    """Three in four are centred on an object, since open ground has little to teach."""
    crops = []
    for _ in range(count):
        anywhere = rng.random() < 0.25 or not any(len(tile.objects) for tile in tiles)
        centres = [range(len(tile.points)) if anywhere else tile.objects for tile in tiles]
        sizes = np.array([len(own) for own in centres])
        index = rng.choice(len(tiles), p=sizes / sizes.sum())
        crops.append(tiles[index].crop(int(centres[index][rng.integers(sizes[index])]), rng))
    return crops


def build(crops: Sequence[Crop], capacity: octree.Capacity | None = None) -> octree.Octree:
    clouds, features = [crop.points for crop in crops], [crop.features for crop in crops]
    return octree.build_octree(clouds, DEPTH, features=features, capacity=capacity)


def make_batch(crops: Sequence[Crop], capacity: octree.Capacity, size: int) -> Batch:
    queries = octree.pad_points([crop.points for crop in crops], size * capacity.batch_size)
    ground = np.concatenate([crop.ground for crop in crops])
    return Batch(build(crops, capacity), queries, np.pad(ground, (0, len(queries) - len(ground))))


def in_background(make: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Keeps a few results ahead. Threads will do, since `build_octree` lets go of the GIL."""
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        submitted = (pool.submit(make, item) for item in items)
        ahead = collections.deque(itertools.islice(submitted, 4))
        while ahead:
            ahead.extend(itertools.islice(submitted, 1))
            yield ahead.popleft().result()
