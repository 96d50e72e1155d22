"""The sample, the fingerprints and the rule on skips, which decide what CI means."""

import collections
import http.server
import re
import threading
import types

import pytest

from tests.support import fingerprints, registry, sampling, skips
from tests.support.builds import ROOT
from tests.support.drawing import providers
from tests.support.processes import run_python

CONTRACT = """
import pytest

def rows(name, count):
    marks = lambda op: [pytest.mark.op(op), pytest.mark.contract(count)]
    return pytest.mark.parametrize(name, [
        pytest.param((op, n), id=f"{op}-{n}", marks=marks(op))
        for op in ("lsq", "dropout") for n in range(count)
    ])

@rows("case", 9)
@pytest.mark.parametrize("kind", ["a", "b", "c"])
def test_transformation(case, kind): pass

@rows("case", 9)
@pytest.mark.numerics
def test_values(case): pass

@rows("edge", 5)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_edges(edge, dtype): pass

@pytest.mark.one_in(2)
@pytest.mark.parametrize("n", range(10))
def test_halved(n): pass
"""


@pytest.fixture
def run_alone(tmp_path):
    """Runs pytest on one file of the given source, with the two plug-ins and nothing else."""

    def run(source, *arguments, **variables):
        (tmp_path / "test_file.py").write_text(source)
        unset = "JAX_OPS_SEED", "JAX_OPS_EXHAUSTIVE", "JAX_OPS_FORBID_SKIPS", "PYTEST_ADDOPTS"
        variables = dict.fromkeys(unset, "") | variables
        variables |= {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        variables["PYTHONDONTWRITEBYTECODE"] = "1"
        plugins = "-p", "tests.support.sampling", "-p", "tests.support.skips"
        command = "-m", "pytest", "-q", "-W", "ignore", *plugins, *arguments
        return run_python(*command, cwd=tmp_path, check=False, **variables)

    return run


@pytest.fixture
def collect(run_alone):
    def names(source, *arguments, **variables):
        output = run_alone(source, "--collect-only", *arguments, **variables).stdout
        return set(re.findall(r"^test_file.py::test_(.*)", output, re.M))

    return names


def counts(names):
    return collections.Counter(name.split("[")[0] for name in names)


def test_the_sample_takes_one_case_for_each_op_and_kind_and_two_dtypes_for_each_edge(collect):
    sample = collect(CONTRACT)
    assert counts(sample) == {"transformation": 2 * 3, "values": 18, "edges": 10 * 2, "halved": 5}
    assert sum("float32" in name for name in sample) == 10


def test_only_the_seed_changes_the_sample(collect):
    sample = collect(CONTRACT, PYTHONHASHSEED="1")
    assert collect(CONTRACT, PYTHONHASHSEED="2") == sample != collect(CONTRACT, JAX_OPS_SEED="1")
    another_test = "\n@rows('case', 4)\ndef test_another(case): pass\n"
    grown = collect(CONTRACT.replace('"dropout")', '"dropout", "prroi")') + another_test)
    assert {name for name in grown if not re.search("prroi|another", name)} == sample < grown


def test_an_op_gets_every_combination_and_the_others_keep_their_sample(collect, run_alone):
    sample, everything = collect(CONTRACT), collect(CONTRACT, JAX_OPS_EXHAUSTIVE="all")
    assert len(everything) == 54 + 18 + 40 + 10
    of_lsq = {name for name in everything if "lsq" in name}
    assert collect(CONTRACT, JAX_OPS_EXHAUSTIVE="lsq") == sample | of_lsq
    assert collect(CONTRACT, "--op=lsq") == sample & of_lsq
    assert "Every combination ran for lsq." in run_alone(CONTRACT, JAX_OPS_EXHAUSTIVE="lsq").stdout
    assert "must be none, changed, all" in run_alone(CONTRACT, JAX_OPS_EXHAUSTIVE="yes").stderr


def test_the_changed_ops_are_those_that_get_every_combination(monkeypatch):
    monkeypatch.setattr(fingerprints, "changed", lambda: ["lsq"])
    assert sampling.exhaustive_ops("changed") == ["lsq"] and sampling.exhaustive_ops("none") == []


def test_the_random_examples_take_no_numbers_from_the_source():
    assert len(providers.HypothesisProvider(None)._local_constants) == 0


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A project of the ops `a` and `b`, of which only `a` passes its tests."""
    for name in "ab":
        for file in (f"csrc/{name}/cpu.cc", f"{name}.py", f"tests/support/ops/{name}.py"):
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(file)
    (tmp_path / "record").write_text('{"removed": "0"}')
    monkeypatch.setattr(fingerprints, "ROOT", tmp_path)
    monkeypatch.setattr(fingerprints, "RECORD", tmp_path / "record")
    monkeypatch.setattr(fingerprints, "every_combination_passes", lambda name: name == "a")
    monkeypatch.setattr(registry, "NAMES", ["a", "b"])
    monkeypatch.setattr(
        registry,
        "entry",
        lambda name: types.SimpleNamespace(sources=[f"csrc/{name}", f"{name}.py"]),
    )
    return tmp_path


def test_only_an_op_that_passes_gets_its_fingerprint(tree):
    assert fingerprints.changed() == ["a", "b"]
    assert fingerprints.renew(["b", "a"]) == ["b"] == fingerprints.changed()
    assert "removed" not in (tree / "record").read_text()


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        ("csrc/a/cpu.cc", True),
        ("csrc/a/new.cuh", True),
        ("a.py", True),
        ("tests/support/ops/a.py", True),
        ("csrc/a/cpu.cc.orig", False),
        ("csrc/b/cpu.cc", False),
        ("README.md", False),
    ],
)
def test_a_fingerprint_follows_the_ops_own_files(file, counts, tree):
    fingerprints.renew(["a"])
    (tree / file).write_text("edited")
    assert ("a" in fingerprints.changed()) == counts


def test_an_edit_during_the_run_has_not_passed(tree, monkeypatch):
    def edit_and_pass(name):
        (tree / "a.py").write_text("edited")
        return True

    monkeypatch.setattr(fingerprints, "every_combination_passes", edit_and_pass)
    assert fingerprints.renew(["a"]) == [] and "a" in fingerprints.changed()


SKIPPING = {
    "in the test": "def test(): pytest.skip(REASON)",
    "by a marker": "@pytest.mark.skipif(True, reason=REASON)\ndef test(): pass",
    "in a fixture": "@pytest.fixture\ndef own(): pytest.skip(REASON)\ndef test(own): pass",
    "the whole file": "pytest.importorskip('no_such_module', reason=REASON)",
}


@pytest.mark.parametrize("source", SKIPPING.values(), ids=SKIPPING)
def test_a_skip_fails_where_skips_are_forbidden_unless_its_reason_is_listed(source, run_alone):
    def outcome(reason, **variables):
        result = run_alone(f"import pytest\nREASON = {reason!r}\n{source}", **variables)
        return re.search(r"\b1 (skipped|failed|error)", result.stdout)[1]

    assert outcome("needs nvcc") == "skipped"
    assert outcome("needs nvcc", JAX_OPS_FORBID_SKIPS="1") in ("failed", "error")
    assert outcome(skips.NO_EXTERNAL_DATA, JAX_OPS_FORBID_SKIPS="1") == "skipped"


@pytest.mark.parametrize("marker", ["xfail", "parametrize('x', [])"])
def test_an_expected_failure_or_an_empty_table_fails_there_too(marker, run_alone):
    source = f"import pytest\n@pytest.mark.{marker}\ndef test({'x' * ('[]' in marker)}): assert 0"
    assert run_alone(source).returncode == 0
    assert run_alone(source, JAX_OPS_FORBID_SKIPS="1").returncode == 1


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_published_model_is_skipped_without_a_network_but_not_for_a_wrong_name(
    run_alone, tmp_path
):
    pytest.importorskip("huggingface_hub", reason="the extra pretrained is not installed")
    source = "from tests.support.outside import published\ndef test(): published('a/b', 'c')"
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        hub |= {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        offline, online = (run_alone(source, **hub, HF_HUB_OFFLINE=flag).stdout for flag in "10")
        server.shutdown()
    assert "1 skipped" in offline
    assert "1 failed" in online and "RepositoryNotFoundError" in online
