"""What the pass has found, for people to read."""

import contextlib
import dataclasses
import os
import pathlib
import sys
from collections.abc import Iterable
from typing import NamedTuple

from jax_ops._fuse.graph import Node
from jax_ops._fuse.matches import Match, NearMiss

KINDS = "norm_conv", "group_norm_silu", "batch_norm", "conv", "max_pool"
# A layer's source is the line that calls into these packages.
_LIBRARIES = {"jax", "flax", "equinox", "haiku", "jax_ops"}


class Row(NamedTuple):
    kind: str
    source: str  # As "file.py:12".
    detail: str  # A match's shapes and what joins it, or the reason for a near miss.


@dataclasses.dataclass(frozen=True, repr=False)
class FusionReport:
    """What `fusion_report` gives. It prints as a table.

    Attributes:
        matches: A `(kind, source, detail)` for each layer that gets a kernel, in the program's
            order. One in a loop's body counts once.
        near_misses: The same for those that stay as they are. The detail is the reason.
    """

    matches: tuple[Row, ...]
    near_misses: tuple[Row, ...]

    @classmethod
    def of(cls, found: Iterable[Match | NearMiss]) -> "FusionReport":
        matches, near_misses = [], []
        for each in found:
            if isinstance(each, Match):
                matches.append(Row(each.kind, _source(each.anchor), each.description))
            else:
                near_misses.append(Row(each.kind, _source(each.anchor), each.reason))
        return cls(tuple(matches), tuple(near_misses))

    @property
    def counts(self) -> dict[str, int]:
        """How many matches it has of each kind.

        The kinds are "norm_conv", "group_norm_silu", "batch_norm", "conv" and "max_pool".
        """
        return {kind: sum(row.kind == kind for row in self.matches) for kind in KINDS}

    def __repr__(self) -> str:
        rows = *self.matches, *self.near_misses
        kinds, sources = (max((len(row[part]) for row in rows), default=0) for part in (0, 1))

        def lines(rows: Iterable[Row]) -> list[str]:
            return [
                f"  {kind:<{kinds}}  {source:<{sources}}  {rest}" for kind, source, rest in rows
            ]

        counts = ", ".join(f"{count} {kind}" for kind, count in self.counts.items() if count)
        table = [f"Fused: {counts or 'nothing'}", *lines(self.matches)]
        if self.near_misses:
            table += [f"Left alone: {len(self.near_misses)}", *lines(self.near_misses)]
        return "\n".join(table)


def _source(node: Node) -> str:
    for equation in (node.equation, *node.calls):
        traceback = equation.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if not _is_library(frame.file_name):
                return f"{os.path.basename(frame.file_name)}:{frame.line_num}"
    return "?"


def _is_library(file: str) -> bool:
    folders = [
        pathlib.Path(sys.modules[name].__file__ or "").parent
        for name in _LIBRARIES
        if name in sys.modules
    ]
    return file == contextlib.__file__ or any(map(pathlib.Path(file).is_relative_to, folders))
