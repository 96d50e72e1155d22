"""Results as text."""

import statistics
from collections.abc import Sequence

from benchmarks.harness.results import Measurement, Result, Run


def heading(run: Run) -> str:
    return "\n".join(
        [
            "; ".join(f"{key}: {value}" for key, value in run.machine.items()),
            ", ".join(f"{name} {version}" for name, version in run.libraries.items()),
            "Times are medians in ms, with half their range. A step is the forward pass with all "
            "gradients.\nMemory is in units of the input: saved for the backward pass, temporary "
            "in XLA's plan, and at a step's peak,\nwhich is measured with MALLOC_ARENA_MAX=1.",
        ]
    )


def table(result: Result) -> str:
    ours, work = result.best("ours"), result.work

    def row(each: Measurement) -> list[str]:
        cells = [each.name, timing(each.forward), timing(each.step)]
        cells.append(number(each.median / ours.median) if ours and each.times else "")
        if work:
            amount = work.step if each.step else work.forward
            cells.append(number(amount / each.median / per) if each.times else "")
        cells.append(f"{each.compile * 1e3:.0f}" if each.compile else "")
        return cells + [_memory(size, result) for size in (each.saved, each.temporary, each.peak)]

    prefix, per = ("M", 1e6) if work and work.unit == "point" else ("G", 1e9)
    titles = ["", "forward", "step", "/ jax_ops", *([f"{prefix}{work.unit}/s"] if work else [])]
    titles += ["compile", "saved", "temporary", "peak"]
    lines = [f"\n{result.label}: {result.description}"]
    lines.append(columns([titles, *map(row, result.measurements)]))
    return "\n".join(lines + [f"  {name}: missing: {why}" for name, why in result.missing.items()])


def summary(results: Sequence[Result]) -> str:
    rows = [["", "ms", "lead", "best rival", "/ floor", "peak"]]
    for result in results:
        if ours := result.best("ours"):
            rival, floor = result.best_rival(), result.speed_up("floor")
            cells = [number(ours.median * 1e3), number(result.lead()), rival.name if rival else ""]
            rows.append(
                [result.label, *cells, number(floor and 1 / floor), _memory(ours.peak, result)]
            )
    if len(rows) == 1:
        return ""
    return "\nHow many times as fast jax_ops is as its best rival:\n" + columns(rows)


def growth(results: Sequence[Result]) -> str:
    """For each sweep, what multiplies from its second largest size to its largest."""
    sweeps: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda each: each.size or 0):
        if result.size and result.work and result.best("ours"):
            sweeps.setdefault(f"{result.name}, {result.dtype}", []).append(result)

    def figures(result: Result) -> list[float | None]:
        ours = result.best("ours")
        assert ours and result.work
        return [result.work.step, ours.median, ours.peak]

    rows = [["", "work", "time", "peak"]]
    for name, sweep in sorted(sweeps.items()):
        if len(sweep) > 1:
            pairs = zip(*map(figures, sweep[-2:]), strict=True)
            rows.append([name, *(number(new / old if old and new else None) for old, new in pairs)])
    return "\n\nGrowth over a sweep's last step:\n" + columns(rows) if len(rows) > 1 else ""


def number(value: float | None) -> str:
    """At least three digits, without an exponent."""
    if value is None:
        return ""
    return f"{value:.{sum(value < limit for limit in (100, 10, 1, 0.1))}f}"


def timing(times: Sequence[float]) -> str:
    if not times:
        return ""
    median = statistics.median(times)
    return f"{number(median * 1e3)} +-{(max(times) - min(times)) / 2 / median:>3.0%}"


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"<{widths[0]}", *(f">{width}" for width in widths[1:])]
    return "\n".join("  " + "  ".join(map(format, row, formats)).rstrip() for row in rows)


def _memory(size: int | None, result: Result) -> str:
    return "" if size is None or not result.input_bytes else f"{size / result.input_bytes:.2f}"
