"""Runs stages of processes against one deadline, and keeps a summary and an archive up to date."""

import contextlib
import dataclasses
import os
import pathlib
import signal
import subprocess
import time
import zipfile
from collections.abc import Mapping, Sequence

PASSED, WAITING, RUNNING, OUT_OF_TIME = "passed", "not started", "running", "OUT OF TIME"
_SECONDS_BETWEEN_SAVES = 2
_LINES_OF_A_FAILURE = 30


@dataclasses.dataclass
class Job:
    """A process of its own, since a fault on a device ruins all that follows it in the process."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    verdict: str = WAITING
    seconds: float = 0


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    jobs: Sequence[Job]
    workers: int = 1
    # Its part of the time that is left, against the later stages' parts. Without one, it may take
    # all the time, and nothing follows its first failure.
    share: float | None = None
    quoted: bool = False  # Whether the summary has its jobs' output even when they pass.


@dataclasses.dataclass(frozen=True)
class Run:
    heading: str
    stages: Sequence[Stage]
    folder: pathlib.Path  # Where the jobs run.
    logs: pathlib.Path  # Everything in it goes into the archive.
    out: pathlib.Path

    def execute(self, deadline: float) -> bool:
        """Whether every job passed. The deadline is a value of `time.monotonic`."""
        try:
            for index, stage in enumerate(self.stages):
                seconds = deadline - time.monotonic()
                if stage.share:
                    seconds *= stage.share / sum(each.share or 0 for each in self.stages[index:])
                self._run_stage(stage, time.monotonic() + seconds)
                if not stage.share and not _passed(stage):
                    break
        finally:
            self._save()
        return all(map(_passed, self.stages))

    def _run_stage(self, stage: Stage, deadline: float) -> None:
        waiting, next_save = list(stage.jobs), 0.0
        running: dict[subprocess.Popen[bytes], tuple[Job, float]] = {}

        def finish(process: subprocess.Popen[bytes], verdict: str) -> None:
            job, started = running.pop(process)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            job.verdict, job.seconds = verdict, time.monotonic() - started
            print(_line(stage, job), flush=True)
            if verdict != PASSED and not stage.share:
                waiting.clear()

        try:
            while (waiting or running) and (now := time.monotonic()) < deadline:
                while waiting and len(running) < stage.workers:
                    job = waiting.pop(0)
                    running[self._start(stage, job)] = job, now
                if now >= next_save:
                    self._save()
                    next_save = now + _SECONDS_BETWEEN_SAVES
                time.sleep(0.05)
                for process in list(running):
                    if (status := process.poll()) is not None:
                        finish(process, f"FAILED with status {status}" if status else PASSED)
        finally:
            for process in list(running):
                finish(process, OUT_OF_TIME)

    def _log(self, stage: Stage, job: Job) -> pathlib.Path:
        return self.logs / f"{stage.name}-{job.name}.log"

    def _start(self, stage: Stage, job: Job) -> subprocess.Popen[bytes]:
        job.verdict = RUNNING
        with self._log(stage, job).open("w") as log:
            print("$", *job.command, file=log, flush=True)
            # Through env, so that a missing program is that job's failure, with a message.
            return subprocess.Popen(
                ["env", *job.command],
                cwd=self.folder,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **job.environment},
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def _summary(self) -> str:
        table, quotations = [], []
        for stage in self.stages:
            for job in stage.jobs:
                table.append(_line(stage, job))
                if job.verdict == WAITING or (job.verdict == PASSED and not stage.quoted):
                    continue
                lines = self._log(stage, job).read_text(errors="replace").splitlines()
                if job.verdict != PASSED:
                    lines = lines[-_LINES_OF_A_FAILURE:]
                quotations += ["", f"===== {stage.name} {job.name}", *lines]
        return "\n".join([self.heading, "", *table, *quotations, ""])

    def _save(self) -> None:
        """Each file is replaced whole, so a kill at any moment leaves both readable."""
        archive_path, summary_path = self.out / "logs.partial", self.out / "summary.partial"
        with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(self.logs.iterdir()):
                archive.writestr(path.name, path.read_bytes())
        summary_path.write_text(self._summary())
        summary_path.replace(self.out / "summary.txt")
        archive_path.replace(self.out / "logs.zip")


def _passed(stage: Stage) -> bool:
    return all(job.verdict == PASSED for job in stage.jobs)


def _line(stage: Stage, job: Job) -> str:
    return f"{stage.name:<11}{job.name:<32}{job.seconds:4.0f} s  {job.verdict}"
