"""The example of a detector's backbone, and its reader of KITTI's files."""

import importlib.util

import numpy as np
import pytest

from examples.backbone import scans
from tests.project.running import numbers, run_example
from tests.support.arrays import assert_equal


@pytest.fixture(scope="module")
def points():
    """A real scan, enlarged to a street's size."""
    return np.float32(scans.motorcycle()[::150] * [4, 4, 1, 1])


def test_it_matches_spconv_and_learns_on_a_users_file(points, tmp_path):
    points.tofile(path := tmp_path / "000000.bin")
    output = run_example(tmp_path, "backbone", "--scan", path, "--steps", "8")
    assert "in a grid of (41, 1600, 1408)" in output
    ((before, after),) = numbers(r"from (\S+) m to (\S+) m", output)
    assert after < 0.8 * before
    if importlib.util.find_spec("spconv"):
        assert numbers(r"\(1, 2, 200, 176, 128\) is within (\S+) of spconv", output) < 1e-5


def test_points_without_a_position_are_left_out(points, tmp_path):
    np.insert(points, 5, np.nan, axis=0).tofile(path := tmp_path / "scan.bin")
    assert_equal(scans.read_kitti(path), points)


OTHER_LAYOUTS = {
    "empty": lambda points: b"",
    "cut": lambda points: points.tobytes()[:-6],
    "three-columns": lambda points: points[:400, :3].tobytes(),
    "five-columns": lambda points: np.pad(points[:400], [(0, 0), (0, 1)]).tobytes(),
    "float64": lambda points: points.astype(np.float64).tobytes(),
    "big-endian": lambda points: points.astype(">f4").tobytes(),
    "millimetres": lambda points: (points * np.float32([1e3, 1e3, 1e3, 1])).tobytes(),
    "text": lambda points: b"1.5 2.5 3.5 0.5\n" * 99,
}


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_another_layout_is_refused(layout, points, tmp_path):
    (path := tmp_path / "scan.bin").write_bytes(OTHER_LAYOUTS[layout](points))
    with pytest.raises(ValueError, match="rows of four float32"):
        scans.read_kitti(path)


def test_a_scan_outside_the_bounds_is_refused(points):
    with pytest.raises(ValueError, match="none of its points lies within"):
        scans.voxelize(-points, scans.KITTI_VOXEL, scans.KITTI_BOUNDS)
