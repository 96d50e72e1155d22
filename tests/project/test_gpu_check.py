"""The check for a GPU host: its jobs, its deadline and its reports."""

import argparse
import re
import subprocess
import sys
import time
import zipfile

import pytest

from benchmarks import suites
from jax_ops._core.ffi import cards
from tests.support import registry
from tests.support.builds import ROOT
from tests.support.processes import run_function, run_python
from tools.gpu import check
from tools.gpu.job_runner import Job, Run, Stage

HOST = check.Host("A card", "90", gigabytes=80)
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
from tools.gpu.job_runner import Job, Run, Stage
out = pathlib.Path(sys.argv[1])
stages = [Stage("a", [Job("b", [sys.executable, "-c", {job!r}])])]
Run("", stages, out, out / "logs", out).execute(time.monotonic() + 60)
"""
    (tmp_path / "logs").mkdir()
    assert subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT).returncode == -9
    assert verdicts(tmp_path) == ["running"]
    assert "\nso far\n" in (tmp_path / "summary.txt").read_text()


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Gives the run that some arguments would start, on a host with a T4."""
    runs, smi = [], tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho 'Tesla T4, 7.5, 15360'")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("LOGS", "WHEELS"):
        monkeypatch.setattr(check, name, tmp_path / name)
    monkeypatch.setattr(check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(Run, "execute", lambda run, deadline: not runs.append((run, deadline)))

    def plan(*arguments):
        assert check.main(["--out", str(tmp_path), *arguments]) == 0
        run, deadline = runs.pop()
        assert deadline < time.monotonic() + 9 * 60
        return run

    return plan


def test_chosen_stages_go_by_worth_after_a_build_for_the_card(planned):
    run = planned("--stages", "large", "memcheck", "--ops", "lsq")
    build, memcheck, large = run.stages
    assert run.heading == "Tesla T4, built for sm_75"
    assert "-DJAX_OPS_CUDA_ARCHITECTURES=75-real" in build.jobs[0].command
    assert (memcheck.name, large.name, large.workers) == ("memcheck", "large", 1)
    assert [job.name for job in large.jobs] == ["lsq"]


def test_modules_that_were_built_elsewhere_are_only_loaded(planned):
    assert [job.name for job in planned("--built").stages[0].jobs] == ["load"]


def test_values_graphs_and_memcheck_come_before_speed_and_the_rest_in_a_second_call(planned):
    first, second = planned(), planned("--rest")
    names, later = ([stage.name for stage in run.stages] for run in (first, second))
    assert names[:5] == ["build", "self-check", "values", "graphs", "memcheck"]
    assert names[-1] == "benchmark" and later[0] == "build"
    assert sorted(names + later[1:]) == sorted(check.STAGES)
    assert first.out != second.out  # The second keeps the first one's results.


class Collection:
    """A plug-in that keeps the collected tests, and asks pytest which of them a command takes."""

    def pytest_collection_finish(self, session):
        self.session, self.items = session, list(session.items)

    def taken_by(self, arguments):
        parser, config = argparse.ArgumentParser(), self.session.config
        parser.add_argument("-m")
        parser.add_argument("-k")
        parser.add_argument("--op", action="append")
        options, others = parser.parse_known_args(arguments)
        config.option.markexpr, config.option.keyword = options.m, options.k
        config.option.op = options.op
        paths = tuple(argument for argument in others if argument.startswith("tests/"))
        items = [item for item in self.items if item.nodeid.startswith(paths)]
        config.hook.pytest_collection_modifyitems(session=self.session, config=config, items=items)
        return set(items)

    def marked(self, marker):
        return {item for item in self.items if item.get_closest_marker(marker)}


def check_selections():
    files, tests = [*registry.kernels_tests(registry.NAMES), check.REFUSALS_TESTS], Collection()
    options = "--collect-only", "-qq", "--assert=plain", "-m", ""
    assert pytest.main([*files, *options], plugins=[tests]) == 0
    # A GPU host need not have these.
    assert not {"flax", "hypothesis", "torch"} & sys.modules.keys()
    huge, large, taken = tests.marked("huge"), tests.marked("large"), {}
    for name, make in check.STAGES.items():
        commands = [job.command for job in make(HOST, registry.NAMES).jobs]
        selections = [tests.taken_by(command) for command in commands if "pytest" in command]
        assert all(selections), name  # pytest fails when it has nothing to run.
        taken[name] = set().union(*selections)
    assert huge and set().union(*taken.values()) == set(tests.items) - huge
    # Only that stage's workers have the memory for the large ones.
    assert [name for name in taken if taken[name] & large] == ["large"]


def test_the_jobs_take_every_test_of_a_kernel_but_the_huge_ones():
    variables = {"JAX_OPS_EXHAUSTIVE": "all", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run_function(check_selections, **variables)


def test_the_jobs_are_planned_before_anything_is_built():
    program = """
import sys
from tools.gpu import check
for make in check.STAGES.values():
    make(check.Host("A card", "90", 80), check.registry.NAMES)
assert not {"jax", "jax_ops", "pytest"} & sys.modules.keys()
"""
    run_python("-c", program)


def test_the_build_fails_if_the_card_would_get_plain_jax(monkeypatch):
    monkeypatch.setattr(cards, "obstacle", lambda: "The driver is too old.")
    with pytest.raises(SystemExit, match="too old"):
        exec(check.STAGES["build"](HOST, []).jobs[-1].command[-1])


def test_an_op_without_a_benchmark_is_not_timed():
    jobs = check.STAGES["benchmark"](HOST, ["lsq", "a_new_op"]).jobs
    assert [job.name for job in jobs] == ["lsq-bfloat16", "lsq-float32"]


@pytest.mark.parametrize("op", [op for op in registry.NAMES if check.has_benchmark(op)])
def test_each_benchmark_job_finds_its_workloads(op):
    jobs = check.STAGES["benchmark"](HOST, [op]).jobs
    names = [entry.name for entry in suites.entries("gpu")]
    assert jobs and all(any(name.startswith(job.command[-1]) for name in names) for job in jobs)
