"""The check for a GPU host: its jobs, its deadline and its reports."""

import re
import subprocess
import sys
import time
import zipfile

import pytest

from benchmarks import suites
from jax_ops._ffi import cards
from support import ROOT
from tools import gpu_check
from tools.job_runner import Job, Run, Stage

HOST = gpu_check.Host("A card", "90", gigabytes=80)
HANGS = ["sh", "-c", "echo so far; sleep 999"]


def verdicts(folder):
    return re.findall(r" s  (.*)", (folder / "summary.txt").read_text())


def execute(stages, folder, seconds):
    (folder / "logs").mkdir()
    return Run("Heading", stages, folder, folder / "logs", folder).execute(
        time.monotonic() + seconds
    )


def test_every_job_is_reported_whatever_the_others_do(tmp_path):
    first = [Job("hangs", HANGS), Job("fails", ["sh", "-c", "exit 3"]), Job("absent", ["no-such"])]
    second = [Job("works", ["sh", "-c", "echo $ANSWER"], {"ANSWER": "42"})]
    stages = [
        Stage("first", first, workers=2, share=2),
        Stage("second", second, share=1, quoted=True),
    ]
    assert not execute(stages, tmp_path, 9)
    failures = ["OUT OF TIME", "FAILED with status 3", "FAILED with status 127"]
    assert verdicts(tmp_path) == [*failures, "passed"]
    summary = (tmp_path / "summary.txt").read_text()
    assert all(part in summary for part in ("\nso far\n", "No such file", "\n42\n"))
    assert len(zipfile.ZipFile(tmp_path / "logs.zip").namelist()) == 4


@pytest.mark.parametrize("command", ["true", "false"])
def test_nothing_follows_a_failed_build(command, tmp_path):
    build = Stage("build", [Job("compile", [command]), Job("install", ["true"])])
    passed = execute([build, Stage("tests", [Job("all", ["true"])], share=1)], tmp_path, 600)
    assert passed == (command == "true")
    assert verdicts(tmp_path)[1:] == ["passed" if passed else "not started"] * 2


def test_a_kill_keeps_the_output_of_a_running_job(tmp_path):
    """The job itself kills the check, once its line is in the archive."""
    job = """
import os, time, zipfile
print("so far")
def archived():
    return os.path.exists("logs.zip") and zipfile.ZipFile("logs.zip").read("a-b.log") or b""
while not archived().endswith(b"so far\\n"):
    time.sleep(0.1)
os.kill(os.getppid(), 9)
"""
    program = f"""
import pathlib, sys, time
from tools.job_runner import Job, Run, Stage
out = pathlib.Path(sys.argv[1])
stages = [Stage("a", [Job("b", [sys.executable, "-c", {job!r}])])]
Run("", stages, out, out / "logs", out).execute(time.monotonic() + 60)
"""
    (tmp_path / "logs").mkdir()
    assert subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT).returncode == -9
    assert verdicts(tmp_path) == ["running"]
    assert "\nso far\n" in (tmp_path / "summary.txt").read_text()


def test_chosen_stages_go_by_worth_after_a_build_for_the_card(tmp_path, monkeypatch):
    runs, smi = [], tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho 'Tesla T4, 7.5, 15360'")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("LOGS", "WHEELS"):
        monkeypatch.setattr(gpu_check, name, tmp_path / name)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(Run, "execute", lambda run, _: not runs.append(run))
    arguments = ["--out", str(tmp_path), "--stages", "memcheck", "large", "--ops", "lsq"]
    assert gpu_check.main(arguments) == 0
    build, large, memcheck = runs[0].stages
    assert runs[0].heading == "Tesla T4, built for sm_75"
    assert "-DJAX_OPS_CUDA_ARCHITECTURES=75-real" in build.jobs[0].command
    assert (large.name, large.workers, memcheck.name) == ("large", 1, "memcheck")
    assert [job.name for job in large.jobs] == ["lsq"]


def test_the_build_fails_if_the_card_would_get_plain_jax(monkeypatch):
    monkeypatch.setattr(cards, "obstacle", lambda: "The driver is too old.")
    with pytest.raises(SystemExit, match="too old"):
        exec(gpu_check.STAGES["build"](HOST, []).jobs[-1].command[-1])


@pytest.mark.parametrize("op", gpu_check.OPS)
def test_there_is_a_benchmark_for_each_op(op):
    jobs = gpu_check.STAGES["benchmark"](HOST, [op]).jobs
    names = [entry.name for entry in suites.entries("gpu")]
    assert jobs and all(any(name.startswith(job.command[-1]) for name in names) for job in jobs)
