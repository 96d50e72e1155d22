"""What a run measured, and its JSON file. Times are in seconds, and memory is in bytes."""

import dataclasses
import json
import math
import pathlib
import statistics
import types
import typing
from typing import Any

# Fields may be added with defaults. Any other change needs a new number, and a migration in `load`.
FORMAT = 1
# The roles that ours is compared with.
RIVALS = {"plain": "plain JAX", "twin": "twin", "peer": "peer", "compiled": "torch.compile"}


@dataclasses.dataclass(frozen=True)
class Work:
    unit: str  # "B" for bytes read and written, "FLOP" or "point".
    forward: int
    step: int


@dataclasses.dataclass
class Measurement:
    name: str
    role: str
    forward: list[float] = dataclasses.field(default_factory=list)  # One time for each round.
    step: list[float] = dataclasses.field(default_factory=list)
    compile: float | None = None
    saved: int | None = None
    temporary: int | None = None
    peak: int | None = None

    @property
    def times(self) -> list[float]:
        """The step's, or the forward pass's if the op has no gradient."""
        return self.step or self.forward

    @property
    def median(self) -> float:
        return statistics.median(self.times)


@dataclasses.dataclass
class Result:
    name: str
    dtype: str
    description: str
    input_bytes: int
    work: Work | None
    measurements: list[Measurement]  # Ours comes first.
    missing: dict[str, str]  # Why each absent contestant is absent.
    size: float | None = None  # In a sweep, as a multiple of the usual one.

    @property
    def label(self) -> str:
        size = "" if self.size is None else f" x{self.size:g}"
        return self.name + size + ("" if self.dtype == "float32" else f", {self.dtype}")

    def best(self, role: str) -> Measurement | None:
        timed = (each for each in self.measurements if each.role == role and each.times)
        return min(timed, key=lambda each: each.median, default=None)

    def best_rival(self) -> Measurement | None:
        return min(filter(None, map(self.best, RIVALS)), key=lambda each: each.median, default=None)

    def lead(self) -> float | None:
        """How many times as fast we are as the best rival of any kind."""
        rival = self.best_rival()
        return self.speed_up(rival.role) if rival else None

    def speed_up(self, role: str) -> float | None:
        """How many times as fast we are as the best contestant with this role."""
        ours, theirs = self.best("ours"), self.best(role)
        return theirs.median / ours.median if ours and theirs else None


@dataclasses.dataclass
class Run:
    date: str
    machine: dict[str, str]
    libraries: dict[str, str]
    results: list[Result]
    # The workloads that it has yet to measure. A finished run has none, and does not store this.
    pending: list[str] = dataclasses.field(default_factory=list)

    @property
    def interruption(self) -> str:
        """What a reader must know of an unfinished run, or nothing."""
        if not self.pending:
            return ""
        done, planned = len(self.results), len(self.results) + len(self.pending)
        return f"interrupted after {done} of {planned} workloads, at {self.pending[0]}"


class UnreadableFile(Exception):
    pass


def save(run: Run, path: pathlib.Path) -> None:
    """An interruption while it writes leaves the file as it was."""
    stored = {"format": FORMAT, **dataclasses.asdict(run)}
    if not run.pending:
        del stored["pending"]
    text = json.dumps(stored, indent=1) + "\n"
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        path.write_text(text)
        return
    target = path.resolve()
    draft = target.with_name(f"{target.name}.partial")
    draft.write_text(text)
    draft.replace(target)


def load(path: pathlib.Path) -> Run:
    try:
        stored = _parse(path.read_bytes())
        if not isinstance(stored, dict) or "format" not in stored:
            raise ValueError("it has no format number")
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']!r}, and this release reads {FORMAT}")
        return _decode(Run, stored, "run")
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableFile(f"cannot read {path} as benchmark results: {error}") from error


def _parse(text: bytes) -> Any:
    if not text.strip():
        raise ValueError("it is empty")
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is cut short, or is not JSON ({error})") from error


def _decode(kind: Any, value: Any, place: str) -> Any:
    """Builds a value of an annotated type from JSON. Unknown fields are left out."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(parts[0], value, place)
    expected = dict if dataclasses.is_dataclass(kind) else origin or kind
    accepted: Any = (int, float) if kind is float else expected
    if not isinstance(value, accepted) or isinstance(value, bool):
        raise ValueError(f"{place} must be of type {expected.__name__}, got {value!r:.40}")
    if origin is list:
        return [_decode(parts[0], item, f"{place}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: _decode(parts[1], item, f"{place}.{key}") for key, item in value.items()}
    if expected is dict:
        fields = {}
        for field in dataclasses.fields(kind):
            if field.name in value:
                fields[field.name] = _decode(field.type, value[field.name], f"{place}.{field.name}")
            elif field.default is field.default_factory:  # Both are MISSING.
                raise ValueError(f"{place} has no {field.name}")
        return kind(**fields)
    if kind is not str and not (0 < value < math.inf or (value == 0 and kind is int)):
        raise ValueError(f"{place} must be positive and finite, got {value}")
    return value
