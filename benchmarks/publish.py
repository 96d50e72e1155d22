"""Writes the figures of the README and of docs/benchmarks.md from the runs in docs/runs.

Run it as `python -m benchmarks.publish`.
"""

import pathlib
import sys

from benchmarks.harness.results import UnreadableFile
from benchmarks.reporting import markdown, summary
from benchmarks.reporting.stored_runs import StoredRuns, UnusableRun
from benchmarks.reporting.tables import TABLES

ROOT = pathlib.Path(__file__).resolve().parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGE, CHART = DOCS / "benchmarks.md", DOCS / "benchmarks.png"


def with_tables(page: str) -> str:
    return markdown.fill(page, TABLES | summary.TABLES, StoredRuns(DOCS / "runs"))


def main() -> None:
    from benchmarks.reporting import chart  # Here, since only it needs matplotlib.

    try:
        pages = {path: with_tables(path.read_text("utf-8")) for path in (PAGE, README)}
    except (UnreadableFile, UnusableRun) as error:
        sys.exit(f"benchmarks.publish: {error}")
    chart.draw(StoredRuns(DOCS / "runs").load("standard"), CHART)
    for path, text in pages.items():
        path.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
