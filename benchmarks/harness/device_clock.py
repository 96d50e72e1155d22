"""Times calls by how long they keep the GPU busy, as JAX's profiler records it.

The profiler sees every kernel of the process, so one clock serves JAX and torch alike.
"""

import pathlib
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

Interval = tuple[float, float]  # In nanoseconds.

_LABEL = "timed call "
# The host's and the device's clocks are aligned only roughly, so each call has idle time round it.
_MARGIN_SECONDS = 0.002


def busy_seconds(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Each call must wait for its own work. One that the profiler sees no work of gets zero."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for number, call in enumerate(calls):
                with jax.profiler.TraceAnnotation(f"{_LABEL}{number}"):
                    time.sleep(_MARGIN_SECONDS)
                    call()
                    time.sleep(_MARGIN_SECONDS)
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        return read(jax.profiler.ProfileData.from_file(str(path)), len(calls))


def read(profile: Any, count: int) -> list[float]:
    calls: dict[str, Interval] = {}
    work: list[Interval] = []
    for plane in profile.planes:
        for line in plane.lines:
            # A device's other lines are summaries, which span the gaps between kernels.
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                work += [(event.start_ns, event.end_ns) for event in line.events]
            else:
                marks = (event for event in line.events if event.name.startswith(_LABEL))
                calls |= {event.name: (event.start_ns, event.end_ns) for event in marks}
    # A full profile drops its last events, and then no call's figure can be trusted.
    if len(calls) < count:
        return [0.0] * count
    windows = (calls[f"{_LABEL}{number}"] for number in range(count))
    return [_covered(i for i in work if start <= i[0] < end) / 1e9 for start, end in windows]


def _covered(intervals: Iterable[Interval]) -> float:
    """Kernels that overlap on several streams count once."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
