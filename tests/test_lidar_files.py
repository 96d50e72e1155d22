"""The LiDAR example reads what people have, and names the file that it cannot use."""

import re

import laspy
import numpy as np
import plyfile
import pytest

from examples.lidar import crops, scans

# In UTM metres, where float32 would lose the centimetres.
POINTS = np.array([[512700.01, 5403547.02, 295.25], [512701.5, 5403548.25, 301.0]] * 2)
GROUND = np.array([True, False, True, True])


def write_ply(path, field="label", labels=GROUND, axes="xyz", **options):
    fields = [*((axis, "f8") for axis in axes), (field, "f4")]
    vertices = np.array([*zip(*POINTS.T, labels, strict=True)], fields)
    plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")], **options).write(path)


def write_commented_ply(path, encoding, **options):
    write_ply(path, comments=["COMMENT"], **options)
    comment = "relevé de façade, element 2".encode(encoding)
    path.write_bytes(path.read_bytes().replace(b"COMMENT", comment))


def write_ply_with_carriage_returns(path):
    write_ply(path)
    header, end, body = path.read_bytes().partition(b"end_header\n")
    path.write_bytes((header + end).replace(b"\n", b"\r") + body)


def write_las(path, classes=GROUND * -4 + 6, point_format=3, withheld=(0, 0, 0, 0)):
    data = laspy.create(point_format=point_format)
    data.header.offsets, data.header.scales = POINTS.min(0), [0.01] * 3
    data.xyz, data.classification = POINTS, np.uint8(classes)
    data.withheld = np.uint8(withheld)
    data.write(path)


def write_npz(path, **arrays):
    with path.open("wb") as file:
        np.savez(file, **{"points": POINTS} | arrays)


def cut_short(path, write, missing):
    write(path)
    path.write_bytes(path.read_bytes()[:-missing])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npz", lambda path: write_npz(path, labels=GROUND)),
        ("a b.NPZ", lambda path: write_npz(path, Label=np.float32(GROUND)[:, None])),
        ("a.ply", write_ply),
        ("a.ply", lambda path: write_ply(path, text=True)),
        (
            "a.ply",
            lambda path: write_ply(path, "scalar_Classification", 1 + GROUND, byte_order=">"),
        ),
        ("a.ply", lambda path: write_ply(path, "LABEL", axes="XYZ")),
        ("a.ply", lambda path: write_commented_ply(path, "utf-8", text=True)),
        ("a.ply", lambda path: write_commented_ply(path, "cp1252")),
        ("a.ply", write_ply_with_carriage_returns),
        ("a.npz", lambda path: write_npz(path, labels=GROUND, notes=np.array([{}]))),
        ("a.las", write_las),
        ("a.LAZ", lambda path: write_las(path, point_format=6)),
    ],
)
def test_formats(name, write, tmp_path):
    write(tmp_path / name)
    for other in ("._a.npz", "notes.txt"):
        (tmp_path / other).write_text("not a cloud")
    (scan,) = scans.read_folder(tmp_path)
    np.testing.assert_allclose(scan.points, POINTS, rtol=0, atol=1e-6)
    assert scan.ground.tolist() == GROUND.tolist()


def test_a_tile_may_be_all_roof_and_unclassified_points_are_left_out(tmp_path):
    write_las(tmp_path / "roof.las", [6, 6, 0, 6])
    with pytest.raises(scans.ScanError, match="has no ground point"):
        scans.read_folder(tmp_path)
    write_las(tmp_path / "field.las")
    assert scans.read_folder(tmp_path)[1].ground.tolist() == [False] * 3


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.las", lambda path: write_las(path, withheld=[0, 0, 1, 0])),
        ("a.laz", lambda path: write_las(path, point_format=6, withheld=[0, 0, 1, 0])),
        ("a.npz", lambda path: write_npz(path, classification=[2, 6, 2, 2], Withheld=[0, 0, 1, 0])),
    ],
)
def test_withheld_points_are_left_out_with_a_word(name, write, tmp_path, capsys):
    write(tmp_path / name)
    assert scans.read(tmp_path / name).ground.tolist() == [True, False, True]
    assert "left out 1 of 4 points as withheld, of class 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("classes", "ground_label", "ground", "word"),
    [
        ([1, 0, 1, 1], 1, [1, 0, 1, 1], ""),
        ([5, 0, 3, 5], 5, [1, 0, 0, 1], ""),
        ([2, 0, 2, 2], None, [1, 0, 1, 1], "of class 0, count as objects"),
        ([2, 0, 6, 2], None, [1, 0, 1], "left out 1 of 4 points as never classified"),
    ],
)
def test_class_zero_never_goes_silently(classes, ground_label, ground, word, tmp_path, capsys):
    write_las(tmp_path / "a.las", classes)
    assert scans.read(tmp_path / "a.las", ground_label).ground.tolist() == ground
    assert word in capsys.readouterr().err


def test_the_grounds_label_can_be_named(tmp_path):
    write_npz(tmp_path / "a.npz", labels=[0, 1, 0, 7])
    assert scans.read(tmp_path / "a.npz", 0).ground.tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        *(
            (f"a.{end}", lambda path: path.write_text(""), "cannot be read")
            for end in ("npz", "ply", "las")
        ),
        ("a.ply", lambda path: cut_short(path, write_ply, 9), "cannot be read"),
        ("a.las", lambda path: cut_short(path, write_las, 34), "is cut short: it has 3 of 4"),
        ("a.las", lambda path: write_las(path, withheld=[1] * 4), "has only withheld points"),
        ("a.ply", lambda path: write_ply(path, axes="xyw"), "has no field z, only x, y, w"),
        ("a.npz", write_npz, "is unlabelled: it has none of labels"),
        ("a.ply", lambda path: write_ply(path, "intensity"), "is unlabelled: .*x, y, z, intensity"),
        ("a.las", lambda path: write_las(path, GROUND), "is unlabelled: .*label 2, only 0, 1"),
        ("a.npz", lambda path: write_npz(path, labels=GROUND + 1), "has the labels 1, 2: name"),
        ("a.npz", lambda path: write_npz(path, labels=[1]), "has 4 points, but labels of shape"),
        ("a.npz", lambda path: write_npz(path, points=POINTS.T, labels=GROUND), "must have points"),
        ("a.ply", lambda path: write_ply(path, labels=[1, 0, np.nan, 1]), "has 1 points whose"),
    ],
)
def test_a_bad_file_is_named(name, write, message, tmp_path):
    write(path := tmp_path / name)
    with pytest.raises(scans.ScanError, match=f"^{re.escape(str(path))} {message}"):
        scans.read_folder(tmp_path)


def test_a_folder_without_clouds(tmp_path):
    with pytest.raises(scans.ScanError, match="has no file that ends in"):
        scans.read_folder(tmp_path)
    with pytest.raises(scans.ScanError, match="missing is not a folder"):
        scans.read_folder(tmp_path / "missing")


def test_crops_cover_stray_and_repeated_points(rng):
    points = np.concatenate(
        [rng.uniform(0, 50, (300, 3)), np.zeros((99, 3)), [[1e6, 0, 0], [9, 9, 1e6]]]
    )
    covering = crops.Tile(scans.Scan("a", points, points[:, 2] < 9), 1.0, 40).cover()
    assert set(np.concatenate([crop.indices for crop in covering])) == set(range(len(points)))
    assert all(np.isfinite(crop.features).all() and len(crop.points) <= 40 for crop in covering)
    assert crops.build(covering).batch_size == len(covering)
