"""ONNX Runtime stands in for TensorRT, behind the calls of its interface that rampup makes."""

import ctypes
import json
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import toys
from pretended_gpu import context

import rampup
from rampup.engine.tasks.bench import benchmark
from rampup.engine.torch import tensorrt_engines


class Engine:
    """It is its own execution context, and reads and writes the addresses that it is given."""

    error = 0.0

    def __init__(self, plan):
        self.session, self.shapes, self.addresses = onnxruntime.InferenceSession(plan), {}, {}
        self.ports = [*self.session.get_inputs(), *self.session.get_outputs()]
        self.num_io_tensors = len(self.ports)
        self.set_input_shape, self.set_tensor_address = self.shapes.__setitem__, self.addresses.__setitem__

    def create_execution_context(self):
        return self

    def get_tensor_name(self, number):
        return self.ports[number].name

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name="FLOAT")

    def get_tensor_shape(self, name):
        return self.shapes.get(name, (next(iter(self.shapes.values()))[0], *self.ports[-1].shape[1:]))

    def array(self, name):
        pointer = ctypes.cast(self.addresses[name], ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(pointer, self.get_tensor_shape(name))

    def execute_async_v3(self, stream):
        (output,) = self.session.run(None, {name: self.array(name) for name in self.shapes})
        self.array(self.ports[-1].name)[:] = output + self.error
        return True


@pytest.fixture
def tensorrt(monkeypatch):
    def parse(path):
        with open(path, "rb") as file:  # noqa: PTH123
            builder.build_serialized_network.return_value = file.read()
        return True

    trt = Mock(NetworkDefinitionCreationFlag=Mock(STRONGLY_TYPED=1))
    builder = trt.Builder()
    builder.create_network.return_value = SimpleNamespace(num_inputs=1, get_input=lambda n: SimpleNamespace(name="x"))
    trt.OnnxParser().parse_from_file, trt.Runtime().deserialize_cuda_engine = parse, Engine
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(tensorrt_engines, "require_tensorrt", lambda device: None)
    monkeypatch.setattr(tensorrt_engines, "_stream_of", lambda device: 0)
    return builder


def test_an_engine_is_exported_for_any_batch_up_to_the_evaluations(tensorrt, tmp_path):
    workload = toys.mlp(double=False)
    rampup.train(workload, out=tmp_path, max_steps=1, quiet=True)
    exported = rampup.export(tmp_path, formats="tensorrt", workload=workload, quiet=True)
    assert exported["files"] == ["model.plan"]
    assert exported["differences"]["tensorrt"] < 1e-5
    assert tensorrt.create_optimization_profile().set_shape.call_args.args == ("x", [1, 6], (48, 6), [48, 6])


def test_an_engine_with_other_outputs_is_not_timed(tensorrt, monkeypatch, tmp_path):
    run = context(toys.mlp(double=False), tmp_path)
    run = type(run)(**vars(run) | {"spec": run.spec.replace(mode="tensorrt", max_seconds=0.01)})
    assert benchmark(run).metrics["batch_size"] == 48
    monkeypatch.setattr(Engine, "error", 0.1)
    with pytest.raises(rampup.RunError, match="differ from torch's"):
        benchmark(run)


def test_without_a_gpu_it_is_refused(baseline, quick_command, toys_file, tmp_path):
    done = quick_command("export", baseline("mlp").path, "--format", "tensorrt", "--out", tmp_path / "export")
    assert "none can be seen here" in done.stderr
    assert not (tmp_path / "export").exists()


def test_a_sweep_without_a_gpu_lists_it_as_unsupported(quick_command, toys_file, tmp_path):
    served = {"workload": f"{toys_file}:mlp", "mode": "inference", "runtime": "tensorrt"}
    sweep = {"systems": {"here": {"devices-ids": [0]}}, "benchmarks": {"served": served}}
    (tmp_path / "sweep.yml").write_text(json.dumps(sweep))
    (found,) = json.loads(quick_command("bench", "sweep.yml", "--json").stdout)["runs"]
    assert (found["status"], found["message"][:8]) == ("unsupported", "TensorRT")


@pytest.mark.gpu
def test_a_real_engine_gives_torchs_outputs(train, quick_command):
    pytest.importorskip("tensorrt")
    done = quick_command("export", train("mlp", double=False).path, "--format", "tensorrt", "--json")
    assert json.loads(done.stdout)["differences"]["tensorrt"] < 1e-4
