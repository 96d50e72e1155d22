"""The commands and the code that the docs give."""

import argparse
import re
import sys

import jax
import numpy as np
import pytest

from benchmarks import harness, report
from jax_ops import _self_check
from support import ROOT, run_python
from tools import gpu_check


def test_the_self_check_passes_from_any_folder(tmp_path):
    output = run_python("-m", "jax_ops", cwd=tmp_path).stdout
    passed = re.findall(r"^(\w+) +cpu +native, \w+ .* ok$", output, re.M)
    assert passed == [trial.name for trial in _self_check.trials()] and "lsq" in passed


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_the_self_check_fails_on_a_mismatch(factor, monkeypatch, capsys):
    def op(x, implementation="auto"):
        return x * factor if implementation == "auto" else x

    trial = _self_check.Trial("faulty", op, [np.ones(3, np.float32)])
    monkeypatch.setattr(_self_check, "trials", lambda: [trial])
    assert _self_check.main() == 1
    assert "MISMATCH" in capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_the_docs_run_and_link(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    if code := re.findall(r"```python\n(.*?)```", text, re.S):
        run_python("-c", "\n".join(code))


def test_the_benchmark_command():
    output = run_python("-m", "benchmarks", "octree-32", "octree-b", "--rounds=1", JAX_OPS_DATA="")
    assert re.findall(r"^(\S+): scikit-image", output.stdout, re.M) == ["octree-32", "octree-build"]
    refusal = run_python("-m", "benchmarks", "nothing", check=False)
    assert refusal.returncode == 2 and "no workload starts with 'nothing'" in refusal.stderr


@pytest.mark.parametrize("make", [make for op in harness.op_modules() for make in op.SMALL])
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_the_benchmarks_rivals_agree_with_the_ops(make, name):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        workload = make(name)
        assert "as fast as" in report.table("small", workload, harness.measure(workload, 1))


def test_the_benchmark_refuses_a_rival_with_another_result():
    x = harness.normal(0, (8,), "float32")
    steps = harness.training_steps(
        lambda x, implementation="auto": x, {"half": lambda x: x / 2}, [x]
    )
    with pytest.raises(AssertionError, match="half differs from jax_ops"):
        harness.measure(harness.Workload("", steps), 1)


def test_the_gpu_check_reports_every_job_whatever_the_others_do(tmp_path, monkeypatch):
    programs = {
        "hangs": "import time; time.sleep(999)",
        "fails": "exit(3)",
        "works": "print(6 * 7)",
    }
    jobs = [gpu_check.Job(name, [[sys.executable, "-c", code]]) for name, code in programs.items()]
    jobs.append(gpu_check.Job("absent", [["no-such-program"]]))
    monkeypatch.setattr(gpu_check, "STAGES", {"trial": gpu_check.Stage(lambda _: jobs, False)})
    monkeypatch.setattr(gpu_check, "STAGE_SECONDS", 16)
    monkeypatch.setattr(gpu_check, "BUILD", tmp_path)
    options = argparse.Namespace(out=tmp_path, rehearse="90", architecture="90")
    assert not gpu_check.run_stage("trial", options)
    report = (tmp_path / "trial.txt").read_text()
    verdicts = ["FAILED: out of time", "FAILED with status 3", "passed"]
    assert re.findall(r" s  (.*)", report) == [*verdicts, "FAILED: there is no no-such-program"]
    assert report.startswith("Rehearsal on the CPU") and "\n42\n" in report


@pytest.mark.parametrize("op", gpu_check.OPS)
def test_the_gpu_check_has_a_benchmark_for_each_op(op):
    jobs = gpu_check.STAGES["benchmark"].jobs(argparse.Namespace(ops=[op]))
    names = harness.find_workloads()
    assert jobs and all(any(name.startswith(job.commands[0][-1]) for name in names) for job in jobs)
