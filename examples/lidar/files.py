"""Reads a cloud's points and its other fields from an npz, PLY, LAS or LAZ file."""

import contextlib
import dataclasses
import pathlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import laspy
import numpy as np
import plyfile


class ScanError(ValueError):
    """A file or folder cannot be used. The message names it."""


def plain_name(name: str) -> str:
    """One spelling for laspy's "key_point", PDAL's "KeyPoint" and CloudCompare's fields."""
    return re.sub("[^a-z0-9]", "", name.lower()).removeprefix("scalar")


@dataclasses.dataclass
class Fields:
    """A file's arrays. Only those that are asked for are read."""

    path: pathlib.Path
    arrays: Any
    names: list[str]  # As the file spells them.
    is_las: bool = False

    def called(self, wanted: Iterable[str]) -> list[str]:
        """The fields that have one of these names, in any spelling, in the order of `wanted`."""
        return [own for name in wanted for own in self.names if plain_name(own) == plain_name(name)]

    def one(self, name: str) -> str:
        found = [name] if name in self.names else self.called([name])
        if not found:
            raise ScanError(f"{self.path} has no field {name}, only {', '.join(self.names)}")
        if len(found) > 1:
            raise ScanError(f"{self.path} has {' and '.join(found)}, and {name} could be either")
        return found[0]

    def __getitem__(self, name: str) -> np.ndarray:
        return np.array(self.arrays[self.one(name)], np.float64)


Cloud = tuple[np.ndarray, Fields]


@contextlib.contextmanager
def _open_npz(path: pathlib.Path) -> Iterator[Cloud]:
    with path.open("rb") as file, np.load(file) as arrays:
        fields = Fields(path, arrays, arrays.files)
        yield fields["points"], fields


@contextlib.contextmanager
def _open_ply(path: pathlib.Path) -> Iterator[Cloud]:
    # plyfile takes only an ASCII header, though comments come in any encoding. It is quick only on
    # a real file, which it maps into memory.
    header, end, body = path.read_bytes().partition(b"end_header")
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, path.name)
        escaped = header.decode("utf-8-sig", "replace").encode("ascii", "backslashreplace")
        copy.write_bytes(escaped + end + body)
        vertices = plyfile.PlyData.read(copy)["vertex"].data
        fields = Fields(path, vertices, list(vertices.dtype.names))
        yield np.column_stack([fields[axis] for axis in "xyz"]), fields


@contextlib.contextmanager
def _open_las(path: pathlib.Path) -> Iterator[Cloud]:
    with laspy.open(path) as file:
        promised, data = file.header.point_count, file.read()
    if len(data.points) != promised:
        raise ScanError(f"{path} is cut short: it has {len(data.points)} of {promised} points")
    yield data.xyz, Fields(path, data, list(data.point_format.dimension_names), is_las=True)


_OPENERS = {".npz": _open_npz, ".ply": _open_ply, ".las": _open_las, ".laz": _open_las}
ENDINGS = tuple(_OPENERS)
# Clouds that cannot be read here, and archives that may hold some.
OTHER_ENDINGS = (
    *(".asc", ".bin", ".bpf", ".csv", ".e57", ".h5", ".hdf5", ".npy", ".obj", ".off", ".pcd"),
    *(".pts", ".ptx", ".sbf", ".xyz", ".xyzn", ".xyzrgb", ".zlas"),
    *(".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zip", ".zst"),
)


@contextlib.contextmanager
def open_cloud(path: pathlib.Path) -> Iterator[Cloud]:
    """The points and the fields. A field that turns out to be unreadable is a `ScanError` too."""
    if path.suffix.lower() not in _OPENERS:
        raise ScanError(f"{path} cannot be read: it must end in one of {', '.join(ENDINGS)}")
    try:
        with _OPENERS[path.suffix.lower()](path) as cloud:
            yield cloud
    except ScanError:
        raise
    except Exception as error:  # Each library has its own kinds, for a file that it cannot parse.
        raise ScanError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
