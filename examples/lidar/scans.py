"""Labelled point clouds: from a folder, or from scikit-image's depth scan."""

import dataclasses
import pathlib
import sys
from typing import NamedTuple

import numpy as np

from examples import stereo
from examples.lidar import files, las_classes
from examples.lidar.files import Fields, ScanError

# These fields hold LAS classes. The second is CloudCompare's "[Classif] Value".
_CLASS_NAMES = "classification", "classifvalue"
_LABEL_NAMES = "labels", "label", "class"
_PACKED_FLAG_NAMES = "ClassFlags", "classification_flags"


@dataclasses.dataclass(frozen=True)
class Scan:
    name: str
    points: np.ndarray  # (P, 3) float64, with z up.
    ground: np.ndarray  # (P,) bool.


class _Labels(NamedTuple):
    """One field, and how to read it."""

    name: str
    values: np.ndarray
    ground_label: int
    are_las_classes: bool

    @property
    def ground(self) -> np.ndarray:
        wanted = las_classes.GROUND_CLASSES if self.are_las_classes else self.ground_label
        return np.isin(self.values, wanted)


def read_folder(
    folder: pathlib.Path, ground_label: int | None = None, label_field: str | None = None
) -> list[Scan]:
    found = [read(path, ground_label, label_field) for path in _clouds_in(folder)]
    if not any(scan.ground.any() for scan in found):
        raise ScanError(f"{folder} has no ground point: name their label with --ground-label")
    return found


def _clouds_in(folder: pathlib.Path) -> list[pathlib.Path]:
    if not folder.is_dir():
        raise ScanError(f"{folder} is not a folder")
    # Names that start with a dot are the system's, such as macOS's "._tile.npz".
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    endings = ", ".join(files.ENDINGS)
    if unread := [path.name for path in entries if path.suffix.lower() in files.OTHER_ENDINGS]:
        raise ScanError(
            f"{folder} has {', '.join(unread)}, in a format that cannot be read: "
            f"convert or unpack each to one of {endings}, or move it out of the folder"
        )
    clouds: dict[str, pathlib.Path] = {}
    for path in entries:
        if path.suffix.lower() not in files.ENDINGS:
            why = "it is a folder" if path.is_dir() else f"it ends in none of {endings}"
            print(f"{path}: not read, since {why}", file=sys.stderr)
        elif (first := clouds.setdefault(path.stem.removesuffix(".copc"), path)) != path:
            raise ScanError(
                f"{folder} has {first.name} and {path.name}, two clouds of one name: "
                "remove one if they are copies, or else rename it"
            )
    if not clouds:
        raise ScanError(f"{folder} has no file that ends in {endings}")
    return list(clouds.values())


def read(
    path: pathlib.Path, ground_label: int | None = None, label_field: str | None = None
) -> Scan:
    with files.open_cloud(path) as (points, fields):
        if points.ndim != 2 or points.shape[1] != 3 or not len(points):
            raise ScanError(f"{path} must have points of shape (P, 3), and has {points.shape}")
        labels = _choose_labels(fields, len(points), ground_label, label_field)
        kept = np.ones(len(points), bool)
        for reason, unwanted in _unwanted(fields, labels).items():
            kept = _leave_out(path, reason, unwanted, kept, labels)
    if bad := np.count_nonzero(~np.isfinite(np.column_stack([points, labels.values])[kept]).all(1)):
        raise ScanError(f"{path} has {bad} points whose coordinates or label are not finite")
    values = set(np.unique(labels.values[kept]).tolist())
    shown = ", ".join(f"{value:g}" for value in sorted(values)[:10])
    if ground_label is None and not labels.are_las_classes and not values <= {0, 1}:
        raise ScanError(f"{path} has the labels {shown}: name the ground's with --ground-label")
    if labels.ground_label not in values and values <= {0, 1}:
        raise ScanError(
            f"{path} is unlabelled: no point has the ground's label {labels.ground_label}, "
            f"only {shown}"
        )
    if labels.are_las_classes and las_classes.NEVER_CLASSIFIED in values:
        # Where nothing else is an object, this class is what was left when the ground was found.
        unknown = labels.values == las_classes.NEVER_CLASSIFIED
        if (kept & ~labels.ground & ~unknown).any():
            kept = _leave_out(path, "never classified", unknown, kept, labels)
        else:
            print(f"{path}: its unclassified points, of class 0, count as objects", file=sys.stderr)
    return Scan(path.stem, points[kept], labels.ground[kept])


