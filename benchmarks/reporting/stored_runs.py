"""The folder of runs from which the published figures come."""

import dataclasses
import pathlib

from benchmarks.harness import results


class UnusableRun(Exception):
    """A stored run lacks something that its table needs."""


@dataclasses.dataclass(frozen=True)
class StoredRuns:
    folder: pathlib.Path

    def load(self, name: str) -> results.Run:
        """Refuses a run that is unfinished, or that has no figures of ours."""
        run = results.load(self._path(name))
        if run.interruption:
            raise self.unusable(name, f"is a run that was {run.interruption}")
        if not run.results:
            raise self.unusable(name, "has no results")
        for result in run.results:
            if not any(each.role == "ours" for each in result.measurements):
                raise self.unusable(name, f"has no measurement of jax_ops for {result.label}")
        return run

    def unusable(
        self, name: str, fault: str, remedy: str = "Measure it again, to the end"
    ) -> UnusableRun:
        return UnusableRun(f"{self._path(name)} {fault}. {remedy}.")

    def _path(self, name: str) -> pathlib.Path:
        return self.folder / f"{name}.json"
