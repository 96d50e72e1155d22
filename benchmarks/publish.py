"""Writes the tables and the chart of docs/benchmarks.md from the runs in docs/runs.

Run it as `python -m benchmarks.publish`. A table stands between `<!-- table: NAME -->` and
`<!-- end -->`.
"""

import dataclasses
import pathlib
import re
import sys
from collections.abc import Callable, Iterable, Sequence

from benchmarks.harness import results
from benchmarks.harness.results import RIVALS, Result, Run

DOCS = pathlib.Path(__file__).resolve().parents[1] / "docs"
PAGE, CHART = DOCS / "benchmarks.md", DOCS / "benchmarks.png"
MODELS = "ddpm", "unet", "transformer", "qat"  # How the names of whole models start.


class UnusableRun(Exception):
    """A stored run lacks something that its table needs."""

    def __init__(self, name: str, fault: str, remedy: str = "Measure it again, to the end") -> None:
        super().__init__(f"{_path(name)} {fault}. {remedy}.")


def _path(name: str) -> pathlib.Path:
    return DOCS / "runs" / f"{name}.json"


def _load(name: str) -> Run:
    run = results.load(_path(name))
    if run.interruption:
        raise UnusableRun(name, f"is a run that was {run.interruption}")
    if not run.results:
        raise UnusableRun(name, "has no results")
    for result in run.results:
        if not any(each.role == "ours" for each in result.measurements):
            raise UnusableRun(name, f"has no measurement of jax_ops for {result.label}")
    return run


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
        if retuned.label not in default:
            fault = f"lacks {retuned.label}, which {_path('retuned').name} has"
            raise UnusableRun("standard", f"{fault}, so it may have been interrupted")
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
        if len(result.measurements) != 2 or not all(each.times for each in result.measurements):
            raise UnusableRun("variants", f"must time {result.label} beside exactly one variant")
        ours, other = result.measurements
        figures = ours.median * 1e3, ours.median / other.median
        rows.append([result.label, result.description, other.name, *map(_number, figures)])
    return _markdown(["Workload", "Input", "Variant", "Time, ms", "Over the variant's"], rows)


def _memory() -> str:
    rows = []
    for result in _load("memory").results:
        ours = result.measurements[0]
        rivals = [each for each in result.measurements if each.role in RIVALS]
        if ours.saved is None or not result.input_bytes:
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
    # Every op has as many shapes as the others, and each shape has two sizes.
    most = max(map(len, kinds.values()))
    rows = []
    for kind, cases in kinds.items():
        times = [ours.median for result in cases if (ours := result.best("ours"))]
        if len(times) != most or len(times) % 2:
            fault = f"has only {len(times)} times for {kind}, up to {cases[-1].label}"
            raise UnusableRun("odd", f"{fault}, so it may have been interrupted")
        worst = min(cases, key=lambda result: result.lead() or 0)
        growth = max(large / small for small, large in zip(times[::2], times[1::2], strict=True))
        rows.append([kind, _number(worst.lead()), worst.description, _number(growth)])
    return _markdown(["Op", "Least lead", "On", "Most growth"], rows)


# Each table's run, and what makes it.
TABLES: dict[str, tuple[str, Callable[[], str]]] = {
    "ops": ("standard", lambda: _standard(models=False)),
    "models": ("standard", lambda: _standard(models=True)),
    "neighbours": ("neighbours", lambda: _speeds(_load("neighbours").results)),
    "half": ("bfloat16", lambda: _speeds(_load("bfloat16").results)),
    "allocators": ("retuned", _allocators),
    "variants": ("variants", _variants),
    "memory": ("memory", _memory),
    "odd": ("odd", _odd_shapes),
}


def _row_names(table: str) -> list[str]:
    return re.findall(r"^\| (.+?) \|", table, flags=re.M)[1:]


def with_tables(page: str) -> str:
    """No row leaves the page, since a part of a suite looks like a whole run."""

    def table(match: re.Match[str]) -> str:
        run, make = TABLES[match[1]]
        made = make()
        if lost := [name for name in _row_names(match[0]) if name not in _row_names(made)]:
            raise UnusableRun(
                run,
                f"gives no row for {'; '.join(lost)}, so it may have been interrupted",
                "Measure it again, to the end, or delete from the page any row that is to go",
            )
        return f"<!-- table: {match[1]} -->\n\n{made}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", table, page, flags=re.S)


def main() -> None:
    from benchmarks.reporting import chart  # Here, since only it needs matplotlib.

    try:
        page = with_tables(PAGE.read_text("utf-8"))
    except (results.UnreadableFile, UnusableRun) as error:
        sys.exit(f"benchmarks.publish: {error}")
    chart.draw(_load("standard"), CHART)
    PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
