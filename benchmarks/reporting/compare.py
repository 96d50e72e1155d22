"""Two runs side by side."""

from benchmarks.harness.results import Measurement, Result, Run
from benchmarks.reporting import report


def compare(old: Run, new: Run) -> str:
    before, after = old.machine | old.libraries, new.machine | new.libraries
    lines = [
        f"{key}: {before.get(key, 'none')} -> {after.get(key, 'none')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    first, second = ({result.label: result for result in run.results} for run in (old, new))
    rows = [["", "old ms", "new ms", "new / old", "old saved MB", "new saved MB", ""]]
    rows += [[label, *_cells(first.get(label), second.get(label))] for label in first | second]
    return "\n".join([*lines, report.columns(rows)])


def _cells(old: Result | None, new: Result | None) -> list[str]:
    a, b = _ours(old), _ours(new)
    ratio, verdict = None, ""
    if old is None or new is None:
        verdict = "only in the " + ("old" if old else "new")
    elif old.description != new.description:
        verdict = "not the same input"
    elif a.times and b.times:
        ratio, verdict = b.median / a.median, "within the spread"
        if min(b.times) > max(a.times) or max(b.times) < min(a.times):
            verdict = "SLOWER" if ratio > 1 else "faster"
    saved = (report.number(None if each.saved is None else each.saved / 1e6) for each in (a, b))
    return [report.timing(a.times), report.timing(b.times), report.number(ratio), *saved, verdict]


def _ours(result: Result | None) -> Measurement:
    found = (each for each in (result.measurements if result else []) if each.role == "ours")
    return next(found, Measurement("", ""))
