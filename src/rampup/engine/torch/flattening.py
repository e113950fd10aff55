"""A model as a function from tensors to tensors, traced with a batch axis, and as ONNX."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rampup.engine.context import RunContext
from rampup.engine.export_check import explained, ports, sample_spans
from rampup.engine.hardware import CPU
from rampup.engine.torch.call_tracing import named_leaves, outputs_by_row, plain_caller
from rampup.engine.torch.labels import Call
from rampup.engine.torch.staging import sample
from rampup.engine.torch.temporary_changes import untouched
from rampup.errors import InputError
from rampup.loader.order import Span
from rampup.runs.results import Port

Inputs = list[Tensor]


class Flat(nn.Module):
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


def flattened(run: RunContext, model: nn.Module, more_rows: int = 0) -> tuple[Flat, list[Inputs]]:
    """With its inputs for a few batches of different rows, and last for one of `more_rows` if that is given."""
    try:
        caller = plain_caller(run, model, CPU, ("loss", "predict", "metrics"))
    except InputError as error:
        raise InputError(f"The model cannot be exported with a batch axis: {error}.") from None
    spans = [*sample_spans(caller.feed), *([Span(0, 0, min(more_rows, len(caller.feed)))] if more_rows else [])]
    batches = [sample(caller.feed, span.start, span.stop, CPU) for span in spans]
    model.eval()
    with untouched(model), torch.no_grad():
        calls = [caller.call(model, batch) for batch in batches]
        flat = Flat(model, calls[0], _input_names(model, calls[0], batches[0]))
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


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    expected: list[list[Tensor]]  # for each sample


def signature_of(flat: Flat, samples: list[Inputs]) -> Signature:
    with untouched(flat), torch.no_grad():
        answers = [flat.named_outputs(*inputs) for inputs in samples]
    expected = [list(each.values()) for each in answers]
    outputs = ports([f"{name}_out" if name in flat.names else name for name in answers[0]], expected)
    return Signature(ports(flat.names, samples), outputs, expected)


def traced(flat: Flat, example: Inputs, inputs: list[Port]) -> Any:
    with explained("torch.export cannot trace the model"):
        axes = [{n: torch.export.Dim.DYNAMIC for n, size in enumerate(each.shape) if size is None} for each in inputs]
        return torch.export.export(flat, tuple(example), dynamic_shapes=(tuple(axes),))


def write_onnx(program: Any, inputs: list[Port], outputs: list[Port], path: Path) -> list[str]:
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
