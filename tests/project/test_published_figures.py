"""The README's figures come from the stored runs."""

import re
import shutil

import pytest

from benchmarks import publish
from benchmarks.harness import results


def test_the_readmes_table_is_that_of_the_stored_runs():
    page = publish.README.read_text("utf-8")
    assert "<!-- table: leads -->" in page
    assert publish.with_tables(page) == page, "run `python -m benchmarks.publish`"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A copy of the stored runs, from which `publish` writes copies of the pages."""
    shutil.copytree(publish.DOCS / "runs", tmp_path / "runs")
    monkeypatch.setattr(publish, "DOCS", tmp_path)
    for name in ("README", "PAGE", "CHART"):
        original = getattr(publish, name)
        shutil.copy(original, tmp_path)
        monkeypatch.setattr(publish, name, tmp_path / original.name)
    return tmp_path / "runs"


def store(path, leads):
    """A run in which each workload has this lead over its one rival."""
    made = []
    for name, lead in leads.items():
        ours = results.Measurement("jax_ops", "ours", step=[1.0])
        rival = results.Measurement("torch", "peer", step=[lead])
        made.append(results.Result(name, "float32", "", 4, None, [ours, rival], {}))
    results.save(results.Run("", {"processor": "Z80", "cores": "3"}, {}, made), path)


def test_each_row_has_the_common_range_and_the_worst_case_of_any_run(runs):
    store(runs / "standard.json", {"lsq-a": 4, "lsq-b": 2, "octree-32": 5, "octree-build": 7})
    store(runs / "neighbours.json", {"lsq-c": 50, "octree-build-room": 0.5, "newop-wide": 9})
    store(runs / "fused.json", {"lsq-d": 3})
    store(runs / "voxels.json", {"lsq-e": 3})
    store(runs / "bfloat16.json", {"lsq-a": 1.5})
    store(runs / "odd.json", {"sparse-conv-0": 0.25})
    table = publish.with_tables("<!-- table: leads --><!-- end -->")
    assert re.findall(r"^\| (.*) \|$", table, re.M)[1:] == [
        "LSQ | 2.00 to 4.0 | 1.50 | 6",
        "Octree convolution and interpolation | 5.0 | 0.25 | 2",
        "Building an octree | 7.0 | 0.50 | 2",
        "newop |  | 9.0 | 1",
    ]
    assert "Z80, 3 cores" in table


def test_the_command_brings_a_stale_readme_up_to_date(runs):
    current = publish.README.read_text("utf-8")
    stale = re.sub(r"\| Dropout \| [^|]+ \|", "| Dropout | 99 |", current)
    assert stale != current
    publish.README.write_text(stale, "utf-8")
    publish.main()
    assert publish.README.read_text("utf-8") == current
