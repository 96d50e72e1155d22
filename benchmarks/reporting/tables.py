"""The tables of docs/benchmarks.md."""

import dataclasses
import statistics
from collections.abc import Iterable

from benchmarks.harness.results import RIVALS, Measurement, Result
from benchmarks.reporting import markdown
from benchmarks.reporting.markdown import Table, number
from benchmarks.reporting.stored_runs import StoredRuns

_MODELS = "unet", "transformer"  # How the names of whole models start.


def _speeds(results: Iterable[Result]) -> str:
    """One row for each case, against its best rival."""
    rows = []
    for result in results:
        if (ours := result.best("ours")) and (rival := result.best_rival()):
            floor = result.speed_up("floor")
            figures = ours.median * 1e3, result.lead(), floor and 1 / floor
            time, lead, over_floor = map(number, figures)
            names = {"twin": "Our twin", "plain": f"Plain JAX: {rival.name}"}
            name = names.get(rival.role, rival.name)
            rows.append([result.label, result.description, time, lead, name, over_floor])
    titles = "Workload", "Input", "Step, ms", "Lead", "Best rival", "Over the floor"
    return markdown.table(titles, rows)


def _single_ops(runs: StoredRuns) -> str:
    return _speeds(r for r in runs.load("standard").results if not r.name.startswith(_MODELS))


def _whole_models(runs: StoredRuns) -> str:
    return _speeds(r for r in runs.load("standard").results if r.name.startswith(_MODELS))


def _allocators(runs: StoredRuns) -> str:
    default = {result.label: result for result in runs.load("standard").results}
    rows = []
    for retuned in runs.load("retuned").results:
        if retuned.label not in default:
            fault = f"lacks {retuned.label}, which retuned.json has"
            raise runs.unusable("standard", f"{fault}, so it may have been interrupted")
        # Only the contestants of both runs count, or the leads would be over different rivals.
        names, usual = {each.name for each in retuned.measurements}, default[retuned.label]
        shared = [each for each in usual.measurements if each.name in names]
        pair = dataclasses.replace(usual, measurements=shared), retuned
        times = [ours.median * 1e3 for result in pair if (ours := result.best("ours"))]
        leads = [result.lead() for result in pair]
        rows.append([retuned.label, *map(number, (*times, *leads))])
    titles = "Workload", "Step, ms", "Step, retuned", "Lead", "Lead, retuned"
    return markdown.table(titles, rows)


def _variants(runs: StoredRuns) -> str:
    rows = []
    for result in runs.load("variants").results:
        if len(result.measurements) != 2 or not all(each.times for each in result.measurements):
            raise runs.unusable("variants", f"must time {result.label} beside exactly one variant")
        ours, other = result.measurements
        figures = ours.median * 1e3, ours.median / other.median
        rows.append([result.label, result.description, other.name, *map(number, figures)])
    return markdown.table(["Workload", "Input", "Variant", "Time, ms", "Over the variant's"], rows)


def _memory(runs: StoredRuns) -> str:
    rows = []
    for result in runs.load("memory").results:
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
    titles = "Workload", "Saved", "Rivals", "Temporary", "Rivals", "Peak", "Rivals"
    return markdown.table(titles, rows)


def _odd_shapes(runs: StoredRuns) -> str:
    """The worst of each kind."""
    kinds: dict[str, list[Result]] = {}
    for result in runs.load("odd").results:
        kinds.setdefault(result.name.rpartition("-")[0], []).append(result)
    # Every op has as many shapes as the others, and each shape has two sizes.
    most = max(map(len, kinds.values()))
    rows = []
    for kind, cases in kinds.items():
        times = [ours.median for result in cases if (ours := result.best("ours"))]
        if len(times) != most or len(times) % 2:
            fault = f"has only {len(times)} times for {kind}, up to {cases[-1].label}"
            raise runs.unusable("odd", f"{fault}, so it may have been interrupted")
        worst = min(cases, key=lambda result: result.lead() or 0)
        growth = max(large / small for small, large in zip(times[::2], times[1::2], strict=True))
        rows.append([kind, number(worst.lead()), worst.description, number(growth)])
    return markdown.table(["Op", "Least lead", "On", "Most growth"], rows)


