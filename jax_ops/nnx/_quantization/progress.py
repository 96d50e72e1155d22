"""The progress bar of whatever works through a model or its batches."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

_SECONDS_BEFORE_PROGRESS = 2


def progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    """Short work shows nothing."""
    return tqdm(items, title, leave=False, delay=_SECONDS_BEFORE_PROGRESS)


@contextlib.contextmanager
def stage(title: str) -> Iterator[None]:
    """For work that has no parts to count. It shows the time that has passed."""
    is_done, form = threading.Event(), "{desc}: {elapsed}"
    with tqdm(desc=title, bar_format=form, leave=False, delay=_SECONDS_BEFORE_PROGRESS) as line:

        def tick() -> None:
            while not is_done.wait(1):
                line.update()

        clock = threading.Thread(target=tick)
        clock.start()
        try:
            yield
        finally:
            is_done.set()
            clock.join()
