"""Markdown tables, and the marked places that they fill in a page."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.reporting.stored_runs import StoredRuns


class Table(NamedTuple):
    run: str  # The stored run that decides which rows it has.
    make: Callable[[StoredRuns], str]


def number(value: float | None) -> str:
    """Two decimals below 3, one below 100, and none above."""
    if value is None:
        return ""
    decimals = 2 if value < 3 else 1 if value < 100 else 0
    return f"{value:.{decimals}f}"


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def fill(page: str, tables: Mapping[str, Table], runs: StoredRuns) -> str:
    """The page with each table made anew, between `<!-- table: NAME -->` and `<!-- end -->`.

    No row may leave the page, since the file of a part of a suite looks like that of a whole run.
    """

    def replacement(place: re.Match[str]) -> str:
        name = place[1]
        made = tables[name].make(runs)
        if lost := [row for row in _row_names(place[0]) if row not in _row_names(made)]:
            raise runs.unusable(
                tables[name].run,
                f"gives no row for {'; '.join(lost)}, so it may have been interrupted",
                "Measure it again, to the end, or delete from the page any row that is to go",
            )
        return f"<!-- table: {name} -->\n\n{made}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", replacement, page, flags=re.S)


def _row_names(text: str) -> list[str]:
    return re.findall(r"^\| (.+?) \|", text, flags=re.M)[1:]
