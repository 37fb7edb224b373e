"""One run in the Trace Event Format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Sequence
from pathlib import Path

from conrod.inspect.files import write_text
from conrod.runtime import StepTime

_TRACK = {"pid": 1, "tid": 1}  # Steps follow one another, however many threads share each.


def write_trace(path: Path, run: Sequence[StepTime]) -> None:
    titles = [
        {**_TRACK, "ph": "M", "name": "process_name", "args": {"name": "conrod"}},
        {**_TRACK, "ph": "M", "name": "thread_name", "args": {"name": "steps"}},
    ]
    steps = [
        {
            **_TRACK,
            "ph": "X",
            "name": each.step.sources[0] if each.step.sources else each.step.solver,
            "cat": each.step.solver,
            "ts": (each.started_ns - run[0].started_ns) / 1e3,  # In microseconds.
            "dur": (each.ended_ns - each.started_ns) / 1e3,
            "args": {
                "step": number,
                "nodes": each.step.sources,
                "description": each.step.description,
                "kernel": each.step.kernel,
                "tiles": each.tiles,
                "flops": each.flops,
                "bytes_moved": each.bytes_moved,
            },
        }
        for number, each in enumerate(run)
    ]
    write_text(path, json.dumps({"displayTimeUnit": "ns", "traceEvents": [*titles, *steps]}))