def _packed(runs: StoredRuns) -> str:
    """Our lead over the fastest of each family, by how its members' names start."""
    families = {
        "Float": ("float",),
        "Twin": ('implementation="xla"',),
        "XLA's integers": ("XLA's integers",),
        "onnxruntime": ("onnxruntime", "MatMulNBits, exact"),
        "With 8-bit inputs": ("MatMulNBits, 8-bit",),
        "Streaming": ("floor",),
    }
    rows = []
    for result in runs.load("packed").results:
        ours, *others = (each for each in result.measurements if each.times)
        leads = (
            min(
                (each.median / ours.median for each in others if each.name.startswith(starts)),
                default=None,
            )
            for starts in families.values()
        )
        rows.append([result.label, *map(number, (ours.median * 1e3, *leads))])
    return markdown.table(["Workload", "Time, ms", *families], rows)


def _fused(runs: StoredRuns) -> str:
    """A variant is another model that was fused, so it has a row against the same peers."""
    rows = []
    for result in runs.load("fused").results:
        ours, plain, variant = (result.best(role) for role in ("ours", "plain", "variant"))
        peers = [each for each in result.measurements if each.role == "peer"]
        in_torch = [each for each in peers if each.name.startswith("torch")]
        others = [
            min(in_torch, key=lambda each: each.median, default=None),
            result.best("compiled"),
            next((each for each in peers if each not in in_torch), None),
        ]
        if ours:
            rows.append([result.label, result.description, *_fused_figures(ours, plain, others)])
        if variant:
            figures = _fused_figures(variant, None, others)
            rows.append([f"{result.label}-plain", variant.name, *figures])
    titles = "Workload", "Model", "Time, ms", "Unfused", "torch", "`torch.compile`", "onnxruntime"
    return markdown.table([*titles, "Temporaries, MB", "Compiling, s"], rows)


def _fused_figures(
    own: Measurement, plain: Measurement | None, others: list[Measurement | None]
) -> list[str]:
    leads = [each.median / own.median if each else None for each in (plain, *others)]
    both = [each for each in (own, plain) if each]
    megabytes = " / ".join(number(each.temporary and each.temporary / 1e6) for each in both)
    seconds = " / ".join(number(each.compile) for each in both)
    return [*map(number, (own.median * 1e3, *leads)), megabytes, seconds]


def _voxels(runs: StoredRuns) -> str:
    rows = []
    for result in runs.load("voxels").results:
        ours, tables, peer = (result.best(role) for role in ("ours", "variant", "peer"))
        if not (ours and tables and peer):
            raise runs.unusable("voxels", f"must time {result.label} beside its tables and spconv")
        forward, of_tables, of_peer = (
            statistics.median(own.forward) for own in (ours, tables, peer)
        )
        figures = [forward * 1e3, of_peer / forward, 100 * of_tables / forward]
        figures += [ours.median * 1e3, peer.median / ours.median]
        rows.append([result.label, result.description, *map(number, figures)])
    titles = "Workload", "Scan", "Forward, ms", "Lead", "Tables, %", "Step, ms", "Lead"
    return markdown.table(titles, rows)


TABLES = {
    "ops": Table("standard", _single_ops),
    "models": Table("standard", _whole_models),
    "neighbours": Table("neighbours", lambda runs: _speeds(runs.load("neighbours").results)),
    "half": Table("bfloat16", lambda runs: _speeds(runs.load("bfloat16").results)),
    "allocators": Table("retuned", _allocators),
    "variants": Table("variants", _variants),
    "memory": Table("memory", _memory),
    "fused": Table("fused", _fused),
    "voxels": Table("voxels", _voxels),
    "packed": Table("packed", _packed),
    "odd": Table("odd", _odd_shapes),
}
