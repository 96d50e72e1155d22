"""The commands and the code that the docs give."""

import argparse
import os
import re
import sys

import numpy as np
import pytest

from benchmarks import suites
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
        run_python("-c", "\n".join(code), XLA_FLAGS=os.environ.get("XLA_FLAGS", ""))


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
    jobs = gpu_check.STAGES["benchmark"].jobs(argparse.Namespace(ops=[op], out=ROOT))
    names = [entry.name for entry in suites.entries("standard")]
    assert jobs and all(any(name.startswith(job.commands[0][-1]) for name in names) for job in jobs)
