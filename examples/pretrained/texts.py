"""Text to fit on and to measure on, as rows of tokens."""

import pathlib
import pydoc_data.topics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from examples.pretrained.task import BadData, external

# A text is cut to so many characters for each token that is wanted, before it is encoded.
_MOST_CHARACTERS_IN_A_TOKEN = 32


class Rows(NamedTuple):
    source: str
    seen: np.ndarray
    held_out: np.ndarray


def load(
    file: pathlib.Path | None,
    encode: Callable[[str], list[int]],
    length: int,
    most_seen: int,
    most_held_out: int,
) -> Rows:
    def rows_of(text: str, most: int) -> np.ndarray:
        tokens = encode(text[: most * length * _MOST_CHARACTERS_IN_A_TOKEN])
        count = min(len(tokens) // length, most)
        return np.array(tokens[: count * length], np.int32).reshape(count, length)

    if file is None and (wikitext := external("wikitext")):
        seen = rows_of(read(wikitext / "valid.txt"), most_seen)
        return Rows("WikiText-2", seen, rows_of(read(wikitext / "test.txt"), most_held_out))
    rows = rows_of(read(file) if file else pythons_manual(), most_seen + most_held_out)
    if len(rows) < 2:
        raise BadData(f"{file} must hold at least {2 * length} tokens, and is shorter")
    first_held_out = len(rows) * most_seen // (most_seen + most_held_out)
    return Rows(str(file or "Python's manual"), rows[:first_held_out], rows[first_held_out:])


def read(file: pathlib.Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise BadData(f"cannot read {file} as text in UTF-8: {error}") from None
    if "\0" in text:
        raise BadData(f"cannot read {file} as text in UTF-8: it has zero bytes, as UTF-16 does")
    return text


def pythons_manual() -> str:
    """Topics repeat each other's paragraphs, and none may be both seen and held out."""
    text = "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
    return "\n".join(paragraph for paragraph in paragraphs if len(paragraph) > 200)
