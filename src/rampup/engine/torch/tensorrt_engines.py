"""TensorRT engines: built from ONNX, and run on torch's tensors."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rampup.errors import InputError, RunError, UnsupportedError
from rampup.extras import require
from rampup.runs.results import Port

_TYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


def require_tensorrt(device: torch.device) -> None:
    if device.type != "cuda":
        raise UnsupportedError(
            "TensorRT builds its engine on the NVIDIA GPU that will run it, and none can be seen here. Run this on "
            "that GPU, or export --format onnx and give model.onnx to trtexec there."
        )
    require("tensorrt")


def build(onnx: Path, names: Sequence[str], samples: Sequence[Sequence[Tensor]], most_rows: int, tf32: bool) -> bytes:
    """The engine computes in the model's own types, and is tuned for the last sample.

    It takes up to `most_rows` rows. Any other axis that varies may be as long as it is in the samples.
    """
    trt = require("tensorrt")
    builder = trt.Builder(_logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _logger())
    if not parser.parse_from_file(str(onnx)):
        raise InputError(f"TensorRT cannot take the model: {parser.get_error(0).desc()}. Use another runtime.")
    profile, config = builder.create_optimization_profile(), builder.create_builder_config()
    for name in (network.get_input(number).name for number in range(network.num_inputs)):
        shapes = [tuple(sample[names.index(name)].shape) for sample in samples]
        rows, *others = zip(*shapes, strict=True)
        least = [1, *(axis[0] if len(set(axis)) == 1 else min(2, *axis) for axis in others)]
        profile.set_shape(name, least, shapes[-1], [max(most_rows, *rows), *map(max, others)])
    config.add_optimization_profile(profile)
    if not tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise RunError("TensorRT could not build an engine. It says why in the run's rank-0.log.")
    return bytes(plan)


class Engine:
    def __init__(self, plan: bytes, names: Sequence[str], outputs: Sequence[Port], device: torch.device) -> None:
        self._names, self._outputs, self._device = names, [each.name for each in outputs], device
        self._runtime = require("tensorrt").Runtime(_logger())  # It must outlive the engine, as that must the context.
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._context = self._engine.create_execution_context()
        self._known = {self._engine.get_tensor_name(number) for number in range(self._engine.num_io_tensors)}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Queues it on torch's current stream. The inputs are contiguous, and on the device."""
        context = self._context
        for name, tensor in zip(self._names, inputs, strict=True):
            if name in self._known:
                context.set_input_shape(name, tuple(tensor.shape))
                context.set_tensor_address(name, tensor.data_ptr())
        outputs = []
        for name in self._outputs:
            if min(shape := tuple(context.get_tensor_shape(name))) < 0:
                raise InputError(f"The size of the output {name} depends on the data. Use ONNX with another runtime.")
            outputs.append(torch.empty(shape, dtype=self._type_of(name), device=self._device))
            context.set_tensor_address(name, outputs[-1].data_ptr())
        if not context.execute_async_v3(_stream_of(self._device)):
            raise RunError("TensorRT could not run its engine. It says why in the run's rank-0.log.")
        return outputs

    def placed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Gives the inputs on the device and in the engine's types."""
        return [
            each.to(self._device, self._type_of(name)).contiguous() if name in self._known else each
            for name, each in zip(self._names, inputs, strict=True)
        ]

    def on_the_host(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        placed = self.placed(inputs)
        return [each.cpu() for each in self(placed)]

    def _type_of(self, name: str) -> torch.dtype:
        return _TYPES[self._engine.get_tensor_dtype(name).name]


def _stream_of(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


@cache
def _logger() -> Any:
    """TensorRT keeps the first that it is given."""
    trt = require("tensorrt")
    return trt.Logger(trt.Logger.WARNING)
