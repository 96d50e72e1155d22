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


def write_classes(path, classes, point_format=6, **flags):
    """A cloud whose x is each point's number. In a PLY or npz file, the flags keep their names."""
    points = np.arange(len(classes))[:, None] * np.float64([1, 0, 0])
    if path.suffix == ".npz":
        write_npz(path, points=points, classification=classes, **flags)
    elif path.suffix == ".ply":
        columns = dict(zip("xyz", points.T, strict=True), scalar_Classification=classes, **flags)
        vertices = np.array([*zip(*columns.values(), strict=True)], [(n, "f4") for n in columns])
        plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")]).write(path)
    else:
        data = laspy.create(point_format=point_format)
        data.xyz, data.classification = points, np.uint8(classes)
        for name, values in flags.items():
            data[name] = np.uint8(values)
        data.write(path)


def ground_and_objects(path, **options):
    """The numbers of the points that `write_classes` wrote."""
    scan = scans.read(path, **options)
    return [scan.points[own, 0].round().tolist() for own in (scan.ground, ~scan.ground)]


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


@pytest.mark.parametrize(
    ("name", "point_format"),
    [("a.las", 0), ("a.las", 3), ("a.las", 6), ("a.laz", 8), ("a.ply", None), ("a.npz", None)],
)
def test_each_class_means_what_the_specification_says(name, point_format, tmp_path, capsys):
    write_classes(tmp_path / name, range(23), point_format)
    ground, objects = ground_and_objects(tmp_path / name)
    assert ground == [2, 8, 11, 20]
    assert objects == [1, 3, 4, 5, 6, 9, 10, 13, 14, 15, 16, 17, 19, 21]
    said = capsys.readouterr().err
    assert "2 of 23 points as noise, of class 7, 18" in said and "overlap, of class 12" in said


CLASSES = [2, 6, 2, 2, 6, 1, 1, 2, 6]
WITHHELD = np.array([0, 0, 1, 0, 0, 0, 0, 0, 0])
OVERLAP = np.array([0, 0, 0, 1, 1, 1, 0, 0, 0])
KEY_POINT = np.array([0, 0, 0, 0, 0, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("a.las", "withheld overlap key_point"),
        ("a.npz", "withheld overlap key_point"),
        ("a.ply", "Withheld Overlap KeyPoint"),
        ("a.ply", "scalar_Withheld_Flag scalar_Overlap_Flag scalar_Keypoint_Flag"),
        ("a.ply", "scalar_[Classif]_Withheld_flag [Classif]_Overlap_flag [Classif]_Key-point_flag"),
        ("a.ply", "ClassFlags"),
        ("a.npz", "classification_flags"),
    ],
)
def test_flags_under_each_programs_names(name, fields, tmp_path):
    """A flagged point keeps its class, unless it is withheld, or overlap that has no class."""
    packed = 2 * KEY_POINT + 4 * WITHHELD + 8 * OVERLAP
    values = (WITHHELD, OVERLAP, KEY_POINT) if " " in fields else [packed]
    write_classes(tmp_path / name, CLASSES, **dict(zip(fields.split(), values, strict=True)))
    assert ground_and_objects(tmp_path / name) == [[0, 3, 7], [1, 4, 6, 8]]


def test_flags_that_share_the_classs_byte(tmp_path, capsys):
    flags = {"withheld": [0, 0, 1, 0], "key_point": [0, 0, 0, 1]}
    write_classes(tmp_path / "a.las", [2, 6, 2, 2], point_format=3, **flags)
    assert ground_and_objects(tmp_path / "a.las") == [[0, 3], [1]]
    write_classes(tmp_path / "bytes.ply", [2, 6, 130, 66])
    assert ground_and_objects(tmp_path / "bytes.ply") == [[0], [1]]
    assert "2 of 4 points as ambiguous" in capsys.readouterr().err
    for name in ("own.las", "own.ply"):  # The flags are elsewhere, so these are the user's classes.
        write_classes(tmp_path / name, [2, 6, 130, 66], withheld=[0] * 4)
        assert ground_and_objects(tmp_path / name) == [[0], [1, 2, 3]]


def test_noise_is_neither_a_label_nor_an_object_beside_class_zero(tmp_path):
    write_classes(tmp_path / "a.las", [2, 0, 7, 20])
    assert ground_and_objects(tmp_path / "a.las") == [[0, 3], [1]]
    write_classes(tmp_path / "a.las", [1, 1, 7])
    with pytest.raises(scans.ScanError, match="is unlabelled"):
        scans.read(tmp_path / "a.las")
    write_classes(tmp_path / "a.las", [18, 7])
    with pytest.raises(scans.ScanError, match="has only noise points"):
        scans.read(tmp_path / "a.las")


def test_a_scheme_with_another_ground_has_none_of_those_meanings(tmp_path):
    write_classes(tmp_path / "a.las", [1, 2, 7, 8])
    assert ground_and_objects(tmp_path / "a.las", ground_label=1) == [[0], [1, 2, 3]]


@pytest.mark.parametrize("name", ["a.npz", "a.ply"])
@pytest.mark.parametrize("field", ["label", "Class", "scalar_labels"])
def test_two_fields_of_labels_must_agree_or_be_chosen_between(name, field, tmp_path):
    write_classes(path := tmp_path / name, [2, 6, 7], **{field: [1, 0, 0]})
    assert ground_and_objects(path) == [[0], [1]]
    write_classes(path, [2, 6, 2], **{field: [0, 1, 1]})
    with pytest.raises(scans.ScanError, match=f"lassification and {field}, .*2 of 3.*label-field"):
        scans.read(path)
    assert ground_and_objects(path, label_field="classification") == [[0, 2], [1]]
    assert ground_and_objects(path, label_field=field) == [[1, 2], [0]]
    with pytest.raises(scans.ScanError, match="has no field truth, only"):
        scans.read(path, label_field="truth")


@pytest.mark.parametrize("other", ["b.pcd", "b.E57", "b.xyz", "b.las.gz"])
def test_a_cloud_in_another_format_stops_the_folder(other, tmp_path):
    write_las(tmp_path / "a.las")
    (tmp_path / other).write_text("1 2 3")
    with pytest.raises(scans.ScanError, match=f"has {other}, in a format that cannot be read"):
        scans.read_folder(tmp_path)


def test_whatever_else_is_not_read_is_named(tmp_path, capsys):
    write_las(tmp_path / "a.las")
    (tmp_path / "a.prj").write_text("")
    (tmp_path / "more").mkdir()
    assert [scan.name for scan in scans.read_folder(tmp_path)] == ["a"]
    assert re.findall(r"([\w.]+): not read", capsys.readouterr().err) == ["a.prj", "more"]


@pytest.mark.parametrize("other", ["tile.laz", "tile.ply", "tile.copc.laz"])
def test_two_clouds_of_one_name(other, tmp_path):
    for name in ("tile.las", other):
        write_classes(tmp_path / name, [2, 6])
    with pytest.raises(scans.ScanError, match="two clouds of one name") as refusal:
        scans.read_folder(tmp_path)
    assert "tile.las" in str(refusal.value) and other in str(refusal.value)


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
