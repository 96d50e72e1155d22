"""The progress bar of whatever works through a model or its batches."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

_SECONDS_BEFORE_PROGRESS = 2


def progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    """Short work shows nothing."""
    return tqdm(items, title, leave=False, delay=_SECONDS_BEFORE_PROGRESS)
