"""Photographs to fit on and to measure on, as `(count, 224, 224, 3)` bytes."""

import pathlib
from typing import Any, NamedTuple

import numpy as np
import skimage.data
import sklearn.datasets
from PIL import Image, ImageOps

from examples.pretrained.task import BadData, external

SIZE = 224  # As the model was trained.


class Photographs(NamedTuple):
    source: str
    seen: np.ndarray
    held_out: np.ndarray
    labels: np.ndarray | None = None  # Of those held out.


def load(folder: pathlib.Path | None, most_seen: int, most_held_out: int) -> Photographs:
    if folder is not None:
        files = _images_in(folder)
        np.random.default_rng(0).shuffle(files)  # type: ignore[arg-type]
        seen = min(most_seen, (len(files) + 1) // 2)
        held_out = files[seen:][:most_held_out]
        return Photographs(f"images in {folder}", _read(files[:seen]), _read(held_out))
    if imagenet := external("imagenet"):
        # A file's name is its class.
        files = _images_in(imagenet / "evaluation")[:most_held_out]
        labels = np.array([int(file.stem) for file in files])
        to_fit = _read(_images_in(imagenet / "calibration")[:most_seen])
        return Photographs("ImageNet photographs", to_fit, _read(files), labels)
    china, flower = sklearn.datasets.load_sample_images().images
    names = "astronaut", "coffee", "immunohistochemistry", "camera", "coins", "grass", "brick"
    first = [china, *(getattr(skimage.data, name)() for name in names)]
    second = [flower, skimage.data.chelsea(), skimage.data.rocket()]
    second.append(skimage.data.stereo_motorcycle()[0])
    source = "crops of the photographs in scikit-image and scikit-learn"
    rng = np.random.default_rng(0)
    parts = _random_crops(first, rng, most_seen), _random_crops(second, rng, most_held_out)
    return Photographs(source, *parts)


def _images_in(folder: pathlib.Path) -> list[pathlib.Path]:
    """Also those in its subfolders. Hidden files, as macOS puts beside images, are left out."""
    if not folder.is_dir():
        raise BadData(f"{folder} is not a folder")
    readable = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and file.suffix.lower() in readable
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    if len(files) < 2:
        raise BadData(
            f"{folder} must hold at least 2 images, such as JPEG or PNG: found {len(files)}"
        )
    return files


def _read(files: list[pathlib.Path]) -> np.ndarray:
    squares: list[Any] = []
    for file in files:
        try:
            with Image.open(file) as stored:
                image = ImageOps.exif_transpose(stored)
                if image.mode.startswith("I;16"):  # Pillow would clip it to white.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                elif image.mode in ("I", "F"):
                    raise OSError("its 32-bit values have no fixed range")
                # Pillow warns if a palette with transparency goes straight to RGB.
                squares.append(ImageOps.fit(image.convert("RGBA").convert("RGB"), (SIZE, SIZE)))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise BadData(f"cannot read the image {file}: {error}") from None
    return np.stack(squares)


def _random_crops(photographs: Any, rng: np.random.Generator, count: int) -> np.ndarray:
    """Squares of at least half a photograph's side. Half are mirrored."""
    crops = []
    for index in rng.integers(len(photographs), size=count):
        picture = Image.fromarray(photographs[index]).convert("RGB")
        side = min(picture.size) * rng.uniform(0.5, 1)
        left, top = (rng.uniform(0, extent - side) for extent in picture.size)
        crop = picture.resize((SIZE, SIZE), box=(left, top, left + side, top + side))
        crops.append(np.asarray(crop)[:, :: rng.choice([1, -1])])
    return np.stack(crops)
