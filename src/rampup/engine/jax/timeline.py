"""A few steps under JAX's profiler."""

import gzip
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import jax

from rampup.engine.jax.backend import JaxBackend
from rampup.recipe.schedule import Step
from rampup.runs.files import write_text
from rampup.runs.results import Timeline


def trace_steps(backend: JaxBackend, steps: Iterator[Step], count: int, path: Path | None) -> Timeline:
    """The operators are XLA's, which has fused many of the model's."""
    with tempfile.TemporaryDirectory(prefix="rampup-") as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            for _ in islice(steps, count):
                jax.block_until_ready(backend.state.carried)
        text = gzip.decompress(next(Path(folder).rglob("perfetto_trace.json.gz")).read_bytes()).decode()
    if path:
        write_text(path, text)
    seconds: dict[str, float] = defaultdict(float)
    copies = 0.0
    for event in json.loads(text)["traceEvents"]:
        each = event.get("dur", 0) / 1e6 / count
        if operator := event.get("args", {}).get("hlo_op"):
            seconds[operator.partition(".")[0]] += each
        elif event.get("name", "").startswith(("MemcpyH2D", "MemcpyD2H")):
            copies += each
    return Timeline(operators=seconds, copies_seconds=copies)
