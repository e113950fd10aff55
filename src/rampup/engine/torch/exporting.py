"""A PyTorch module as ONNX, for `torch.export.load` and as a Triton repository."""

import inspect
import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.export_check import difference, explained, ports, sample_spans
from rampup.engine.hardware import CPU
from rampup.engine.torch.backend import TorchBackend
from rampup.engine.torch.call_tracing import named_leaves, outputs_by_row, plain_caller
from rampup.engine.torch.labels import Call
from rampup.engine.torch.staging import sample
from rampup.engine.torch.temporary_changes import untouched
from rampup.errors import InputError
from rampup.extras import require
from rampup.runs.files import write_text
from rampup.runs.results import Exported, Port
from rampup.runs.spec import split_reference

FORMATS: tuple[str, ...] = ("onnx", "torch", "triton")

Inputs = list[Tensor]


def write_model(run: RunContext, backend: Backend, formats: Sequence[str], folder: Path) -> Exported:
    assert isinstance(backend, TorchBackend)
    runtime = None
    if set(formats) - {"torch"}:
        require("onnxscript")
        runtime = require("onnxruntime")
    flat, samples = _flattened(run, backend.model.cpu())
    with untouched(flat), torch.no_grad():
        answers = [flat.named_outputs(*inputs) for inputs in samples]
    inputs, expected = ports(flat.names, samples), [list(each.values()) for each in answers]
    outputs = ports([f"{name}_out" if name in flat.names else name for name in answers[0]], expected)
    with explained("torch.export cannot trace the model"):
        axes = [{n: torch.export.Dim.DYNAMIC for n, size in enumerate(each.shape) if size is None} for each in inputs]
        program = torch.export.export(flat, tuple(samples[0]), dynamic_shapes=(tuple(axes),))

    differences = {}
    if "torch" in formats:
        with explained("The model cannot be saved by torch.export"):
            torch.export.save(program, folder / "model.pt2")
            loaded = torch.export.load(folder / "model.pt2").module()
            differences["torch"] = difference(lambda each: loaded(*each), samples, expected)
    if runtime:
        with explained("The model cannot be converted to ONNX", " --format torch may still work."):
            used = _write_onnx(program, inputs, outputs, folder / "model.onnx")
            session = runtime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])

            def run_onnx(tensors: Inputs) -> Any:
                given = zip(flat.names, tensors, strict=True)
                return session.run(None, {name: each.numpy() for name, each in given if name in used})

            differences["onnx"] = difference(run_onnx, samples, expected)
        if "triton" in formats:
            _write_triton(run, folder, [each for each in inputs if each.name in used], outputs, "onnx" in formats)
    return Exported(inputs=inputs, outputs=outputs, differences=differences)


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, call: Call, names: list[str]) -> None:
        super().__init__()
        self.model, self.names, self._call = model, names, call
        self.training = False

    def named_outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        given = iter(tensors)
        args, kwargs = tree_map_only(Tensor, lambda _: next(given), self._call)
        return outputs_by_row(self.model(*args, **kwargs), tensors[0].shape[0])

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(*tensors).values())


def _flattened(run: RunContext, model: nn.Module) -> tuple[_Flat, list[Inputs]]:
    """With its inputs for a few batches of different rows."""
    try:
        caller = plain_caller(run, model, CPU, ("loss", "predict", "metrics"))
    except InputError as error:
        raise InputError(f"The model cannot be exported with a batch axis: {error}.") from None
    batches = [sample(caller.feed, span.start, span.stop, CPU) for span in sample_spans(caller.feed)]
    model.eval()
    with untouched(model), torch.no_grad():
        calls = [caller.call(model, batch) for batch in batches]
        flat = _Flat(model, calls[0], _input_names(model, calls[0], batches[0]))
        if not flat.named_outputs(*calls[0].tensors):
            raise InputError("The model cannot be exported with a batch axis: no output is a tensor with such an axis.")
    return flat, [[tensor.contiguous() for tensor in call.tensors] for call in calls]


def _input_names(model: nn.Module, call: Call, batch: Any) -> list[str]:
    """That of the batch's column, if one is passed as it is, and otherwise that of the model's parameter."""
    columns = {id(value): name for name, value in batch.items()} if isinstance(batch, dict) else {}
    parameters = list(inspect.signature(model.forward).parameters)
    parameters += [f"input_{number}" for number in range(len(parameters), len(call.args))]
    leaves = [each for each in named_leaves(dict(zip(parameters, call.args, strict=False))) if torch.is_tensor(each[1])]
    names = [columns.pop(id(value), name) for name, value in leaves]
    names += [name for name, value in named_leaves(call.kwargs) if torch.is_tensor(value)]
    return [f"{name}_{number}" if name in names[:number] else str(name) for number, name in enumerate(names)]


def _write_onnx(program: Any, inputs: list[Port], outputs: list[Port], path: Path) -> list[str]:
    """Returns the inputs that it takes. One that no output depends on is left out."""
    names = {"input_names": [each.name for each in inputs], "output_names": [each.name for each in outputs]}
    converted: Any = torch.onnx.export(program, verbose=False, dynamo=True, **names)  # type: ignore[arg-type]
    graph = converted.model.graph
    for value in [value for value in graph.inputs if not value.uses() and value not in graph.outputs]:
        graph.inputs.remove(value)
    for value in (*graph.inputs, *graph.outputs):
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    converted.save(path)
    return [value.name for value in graph.inputs]


def _write_triton(run: RunContext, folder: Path, inputs: list[Port], outputs: list[Port], keeps_onnx: bool) -> None:
    file, name = split_reference(run.spec.workload)
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", file.stem if file else name).strip("_") or "model"
    (version := folder / "triton" / name / "1").mkdir(parents=True)
    write_text(version.parent / "config.pbtxt", _triton_config(name, inputs, outputs, run.usual_span(training=False)))
    for path in folder.glob("model.onnx*"):  # Weights of over 2 GB lie in a second file.
        (shutil.copyfile if keeps_onnx else shutil.move)(path, version / path.name)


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
