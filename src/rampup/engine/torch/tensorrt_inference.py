"""A model's forward pass as a TensorRT engine, for `bench` to time."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.export_check import difference, explained
from rampup.engine.hardware import HALF_TYPES
from rampup.engine.torch import tensorrt_engines
from rampup.engine.torch.backend import TorchBackend
from rampup.engine.torch.flattening import flattened, signature_of, traced, write_onnx
from rampup.errors import RunError, UnsupportedError
from rampup.extras import require

# Shares of an output's largest value in fp32. All are guesses.
_TOLERANCES = {"fp32": 1e-3, "tf32": 0.02, "fp16": 0.05, "bf16": 0.2}


def engine_call(run: RunContext, backend: Backend, rows: int) -> Callable[[], object]:
    """Gives what queues one forward pass on a batch of so many rows, once its outputs have matched torch's."""
    if not isinstance(backend, TorchBackend):
        raise UnsupportedError("The runtime tensorrt is for PyTorch workloads.")
    tensorrt_engines.require_tensorrt(backend.device)
    require("onnxscript")
    run.heartbeat.mark("building a TensorRT engine", excused=True)
    precision = run.recipe.precision
    flat, samples = flattened(run, backend.model.cpu(), rows)
    inputs, outputs, expected = signature_of(flat, samples)
    example = samples[0]
    if half := HALF_TYPES.get(precision):
        flat, example = flat.to(half), [each.to(half) if each.is_floating_point() else each for each in example]
    with tempfile.TemporaryDirectory() as folder:
        program, onnx = traced(flat, example, inputs), Path(folder, "model.onnx")
        with explained("The model cannot be converted to ONNX"):
            write_onnx(program, inputs, outputs, onnx)
        plan = tensorrt_engines.build(onnx, flat.names, samples, rows, tf32=precision != "fp32")
    engine = tensorrt_engines.Engine(plan, flat.names, outputs, backend.device)
    if not (found := difference(engine.on_the_host, samples, expected)) <= _TOLERANCES[precision]:
        raise RunError(
            f"TensorRT's outputs differ from torch's by {found:.2g} of their size, over the "
            f"{_TOLERANCES[precision]:g} allowed in {precision}. Its speed would mean nothing."
        )
    batch = engine.placed(samples[-1])
    return lambda: engine(batch)
