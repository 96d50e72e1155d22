"""The README's table, which sums up how many times as fast each op is as its best rival.

Each workload of the runs below that was timed beside a rival counts in exactly one row.
"""

from collections.abc import Iterable

from benchmarks.harness.results import Result
from benchmarks.reporting import markdown
from benchmarks.reporting.markdown import Table, number
from benchmarks.reporting.stored_runs import StoredRuns

# The runs that compare times with the default allocator.
_COMMON = "standard", "fused", "voxels"
_RUNS = *_COMMON, "neighbours", "bfloat16", "odd"
# The rows, by how their workloads' names start.
_TITLES = {
    "prroi": "PrRoI pooling",
    "roi-align": "RoIAlign",
    "dropout": "Dropout",
    "resblock": "Residual block",
    "groupnorm": "GroupNorm + SiLU",
    "lsq": "LSQ",
    "octree": "Octree convolution and interpolation",
    "sparse-conv": "Octree convolution and interpolation",
    "octree-build": "Building an octree",
    "batchnorm": "`OctreeBatchNorm`",
    "unet": "Whole model: octree UNet",
    "backbone": "Whole model: SECOND's backbone on voxels",
    "transformer": "Whole model: transformer block",
    "resnet": "Fused model: ResNet-18, float and quantised",
    "ddpm": "Fused model: diffusion UNet",
    "vae": "Fused model: Stable Diffusion's VAE decoder",
    "mobilenet": "Fused model: MobileNetV2 blocks, against unfused JAX",
}


def _title(workload: str) -> str:
    """The longest start that fits decides. An op without a title goes by its own name."""
    starts = [start for start in _TITLES if workload.startswith(start)]
    return _TITLES[max(starts, key=len)] if starts else workload.partition("-")[0]


def _lead(run: str, result: Result) -> float | None:
    """An unfused model may still have our layers, so it is the rival only if there is no other."""
    over_others = list(filter(None, map(result.speed_up, ("peer", "compiled"))))
    return min(over_others) if run == "fused" and over_others else result.lead()


def _leads_by_title(runs: StoredRuns, names: Iterable[str]) -> dict[str, list[float]]:
    leads: dict[str, list[float]] = {}
    for name in names:
        for result in runs.load(name).results:
            if (lead := _lead(name, result)) is not None:
                leads.setdefault(_title(result.name), []).append(lead)
    return leads


def _span(leads: list[float]) -> str:
    least, most = number(min(leads, default=None)), number(max(leads, default=None))
    return least if least == most else f"{least} to {most}"


def _leads(runs: StoredRuns) -> str:
    common, every = _leads_by_title(runs, _COMMON), _leads_by_title(runs, _RUNS)
    rows = []
    for title in dict.fromkeys([*_TITLES.values(), *every]):
        if leads := every.get(title):
            rows.append([title, _span(common.get(title, [])), number(min(leads)), str(len(leads))])
    titles = "What", "Speed-up on common shapes", "In the worst case", "Cases timed"
    machine = runs.load("standard").machine
    place = f"Processor: {machine['processor']}, {machine['cores']} cores."
    return f"{markdown.table(titles, rows)}\n\n{place}"


TABLES = {"leads": Table("standard", _leads)}
