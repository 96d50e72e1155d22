"""The benchmark harness: what it checks, stores and reports. No test depends on a time."""

import dataclasses
import fcntl
import functools
import json
import operator
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import publish, suites
from benchmarks.harness import device_clock, heap, measure, peers, results, turns
from benchmarks.harness.workload import Contestant, Disagreement, Role, Workload, training_steps
from benchmarks.ops import (
    backbone,
    dropout,
    group_norm,
    lsq,
    models,
    octree_conv,
    odd_shapes,
    prroi,
    quantized_matmul,
    resnet,
)
from benchmarks.reporting import compare, report
from tests.support.data import DATA
from tests.support.processes import run_python

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

STORED = DATA / "benchmark_format_1.json"
SMALL = {e.name: e.make for e in suites.entries("sweep") if e.size == 1e-3} | {
    "dropout-axis": lambda dtype: dropout.workload(dtype, (40, 3, 50), axis=(0, 2)),
    "lsq-axis": lambda dtype: lsq.workload(dtype, (30, 5, 40), 1),
    "octree-stride": lambda dtype: octree_conv.convolution(dtype, 4, stride=2, size=1e-3),
    "octree-bias": lambda dtype: octree_conv.convolution(dtype, 4, size=1e-3, with_bias=True),
    "prroi-nchw": lambda dtype: prroi.workload(dtype, (2, 4, 9, 12), 3, (2, 6), 2, "NCHW"),
    "prroi-pyramid": lambda dtype: prroi.pyramid(dtype, (256, 256), 9),
    "roi-align": lambda dtype: prroi.roi_align(dtype, (2, 9, 12, 4), 3),
    "backbone": lambda dtype: backbone.workload(dtype, "kinect_bottles", 16),
    "packed": lambda dtype: quantized_matmul.workload(dtype, 3, widths=(64, 128), depth=2),
    "resnet": lambda dtype: resnet.workload(dtype, "inference", 2, 32),
    "transformer": lambda dtype: models.transformer(dtype, 8, 64, 64),
    **{
        f"odd-{name}": functools.partial(make, size=0.01)
        for name, make in odd_shapes.ODD.items()
        if name.endswith("-0")
    },
}


@pytest.fixture(autouse=True)
def _one_run_a_round(monkeypatch):
    monkeypatch.setattr(measure, "_ROUND_SECONDS", 0)


@pytest.mark.parametrize(
    ("name", "dtype_name"),
    [(name, "float32") for name in SMALL] + [(name, "bfloat16") for name in ("dropout", "lsq")],
)
@pytest.mark.filterwarnings("ignore:::spconv", "ignore:::torch")
def test_rivals_and_peers_agree_with_the_ops(name, dtype_name):
    found, missing = measure.measure(SMALL[name](dtype_name), 2, suites.ROLES["neighbours"])
    assert found[0].role == "ours" and {len(each.forward) for each in found} == {2}
    assert len(found) + len(missing) > 1
    assert all(reason.startswith(("not installed", "its strided")) for reason in missing.values())
    if absent := [name for name, reason in missing.items() if reason.startswith("not installed")]:
        pytest.skip(f"the rivals agree, but {', '.join(absent)} is not installed; see `make peers`")


@pytest.mark.parametrize(
    "wrong",
    [lambda x: x / 2, lambda x: x * np.nan, lambda x: x[::-1]],
    ids=["half", "nan", "order"],
)
def test_a_rival_with_another_result_is_refused(wrong, monkeypatch, capsys):
    steps = training_steps(lambda x, implementation="": x, {"wrong": wrong}, [jnp.arange(8.0)])
    entry = suites.Entry("copy", lambda _: Workload("", steps, 32))
    monkeypatch.setattr(suites, "entries", lambda _: [entry])
    monkeypatch.setattr(command, "start", lambda *_: results.Run("", {}, {}, []))
    assert command.main(["--rounds=1"]) == 1
    (row,) = re.findall(r"  wrong.*", capsys.readouterr().out)
    assert row.startswith("  wrong: missing: it differs from jax_ops")


def test_a_dropout_with_another_rate_or_a_second_mask_is_refused():
    ours, _, rival, *_ = dropout.workload("float32", (100, 100)).contestants
    y, dx = ours.step(*ours.arguments)
    rival.check((y, dx), None)
    half = dropout.workload("float32", (100, 100), rate=0.5).contestants[0]
    for wrong in (half.step(*half.arguments), (y, rival.step(*rival.arguments)[1])):
        with pytest.raises(Disagreement, match="it drops"):
            rival.check(wrong, None)
    with pytest.raises(Disagreement, match="is off by"):
        rival.check((y * 0.9, dx * 0.9), None)


