"""The eight templates of UnifAI's harness, as rampup's own workloads in place of NVIDIA's containers."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rampup.bench.file import Benchmark, SweepFile, Value, param_key
from rampup.errors import InputError
from rampup.recipe.recipe import checked_settings


class Standard(NamedTuple):
    workload: str
    options: tuple[str, ...]  # besides `size`, `rows` and `pretrained`


_CLASSIFIER = ("label_smoothing", "image_size", "augment")

TEMPLATES = {
    "resnet50v1.5": Standard("resnet50", _CLASSIFIER),
    "resnext101-32x4d": Standard("resnext101-32x4d", _CLASSIFIER),
    "se-resnext101-32x4d": Standard("se-resnext101-32x4d", _CLASSIFIER),
    "efficientnet-b0": Standard("efficientnet-b0", _CLASSIFIER),
    "efficientnet-b4": Standard("efficientnet-b4", _CLASSIFIER),
    "efficientdet": Standard("efficientdet", ("label_smoothing", "scale")),
    "ssd": Standard("ssd", ("backbone",)),
    "bart": Standard("bart", ("label_smoothing", "max_source_length", "max_target_length", "beams")),
}

_SYNONYMS = {"train_batch_size": "batch_size", "num_train_epochs": "epochs"}
_BACKBONES = tuple(f"resnet{depth}" for depth in (18, 34, 50, 101, 152))

# Those that mean the same in NVIDIA's scripts, or that only rampup has. Their `warmup`, for one, counts epochs.
_RECIPE_KEYS = (
    *("batch_size", "lr", "epochs", "max_steps", "optimizer", "momentum", "weight_decay", "workers", "target"),
    *("devices", "nodes", "strategy", "micro_batch_size", "fused", "compile", "cuda_graphs", "threads"),
)


def as_workload(benchmark: Benchmark, file: SweepFile, beside: Callable[[str], str]) -> tuple[Benchmark, list[str]]:
    """Turns a template's benchmark into one of a workload, with a note on each part that has no effect."""
    standard, notes, params = TEMPLATES[benchmark.benchmark_template or ""], [], {}
    for name, values in benchmark.params.items():
        name, values = _in_our_words(standard, name, values)
        if reason := _why_not(standard, param_key(name), values):
            notes.append(f"{name} = {', '.join(map(str, values))} is not honoured: {reason}.")
        else:
            params[name] = values
    if benchmark.docker and benchmark.preparation:
        notes.append("Its preparation is for the container, and is not run.")
    data = benchmark.data
    if data is None and benchmark.docker and benchmark.docker.mounts:
        paths = [file.data.get(alias) for alias in benchmark.docker.mounts]
        data, note = _mounted_data(benchmark, [beside(path) for path in paths if path])
        notes.append(note)
    changes: dict[str, object] = {"workload": standard.workload, "data": data, "params": params}
    changes |= {"docker": None, "executable": None, "command": None, "metrics": {}}
    changes |= {"preparation": []} if benchmark.docker else {}
    if "scaling" not in benchmark.model_fields_set and "batch_size" in map(param_key, params):
        changes["scaling"] = "weak"  # The harness's batch is for each GPU.
    return benchmark.model_copy(update=changes), notes


def _mounted_data(benchmark: Benchmark, mounts: list[str]) -> tuple[str | None, str]:
    """Picks the one mount that holds anything, or None for synthetic data, and says so in a note."""
    present = [path for path in mounts if Path(path).is_file() or any(Path(path).glob("*"))]
    if benchmark.params.get("data-backend") == ["synthetic"]:
        return None, "The data is synthetic, as its data-backend says."
    if len(present) == 1:
        return present[0], f"The data is its mount {present[0]}. To choose another, add `data: ALIAS`."
    return None, f"{len(present)} of its mounts hold anything, so the data is synthetic. Add `data: ALIAS`."


def _in_our_words(standard: Standard, name: str, values: list[Value]) -> tuple[str, list[Value]]:
    scales = [re.fullmatch(r"efficientnet_b([0-5])", str(value)) for value in values]
    if (standard.workload, name) == ("efficientdet", "backbone") and all(scales):
        return "scale", [int(found[1]) for found in scales if found]
    return _SYNONYMS.get(param_key(name), name), values


def _why_not(standard: Standard, key: str, values: list[Value]) -> str | None:
    if key in _RECIPE_KEYS:
        try:
            for value in values:
                checked_settings({key: value})
        except InputError as error:
            return str(error).removesuffix(".")
        return None
    if key not in (*standard.options, "size", "rows", "pretrained"):
        return f"it is none of the settings that are passed on to {standard.workload}"
    return f"the backbones are {', '.join(_BACKBONES)}" if key == "backbone" and set(values) - {*_BACKBONES} else None
