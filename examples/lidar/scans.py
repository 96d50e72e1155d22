"""Labelled point clouds: from a folder, or from scikit-image's depth scan."""

import dataclasses
import pathlib
import sys
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

import laspy
import numpy as np
import plyfile

from examples import stereo

_LABEL_NAMES = ("labels", "label", "classification", "class")
_LAS_GROUND = 2


class ScanError(ValueError):
    """A file or folder cannot be used. The message names it."""


@dataclasses.dataclass(frozen=True)
class Scan:
    name: str
    points: np.ndarray  # (P, 3) float64, with z up.
    ground: np.ndarray  # (P,) bool.


class _Contents(NamedTuple):
    points: Any
    labels: Any
    usual_ground: int  # The ground's label, unless the user names another.
    withheld: Any  # True on points that the file marks as deleted, or False if it marks none.


def read_folder(folder: pathlib.Path, ground_label: int | None = None) -> list[Scan]:
    if not folder.is_dir():
        raise ScanError(f"{folder} is not a folder")
    # Names that start with a dot are the system's, such as macOS's "._tile.npz".
    paths = [
        p for p in sorted(folder.iterdir()) if p.suffix.lower() in _READERS and p.name[0] != "."
    ]
    if not paths:
        raise ScanError(f"{folder} has no file that ends in {', '.join(_READERS)}")
    found = [read(path, ground_label) for path in paths]
    if not any(scan.ground.any() for scan in found):
        raise ScanError(f"{folder} has no ground point: name their label with --ground-label")
    return found


def read(path: pathlib.Path, ground_label: int | None = None) -> Scan:
    try:
        points, labels, usual, withheld = _READERS[path.suffix.lower()](path)
        points, labels = np.asarray(points, np.float64), np.asarray(labels, np.float64)
    except ScanError:
        raise
    except Exception as error:  # Each library has its own kinds, for a file that it cannot parse.
        raise ScanError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
    if points.ndim != 2 or points.shape[1] != 3 or not len(points):
        raise ScanError(f"{path} must have points of shape (P, 3), and has {points.shape}")
    if labels.shape not in ((len(points),), (len(points), 1)):
        raise ScanError(f"{path} has {len(points)} points, but labels of shape {labels.shape}")
    if np.size(withheld) not in (1, len(points)):
        raise ScanError(f"{path} has {len(points)} points, but {np.size(withheld)} withheld flags")
    withheld = np.broadcast_to(np.ravel(withheld) != 0, len(points))
    if withheld.all():
        raise ScanError(f"{path} has only withheld points")
    points, labels = _leave_out(path, "withheld", withheld, points, labels.ravel())
    if bad := np.count_nonzero(~np.isfinite(np.column_stack([points, labels])).all(1)):
        raise ScanError(f"{path} has {bad} points whose coordinates or label are not finite")
    values = set(np.unique(labels).tolist())
    shown = ", ".join(f"{value:g}" for value in sorted(values)[:10])
    if ground_label is None and usual == 1 and not values <= {0, 1}:
        raise ScanError(f"{path} has the labels {shown}: name the ground's with --ground-label")
    ground = usual if ground_label is None else ground_label
    if ground not in values and values <= {0, 1}:
        raise ScanError(
            f"{path} is unlabelled: no point has the ground's label {ground}, only {shown}"
        )
    if usual == ground == _LAS_GROUND and 0 in values:
        # Class 0 means "never classified". Where nothing else is an object, it is what was left
        # when the ground had been found.
        if values - {0, ground}:
            points, labels = _leave_out(path, "never classified", labels == 0, points, labels)
        else:
            print(f"{path}: its unclassified points, of class 0, count as objects", file=sys.stderr)
    return Scan(path.stem, points, labels == ground)


def _leave_out(
    path: pathlib.Path, reason: str, unwanted: np.ndarray, points: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The other points and their labels. Tells the user what has gone."""
    if unwanted.any():
        classes = ", ".join(f"{value:g}" for value in np.unique(labels[unwanted]))
        share = f"{np.count_nonzero(unwanted)} of {len(points)} points"
        print(f"{path}: left out {share} as {reason}, of class {classes}", file=sys.stderr)
    return points[~unwanted], labels[~unwanted]


class _Fields:
    """A file's arrays, by their names in lower case, without CloudCompare's "scalar_" in front."""

    def __init__(self, path: pathlib.Path, arrays: Any, names: Iterable[str]) -> None:
        self.path, self.arrays = path, arrays
        self.names = {name.lower().removeprefix("scalar_"): name for name in names}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise ScanError(f"{self.path} has no field {name}, only {', '.join(self.names)}")
        return np.array(self.arrays[self.names[name]])

    def with_labels(self, points: np.ndarray) -> _Contents:
        withheld = self["withheld"] if "withheld" in self.names else False
        for name in _LABEL_NAMES:
            if name in self.names:
                usual = _LAS_GROUND if name == "classification" else 1
                return _Contents(points, self[name], usual, withheld)
        wanted, found = ", ".join(_LABEL_NAMES), ", ".join(self.names)
        raise ScanError(f"{self.path} is unlabelled: it has none of {wanted}, only {found}")


def _read_npz(path: pathlib.Path) -> _Contents:
    with path.open("rb") as file, np.load(file) as arrays:
        fields = _Fields(path, arrays, arrays.files)
        return fields.with_labels(fields["points"])


def _read_ply(path: pathlib.Path) -> _Contents:
    # plyfile takes only an ASCII header, though comments come in any encoding. It is quick only on
    # a real file, which it maps into memory.
    header, end, body = path.read_bytes().partition(b"end_header")
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, path.name)
        escaped = header.decode("utf-8-sig", "replace").encode("ascii", "backslashreplace")
        copy.write_bytes(escaped + end + body)
        vertices = plyfile.PlyData.read(copy)["vertex"].data
        fields = _Fields(path, vertices, vertices.dtype.names)
        return fields.with_labels(np.column_stack([fields[axis] for axis in "xyz"]))


def _read_las(path: pathlib.Path) -> _Contents:
    with laspy.open(path) as file:
        promised, data = file.header.point_count, file.read()
    if len(data.points) != promised:
        raise ScanError(f"{path} is cut short: it has {len(data.points)} of {promised} points")
    return _Contents(data.xyz, data.classification, _LAS_GROUND, data.withheld)


_READERS = {".npz": _read_npz, ".ply": _read_ply, ".las": _read_las, ".laz": _read_las}


def depth_scan() -> list[Scan]:
    """The halves of a room with a motorcycle. A fitted plane, not a person, labels its floor."""
    points = stereo.point_cloud()[0][::11]
    floor = np.arange(len(points)) > 0.97 * len(points)  # The photograph's lowest rows.
    for _ in range(5):
        centre = points[floor].mean(0)
        axes = np.linalg.svd(points[floor] - centre, full_matrices=False)[2]
        axes[2] *= -np.sign(axes[2, 1])  # The camera's y points down.
        upright = (points - centre) @ axes.T
        floor = np.abs(upright[:, 2]) < 0.03
    left = points[:, 0] < np.median(points[:, 0])
    return [
        Scan(name, upright[own], floor[own]) for name, own in (("left", left), ("right", ~left))
    ]