def _choose_labels(
    fields: Fields, count: int, ground_label: int | None, label_field: str | None
) -> _Labels:
    """Of several fields, the classification is taken, if they all agree on the ground."""

    def labels_in(name: str) -> _Labels:
        values = fields[name]
        if values.shape not in ((count,), (count, 1)):
            raise ScanError(f"{fields.path} has {count} points, but labels of shape {values.shape}")
        is_classification = files.plain_name(name) in _CLASS_NAMES
        usual = las_classes.GROUND if is_classification else 1
        ground = usual if ground_label is None else ground_label
        # Where the ground has another number, the classes are not the specification's.
        return _Labels(name, values.ravel(), ground, is_classification and ground == usual)

    if label_field or fields.is_las:
        return labels_in(fields.one(label_field or "classification"))
    if not (names := fields.called([*_CLASS_NAMES, *_LABEL_NAMES])):
        wanted, found = ", ".join([*_LABEL_NAMES, "classification"]), ", ".join(fields.names)
        raise ScanError(
            f"{fields.path} is unlabelled: it has none of {wanted}, only {found}. "
            "--label-field names another field"
        )
    first, *others = map(labels_in, names)
    for other in others:
        if differing := np.count_nonzero(first.ground != other.ground):
            raise ScanError(
                f"{fields.path} has both {first.name} and {other.name}, which disagree on whether "
                f"{differing} of {count} points are ground: choose one with --label-field"
            )
    return first


def _unwanted(fields: Fields, labels: _Labels) -> dict[str, np.ndarray]:
    """The points to leave out, by the reason."""
    count = len(labels.values)
    withheld = _flag(fields, "withheld", count)
    unwanted = {} if withheld is None else {"withheld": withheld}
    if labels.are_las_classes:
        overlap = _flag(fields, "overlap", count)
        overlap = np.zeros(count, bool) if overlap is None else overlap
        unwanted |= las_classes.without_truth(labels.values, overlap)
        if withheld is None:
            # Without flags beside it, 130 may be withheld ground, or a class of the user's own.
            is_ambiguous = labels.values >= las_classes.FIRST_WITH_FLAGS
            unwanted["ambiguous (a class, or flags and a class)"] = is_ambiguous
    return unwanted


def _flag(fields: Fields, flag: str, count: int) -> np.ndarray | None:
    """Where any field sets a LAS flag, or None if the file has no field for it."""
    own = fields.called([flag, f"{flag} flag", f"[Classif] {flag} flag"])
    columns = []
    for name in (*own, *fields.called(_PACKED_FLAG_NAMES)):
        values = fields[name].ravel()
        if values.size not in (1, count):
            raise ScanError(f"{fields.path} has {count} points, but {values.size} {flag} flags")
        # CloudCompare gives NaN to the points of a merged cloud that lacked the field.
        values = np.broadcast_to(np.nan_to_num(values), count)
        columns.append(values if name in own else values // las_classes.FLAG_BITS[flag] % 2)
    return np.any(columns, axis=0) if columns else None


def _leave_out(
    path: pathlib.Path, reason: str, unwanted: np.ndarray, kept: np.ndarray, labels: _Labels
) -> np.ndarray:
    """Which points are still kept. Tells the user what has gone."""
    going, staying = kept & unwanted, kept & ~unwanted
    if not staying.any():
        after = "" if kept.all() else " beside those already left out"
        raise ScanError(f"{path} has only {reason} points{after}")
    if going.any():
        classes = ", ".join(f"{value:g}" for value in np.unique(labels.values[going]))
        share = f"{np.count_nonzero(going)} of {len(kept)} points"
        print(f"{path}: left out {share} as {reason}, of class {classes}", file=sys.stderr)
    return staying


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
