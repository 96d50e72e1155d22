"""The images and texts that users give to the example on published models."""

import numpy as np
import pytest
from PIL import Image

from examples.pretrained import images, texts
from examples.pretrained.task import BadData

GREYS = np.add.outer(np.arange(224) // 2, np.arange(224) // 4).astype(np.uint8)
TEXT = "Caf\u00e9 au lait\nand tea\n"


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # As a phone that is held upright marks its pictures.
    Image.fromarray(np.rot90(GREYS)).save(path, exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: Image.fromarray(GREYS).save(path),
        lambda path: Image.fromarray(GREYS).convert("RGBA").save(path),
        lambda path: Image.fromarray(GREYS).convert("P").save(path, transparency=bytes(range(256))),
        lambda path: Image.fromarray(GREYS.astype(np.uint16) * 257).save(path),
        turned,
    ],
    ids=["grey", "alpha", "palette", "16 bits", "turned"],
)
def test_an_image_is_read_as_it_looks_and_other_files_are_left_out(save, tmp_path):
    (tmp_path / "cats").mkdir()
    for name in ("a.PNG", "cats/b.png"):
        save(tmp_path / name)
    for name in ("._a.PNG", "notes.txt", "Thumbs.db"):
        (tmp_path / name).write_text("no image")
    found = images.load(tmp_path, 9, 9)
    for part in (found.seen, found.held_out):
        np.testing.assert_array_equal(part, np.stack([GREYS] * 3, -1)[None])


def test_a_bad_folder_or_image_is_named(tmp_path):
    with pytest.raises(BadData, match="none is not a folder"):
        images.load(tmp_path / "none", 9, 9)
    Image.fromarray(GREYS).save(tmp_path / "whole.jpg")
    with pytest.raises(BadData, match="at least 2 images"):
        images.load(tmp_path, 9, 9)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:900])
    with pytest.raises(BadData, match=r"cut\.jpg: .*truncated"):
        images.load(tmp_path, 9, 9)


def load_text(path, length=4):
    return texts.load(path, lambda text: list(map(ord, text)), length, 4, 1)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_text_is_split_into_rows_that_are_seen_or_held_out(encoding, newline, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    rows = load_text(tmp_path / "a.txt")
    parts = ["".join(map(chr, part.ravel())) for part in (rows.seen, rows.held_out)]
    assert parts == [TEXT[:16], TEXT[16:20]]
    with pytest.raises(BadData, match="at least 40 tokens"):
        load_text(tmp_path / "a.txt", length=20)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_text_in_another_encoding_is_refused(encoding, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, encoding)
    with pytest.raises(BadData, match=r"a\.txt as text in UTF-8"):
        load_text(tmp_path / "a.txt")
