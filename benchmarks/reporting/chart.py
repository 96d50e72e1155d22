"""Results as a picture: bars of speed-ups, or curves for a sweep."""

import pathlib
from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.harness.results import RIVALS, Result, Run

_COLOURS = {
    "ours": "#d55e00",
    "plain": "#0072b2",
    "twin": "#56b4e9",
    "peer": "#e69f00",
    "compiled": "#009e73",
    "floor": "#777777",
}


def draw(run: Run, path: pathlib.Path) -> None:
    timed = [result for result in run.results if result.best("ours")]
    if not timed:
        raise ValueError("no workload was timed")
    figure = _curves(timed) if all(result.size for result in timed) else _bars(timed)
    device = run.machine.get("device", "")
    if device == "CPU":
        device = "{} cores of {}".format(*map(run.machine.get, ("cores", "processor")))
    title = f"Forward and backward on {device} ({run.machine.get('kernels')})"
    if run.machine.get("freed memory") == "kept in the heap":
        title += ", with a retuned allocator"
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def _bars(results: Sequence[Result]) -> Figure:
    bars = [(result, rival) for result in results if (rival := result.best_rival())]
    if not bars:
        raise ValueError("no workload has a rival to draw")
    figure = Figure(figsize=(8, 1.3 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (result, rival) in enumerate(bars):
        lead = result.lead() or 1
        # The twin is plain JAX too.
        role = "plain" if rival.role == "twin" else rival.role
        name = rival.name.partition(",")[0] if role == "peer" else RIVALS[role]
        axes.barh(place, lead - 1, 0.8, left=1, color=_COLOURS[role])
        text = f" {lead:.{lead < 10:d}f}\N{MULTIPLICATION SIGN} {name}"
        axes.text(max(lead, 1), place, text, va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(bars)), [result.label for result, _ in bars])
    label = "How many times as fast jax_ops is as its best rival"
    axes.set(xscale="log", ylim=(len(bars), -1), xlabel=label)
    axes.set_xlim(right=axes.get_xlim()[1] * 2.5)  # Room for the longest bar's text.
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _curves(results: Sequence[Result]) -> Figure:
    sweeps: dict[str, list[Result]] = {}
    for result in results:
        sweeps.setdefault(f"{result.name}, {result.dtype}", []).append(result)
    across = min(len(sweeps), 3)
    down = -(-len(sweeps) // across)
    figure = Figure(figsize=(max(3.6 * across, 6), 2.9 * down + 0.4), layout="constrained")
    for index, (title, sweep) in enumerate(sweeps.items(), 1):
        axes = figure.add_subplot(down, across, index)
        for role, label in {"ours": "jax_ops", **RIVALS, "floor": "floor"}.items():
            if points := [(r.input_bytes, b.median * 1e3) for r in sweep if (b := r.best(role))]:
                axes.loglog(*zip(*points, strict=True), ".-", color=_COLOURS[role], label=label)
        axes.set(title=title, xlabel="Bytes of input", ylabel="ms")
        axes.legend(fontsize=8)
    return figure
