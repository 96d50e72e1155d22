"""Labelled point clouds: from a folder, or from scikit-image's depth scan."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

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
        points, labels, usual = _READERS[path.suffix.lower()](path)
        points, labels = np.asarray(points, np.float64), np.asarray(labels, np.float64)
    except ScanError:
        raise
    except Exception as error:  # Each library has its own kinds, for a file that it cannot parse.
        raise ScanError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
    if points.ndim != 2 or points.shape[1] != 3 or not len(points):
        raise ScanError(f"{path} must have points of shape (P, 3), and has {points.shape}")
    if labels.shape not in ((len(points),), (len(points), 1)):
        raise ScanError(f"{path} has {len(points)} points, but labels of shape {labels.shape}")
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
    # In a classification, 0 means that the point was never looked at.
    known = (labels.ravel() != 0) | (usual != _LAS_GROUND) | (ground == 0)
    return Scan(path.stem, points[known], labels.ravel()[known] == ground)


def _labels(path: pathlib.Path, fields: Mapping[str, Any]) -> tuple[np.ndarray, int]:
    """With the usual label of the ground. CloudCompare puts "scalar_" before a field's name."""
    names = {name.lower().removeprefix("scalar_"): name for name in fields}
    for name in _LABEL_NAMES:
        if name in names:
            return fields[names[name]], _LAS_GROUND if name == "classification" else 1
    wanted, found = ", ".join(_LABEL_NAMES), ", ".join(fields)
    raise ScanError(f"{path} is unlabelled: it has none of {wanted}, only {found}")


def _read_npz(path: pathlib.Path) -> tuple[np.ndarray, np.ndarray, int]:
    with path.open("rb") as file, np.load(file) as arrays:
        return arrays["points"], *_labels(path, arrays)


def _read_ply(path: pathlib.Path) -> tuple[np.ndarray, np.ndarray, int]:
    vertices = plyfile.PlyData.read(path)["vertex"].data
    fields = {name: vertices[name] for name in vertices.dtype.names}
    return np.column_stack([fields[axis] for axis in "xyz"]), *_labels(path, fields)


def _read_las(path: pathlib.Path) -> tuple[np.ndarray, np.ndarray, int]:
    with laspy.open(path) as file:
        promised, data = file.header.point_count, file.read()
    if len(data.points) != promised:
        raise ScanError(f"{path} is cut short: it has {len(data.points)} of {promised} points")
    return data.xyz, data.classification, _LAS_GROUND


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
