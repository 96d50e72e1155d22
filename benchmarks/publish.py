"""Writes the tables and the chart of docs/benchmarks.md from the runs in docs/runs.

Run it as `python -m benchmarks.publish`. A table stands between `<!-- table: NAME -->` and
`<!-- end -->`.
"""

import dataclasses
import pathlib
import re
from collections.abc import Callable, Iterable, Sequence

from benchmarks import results
from benchmarks.results import RIVALS, Result, Run

DOCS = pathlib.Path(__file__).resolve().parents[1] / "docs"
PAGE, CHART = DOCS / "benchmarks.md", DOCS / "benchmarks.png"
MODELS = "ddpm", "unet", "transformer", "qat"  # How the names of whole models start.


def _load(name: str) -> Run:
    return results.load(DOCS / "runs" / f"{name}.json")


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.{sum(value < limit for limit in (100, 3))}f}"


def _markdown(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def _speeds(chosen: Iterable[Result]) -> str:
    """One row for each case, against its best rival."""
    rows = []
    for result in chosen:
        if (ours := result.best("ours")) and (rival := result.best_rival()):
            floor = result.speed_up("floor")
            figures = ours.median * 1e3, result.lead(), floor and 1 / floor
            time, lead, over_floor = map(_number, figures)
            names = {"twin": "Our twin", "plain": f"Plain JAX: {rival.name}"}
            name = names.get(rival.role, rival.name)
            rows.append([result.label, result.description, time, lead, name, over_floor])
    return _markdown(
        ["Workload", "Input", "Step, ms", "Lead", "Best rival", "Over the floor"], rows
    )


def _standard(models: bool) -> str:
    return _speeds(r for r in _load("standard").results if r.name.startswith(MODELS) == models)


def _allocators() -> str:
    default = {result.label: result for result in _load("standard").results}
    rows = []
    for retuned in _load("retuned").results:
        # Only the contestants of both runs count, or the leads would be over different rivals.
        names, usual = {each.name for each in retuned.measurements}, default[retuned.label]
        shared = [each for each in usual.measurements if each.name in names]
        pair = dataclasses.replace(usual, measurements=shared), retuned
        times = [ours.median * 1e3 for result in pair if (ours := result.best("ours"))]
        leads = [result.lead() for result in pair]
        rows.append([retuned.label, *map(_number, (*times, *leads))])
    return _markdown(["Workload", "Step, ms", "Retuned", "Lead", "Retuned"], rows)


def _variants() -> str:
    rows = []
    for result in _load("variants").results:
        ours, other = result.measurements
        figures = ours.median * 1e3, ours.median / other.median
        rows.append([result.label, result.description, other.name, *map(_number, figures)])
    return _markdown(["Workload", "Input", "Variant", "Time, ms", "Over the variant's"], rows)


def _memory() -> str:
    rows = []
    for result in _load("memory").results:
        ours = result.measurements[0]
        rivals = [each for each in result.measurements if each.role in RIVALS]
        if ours.saved is None:
            continue
        cells = []
        for figure in ("saved", "temporary", "peak"):
            of_rivals = (getattr(each, figure) for each in rivals)
            least = min((size for size in of_rivals if size is not None), default=None)
            for size in (getattr(ours, figure), least):
                cells.append("" if size is None else f"{size / result.input_bytes:.1f}")
        rows.append([result.label, *cells])
    return _markdown(["Workload", "Saved", "Rivals", "Temporary", "Rivals", "Peak", "Rivals"], rows)


def _odd_shapes() -> str:
    """The worst of each kind."""
    kinds: dict[str, list[Result]] = {}
    for result in _load("odd").results:
        kinds.setdefault(result.name.rpartition("-")[0], []).append(result)
    rows = []
    for kind, cases in kinds.items():
        worst = min(cases, key=lambda result: result.lead() or 0)
        times = [ours.median for result in cases if (ours := result.best("ours"))]
        growth = max(large / small for small, large in zip(times[::2], times[1::2], strict=True))
        rows.append([kind, _number(worst.lead()), worst.description, _number(growth)])
    return _markdown(["Op", "Least lead", "On", "Most growth"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "ops": lambda: _standard(models=False),
    "models": lambda: _standard(models=True),
    "neighbours": lambda: _speeds(_load("neighbours").results),
    "half": lambda: _speeds(_load("bfloat16").results),
    "allocators": _allocators,
    "variants": _variants,
    "memory": _memory,
    "odd": _odd_shapes,
}


def with_tables(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        return f"<!-- table: {match[1]} -->\n\n{TABLES[match[1]]()}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", table, page, flags=re.S)


def main() -> None:
    from benchmarks import chart  # Here, since only it needs matplotlib.

    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
    chart.draw(_load("standard"), CHART)


if __name__ == "__main__":
    main()
