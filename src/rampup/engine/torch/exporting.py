"""A PyTorch module as ONNX, for `torch.export.load`, as a Triton repository and as a TensorRT engine."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.export_check import difference, explained
from rampup.engine.torch import tensorrt_engines
from rampup.engine.torch.backend import TorchBackend
from rampup.engine.torch.flattening import Inputs, flattened, signature_of, traced, write_onnx
from rampup.extras import require
from rampup.runs.files import write_text
from rampup.runs.results import Exported, Port
from rampup.runs.spec import split_reference

USUAL_FORMATS: tuple[str, ...] = ("onnx", "torch", "triton")
FORMATS: tuple[str, ...] = (*USUAL_FORMATS, "tensorrt")  # An engine runs only on the kind of GPU that built it.


def write_model(run: RunContext, backend: Backend, formats: Sequence[str], folder: Path) -> Exported:
    assert isinstance(backend, TorchBackend)
    formats, runtime = formats or USUAL_FORMATS, None
    if "tensorrt" in formats:
        tensorrt_engines.require_tensorrt(backend.device)
    if set(formats) - {"torch"}:
        require("onnxscript")
        runtime = require("onnxruntime")
    most_rows = run.usual_span(training=False)
    flat, samples = flattened(run, backend.model.cpu(), most_rows if "tensorrt" in formats else 0)
    inputs, outputs, expected = signature_of(flat, samples)
    program = traced(flat, samples[0], inputs)

    differences = {}
    if "torch" in formats:
        with explained("The model cannot be saved by torch.export"):
            torch.export.save(program, folder / "model.pt2")
            loaded = torch.export.load(folder / "model.pt2").module()
            differences["torch"] = difference(lambda each: loaded(*each), samples, expected)
    if runtime:
        with explained("The model cannot be converted to ONNX", " --format torch may still work."):
            used = write_onnx(program, inputs, outputs, folder / "model.onnx")
            session = runtime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])

            def run_onnx(tensors: Inputs) -> Any:
                given = zip(flat.names, tensors, strict=True)
                return session.run(None, {name: each.numpy() for name, each in given if name in used})

            differences["onnx"] = difference(run_onnx, samples, expected)
        if "tensorrt" in formats:
            plan = tensorrt_engines.build(folder / "model.onnx", flat.names, samples, most_rows, tf32=False)
            (folder / "model.plan").write_bytes(plan)
            engine = tensorrt_engines.Engine(plan, flat.names, outputs, backend.device)
            differences["tensorrt"] = difference(engine.on_the_host, samples, expected)
        if "triton" in formats:
            _write_triton(run, folder, [each for each in inputs if each.name in used], outputs)
        for path in folder.glob("model.onnx*") if "onnx" not in formats else ():
            path.unlink()
    return Exported(inputs=inputs, outputs=outputs, differences=differences)


def _write_triton(run: RunContext, folder: Path, inputs: list[Port], outputs: list[Port]) -> None:
    file, name = split_reference(run.spec.workload)
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", file.stem if file else name).strip("_") or "model"
    (version := folder / "triton" / name / "1").mkdir(parents=True)
    write_text(version.parent / "config.pbtxt", _triton_config(name, inputs, outputs, run.usual_span(training=False)))
    for path in folder.glob("model.onnx*"):  # Weights of over 2 GB lie in a second file.
        shutil.copyfile(path, version / path.name)


def _triton_config(name: str, inputs: list[Port], outputs: list[Port], max_batch_size: int) -> str:
    """The `config.pbtxt` by which Triton Inference Server serves an ONNX model."""
    lines = [f"name: {json.dumps(name)}", 'platform: "onnxruntime_onnx"', f"max_batch_size: {max_batch_size}"]
    for side, tensors in {"input": inputs, "output": outputs}.items():
        lines += [f"{side} [", ",\n".join(map(_triton_port, tensors)), "]"]
    return "\n".join([*lines, "dynamic_batching { }", ""])


def _triton_port(port: Port) -> str:
    """Triton leaves the batch axis out, and needs at least one other."""
    dims = [-1 if size is None else size for size in port.shape[1:]]
    kind = port.type.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")
    reshape = "" if dims else " reshape: { shape: [] }"
    name = json.dumps(port.name, ensure_ascii=False)
    return f"  {{ name: {name} data_type: TYPE_{kind} dims: {dims or [1]}{reshape} }}"
