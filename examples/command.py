"""What the examples' command lines share."""

import argparse
import pathlib

from matplotlib.figure import Figure


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog=f"python -m examples.{name}", description=description)
    default = pathlib.Path("build", "examples", f"{name}.png")
    made.add_argument("--out", type=_picture, default=default, help=f"default: {default}")
    return made


def _picture(text: str) -> pathlib.Path:
    if (path := pathlib.Path(text)).suffix.lower() not in (".png", ".jpg", ".pdf", ".svg"):
        raise argparse.ArgumentTypeError(f"must end in .png, .jpg, .pdf or .svg, got {text!r}")
    return path


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def save(figure: Figure, path: pathlib.Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"Drew {path}")