def test_a_peer_that_is_absent_or_fails_is_shown_as_missing():
    def others():
        broken = Contestant("broken", Role.PEER, (), lambda: 1 / 0, jit=False)
        return [*peers.using("no_such_library", list), broken]

    ours = Contestant("jax_ops", Role.OURS, (1.0,), jnp.sin)
    found = measure.measure(Workload("", [ours], 4, peers=others), 1)
    text = report.table(results.Result("sine", "float32", "", 4, None, *found))
    assert "no_such_library: missing: not installed" in text
    assert "broken: missing: it fails with ZeroDivisionError" in text


def test_the_peak_counts_memory_that_was_freed_again():
    if (peak := heap.peak_bytes(lambda: np.ones(2**23).sum())) is None:
        pytest.skip("needs Linux and glibc")
    assert abs(peak - 2**26) < 2**23 and heap.peak_bytes(lambda: 0) < 2**23


@pytest.mark.parametrize(("arenas", "peak"), [("1", 5), ("", None), ("4", None)])
def test_no_peak_is_reported_that_another_arena_could_hide(arenas, peak, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", arenas)
    monkeypatch.setattr(heap, "peak_bytes", lambda run: 5)
    ours = Contestant("jax_ops", Role.OURS, (1.0,), jnp.sin)
    (found,), _ = measure.measure(Workload("", [ours], 2**30), 1)
    assert found.peak == (peak if jax.default_backend() == "cpu" else None)


def plane(name, lines):
    """A part of a profile, as text. `lines` has each line's events: name, start and end in ns."""
    names = sorted({event[0] for events in lines.values() for event in events})
    text = f'name: "{name}"'
    for number, label in enumerate(names, 1):
        text += f' event_metadata {{ key: {number} value {{ id: {number} name: "{label}" }} }}'
    for line, events in lines.items():
        text += f' lines {{ name: "{line}"'
        for label, start, end in events:
            times = f"offset_ps: {1000 * start} duration_ps: {1000 * (end - start)}"
            text += f" events {{ metadata_id: {names.index(label) + 1} {times} }}"
        text += " }"
    return f"planes {{ {text} }}"


def test_the_devices_clock_counts_only_the_time_that_it_is_busy():
    calls = [(f"timed call {number}", 100 * number, 100 * number + 99) for number in range(3)]
    streams = {
        "Stream #1(Compute)": [("a", 10, 20), ("b", 50, 60), ("a", 210, 217)],
        "Stream #2(Compute)": [("c", 12, 14), ("c", 55, 65)],
        "XLA Modules": [("step", 10, 65)],
    }
    text = plane("/host:CPU", {"python": calls}) + plane("/device:GPU:0", streams)
    assert device_clock.read(jax.profiler.ProfileData.from_text_proto(text), 3) == [25e-9, 0, 7e-9]


def test_the_profiler_marks_each_call(monkeypatch):
    monkeypatch.setattr(device_clock, "_covered", lambda _: 1e9)
    assert device_clock.busy_seconds([list, list]) == [1, 1]


def test_on_a_gpu_a_contestant_that_the_profiler_misses_says_so(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(peers, "synchronize", lambda: None)
    monkeypatch.setattr(device_clock, "busy_seconds", lambda calls: [3, 4, 0, 5, 6, 0])
    ours = Contestant("jax_ops", Role.OURS, (1.0,), jnp.sin, jnp.sin, time_factors=(1, 10))
    unseen = Contestant("other", Role.PEER, (1.0,), jnp.sin)
    (first, second), _ = measure.measure(Workload("", [ours, unseen], 4), 2)
    assert (first.name, first.forward, first.step) == ("jax_ops", [3, 5], [40, 60])
    assert second.name == "other (host's clock)" and len(second.forward) == 2


def test_processes_prepare_together_and_time_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_OPS_BENCHMARK_LOCK", str(tmp_path / "lock"))
    with open(tmp_path / "lock", "w") as other:
        with turns.take(alone=True), pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with turns.take(alone=False):
            fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)


def test_the_gpus_floor_counts_each_pass():
    workload = group_norm.GPU["groupnorm-vae"]("bfloat16", size=1e-3)
    assert workload.contestants[-1].time_factors == (3 / 2, 8 / 4)
    assert workload.work == results.Work("B", 3 * workload.input_bytes, 8 * workload.input_bytes)


def test_a_run_is_stored_drawn_and_shown_again(tmp_path, capsys):
    stored, chart = tmp_path / "run.json", tmp_path / "run.png"
    arguments = "octree-b", "lsq-w", "--against=twin", "--against=floor", "--rounds=2"
    arguments += "--device=cpu", "--dtype=float16", "--json", stored, "--chart", chart
    printed = run_python("-m", "benchmarks", *arguments, JAX_OPS_DATA="").stdout
    assert re.findall(r"^(\S+), float16: ", printed, re.M) == ["lsq-weights", "octree-build"]
    assert chart.read_bytes().startswith(b"\x89PNG")
    run = results.load(stored)
    assert run.machine["device"] == "CPU" and {"jax", "jax_ops"} <= run.libraries.keys()
    ours, twin, floor = run.results[0].measurements
    assert (ours.role, twin.role, floor.role) == ("ours", "twin", "floor")
    assert len(ours.forward) == len(ours.step) == 2 and ours.saved >= 2 * 1024 * 4096
    assert command.main(["--show", str(stored)]) == 0
    assert capsys.readouterr().out == printed


def test_format_1_opens_whole(tmp_path):
    results.save(results.load(STORED), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(STORED.read_text())


def made_up(*times, name="op", size=None):
    found = [
        results.Measurement(role, role, [each / 2 for each in seconds], list(seconds))
        for role, seconds in zip(("ours", "plain", "plain", "floor"), times, strict=False)
    ]
    work = results.Work("B", 4_000_000, 8_000_000)
    return results.Result(name, "float32", "", 1000, work, found, {}, size)


def test_rates_and_ratios_come_from_medians_and_the_best_rival():
    result = made_up([0.001, 0.002, 0.009], [0.010], [0.006], [0.001])
    assert report.table(result).splitlines()[3].split()[3:] == ["2.00", "+-200%", "1.00", "4.00"]
    assert report.summary([result]).split()[-5:] == ["op", "2.00", "3.00", "plain", "2.00"]
    result.measurements.append(results.Measurement("torch", "peer", [1], [0.001]))
    assert report.summary([result]).split()[-5:] == ["op", "2.00", "0.500", "torch", "2.00"]


def test_only_a_slow_rival_that_is_far_behind_is_timed_once(monkeypatch):
    seconds = {Role.OURS: 9, Role.TWIN: 3, Role.PLAIN: 1, Role.PEER: 1.5, Role.FLOOR: 9}
    monkeypatch.setattr(measure, "_time", lambda run: run())
    field = [Contestant("", role, [t], float, check=None, jit=False) for role, t in seconds.items()]
    found, _ = measure.measure(Workload("", field, 4), 3)
    assert [len(each.forward) for each in found] == [3, 1, 3, 3, 3]


def test_the_published_tables_are_those_of_the_stored_runs():
    page = publish.PAGE.read_text("utf-8")
    assert set(re.findall(r"<!-- table: (\w+)", page)) == set(publish.TABLES)
    assert publish.with_tables(page) == page, "run `python -m benchmarks.publish`"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A copy of the stored runs, from which `publish` writes a copy of the page."""
    shutil.copytree(publish.DOCS / "runs", tmp_path / "runs")
    shutil.copy(publish.PAGE, tmp_path)
    monkeypatch.setattr(publish, "DOCS", tmp_path)
    for name in ("PAGE", "CHART"):
        monkeypatch.setattr(publish, name, tmp_path / getattr(publish, name).name)
    return tmp_path / "runs"


def assert_not_published(path, cause):
    before = publish.PAGE.read_bytes()
    with pytest.raises(SystemExit, match=f"{re.escape(str(path))} .*{cause}"):
        publish.main()
    assert publish.PAGE.read_bytes() == before and not publish.CHART.exists()


@pytest.mark.parametrize("name", sorted({run for run, _ in publish.TABLES.values()}))
@pytest.mark.parametrize("kept", [0, 1, -2, -1])
def test_a_part_of_a_run_is_not_published(name, kept, runs):
    """These files do not say that they are unfinished."""
    run = results.load(path := runs / f"{name}.json")
    shown = [result for result in run.results if result.best("ours") or name == "memory"]
    results.save(dataclasses.replace(run, results=shown[:kept]), path)
    assert_not_published(path, "may have been interrupted" if kept else "has no results")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: "", "it is empty"),
        (lambda text: text[: len(text) // 2], "it is cut short"),
        (lambda text: '{"name": "a package"}', "it has no format number"),
        (lambda text: text.replace('"ours"', '"peer"'), "has no measurement of jax_ops"),
        (lambda text: STORED.read_text(), "beside exactly one variant"),
    ],
)
def test_a_damaged_or_foreign_run_is_not_published(change, cause, runs):
    path = runs / "variants.json"
    path.write_text(change(path.read_text()))
    assert_not_published(path, cause)


def test_an_interrupted_run_keeps_what_it_has_and_says_so(runs, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    first = Workload("", [Contestant("jax_ops", Role.OURS, (1.0,), jnp.sin)], 4)
    entries = [suites.Entry("first", lambda _: first), suites.Entry("second", interrupt)]
    monkeypatch.setattr(suites, "entries", lambda _: entries)
    monkeypatch.setattr(command, "start", lambda *_: results.Run("", {}, {}, []))
    path, said = runs / "standard.json", "is a run that was interrupted after 1 of 2 workloads"
    with pytest.raises(KeyboardInterrupt):
        command.main(["--rounds=1", f"--json={path}"])
    assert [result.name for result in results.load(path).results] == ["first"]
    for arguments in (["--show", path], ["--compare", STORED, path]):
        command.main(list(map(str, arguments)))
        assert f"{path} {said}, at second" in capsys.readouterr().out
    assert_not_published(path, said)


def test_an_interruption_while_saving_leaves_the_earlier_results(tmp_path, monkeypatch):
    def write_half(path, text):
        path.write_bytes(text[: len(text) // 2].encode())
        raise KeyboardInterrupt

    path = tmp_path / "run.json"
    shutil.copy(STORED, path)
    monkeypatch.setattr(type(path), "write_text", write_half)
    with pytest.raises(KeyboardInterrupt):
        results.save(results.Run("", {}, {}, []), path)
    assert results.load(path) == results.load(STORED)


def test_a_sweep_is_drawn_and_its_growth_reported(tmp_path, capsys):
    sweep = [made_up([size], [3 * size], size=size) for size in (0.1, 1)]
    results.save(results.Run("", {}, {}, sweep), tmp_path / "run.json")
    command.main(["--show", f"{tmp_path}/run.json", "--chart", f"{tmp_path}/run.svg"])
    assert "Bytes of input" in (tmp_path / "run.svg").read_text()
    assert capsys.readouterr().out.split()[-4:] == ["op,", "float32", "1.00", "10.0"]


def test_a_comparison_names_what_changed():
    before = {"a": [1, 2], "b": [1, 2], "c": [3, 4], "d": [1], "e": [1]}
    after = {"a": [3, 4], "b": [2, 3], "c": [1, 2], "d": [9], "f": [1]}
    old, new = ([made_up(t, name=name) for name, t in run.items()] for run in (before, after))
    new[3] = dataclasses.replace(new[3], description="another scan")
    runs = results.Run("", {}, {"jax": "1"}, old), results.Run("", {}, {"jax": "2"}, new)
    versions, _, *rows = compare.compare(*runs).splitlines()
    assert versions == "jax: 1 -> 2" and " 2.33 " in rows[0]
    assert [row.split("  ")[-1].strip() for row in rows] == [
        "SLOWER",
        "within the spread",
        "faster",
        "not the same input",
        "only in the old",
        "only in the new",
    ]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        command.main(list(map(str, arguments)))
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (["format"], 2, "its format is 2, and this release reads 1"),
        (["results"], {}, "run.results must be of type list"),
        (["results", 0], {}, "run.results[0] has no name"),
        (["results", 0, "measurements", 0, "step"], ["1"], "step[0] must be of type float"),
        (["results", 0, "measurements", 0, "step"], [0], "step[0] must be positive and finite"),
    ],
)
def test_a_damaged_file_is_refused(place, value, message, tmp_path, capsys):
    stored = json.loads(STORED.read_text())
    functools.reduce(operator.getitem, place[:-1], stored)[place[-1]] = value
    (tmp_path / "bad.json").write_text(json.dumps(stored))
    error = refusal(capsys, "--compare", STORED, tmp_path / "bad.json")
    assert "bad.json" in error and message in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no workload starts with 'nothing'"),
        (["--rounds=0"], "--rounds must be at least 1"),
        (["--json", "no/such/folder.json"], "cannot write no/such/folder.json"),
        (["--chart", "chart.txt"], "--chart must end in"),
        (["--show", "absent.json"], "cannot read absent.json"),
        (["--show", __file__], "as benchmark results"),
        (["--show", STORED, "lsq"], "take no names"),
        (["--list", "--rounds=2"], "--rounds goes only with a run"),
    ],
)
def test_a_mistake_is_refused_before_the_run(arguments, message, capsys):
    assert message in refusal(capsys, *arguments)
