"""Times one model on one device in rampup and in two loops of plain PyTorch, and prints a line of JSON for each.

    python benchmarks/gpu_report/race.py ncf|resnet50|bert [toy]

All three train the workload's own model, loss and optimizer, at one batch size.
"""

import gc
import json
import sys
import tempfile
import time
from contextlib import nullcontext
from importlib.metadata import entry_points
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch

from rampup.api.request import build_spec
from rampup.engine.execute import execute
from rampup.errors import InputError
from rampup.loader.loader import Loader
from rampup.runs.folder import RunFolder
from rampup.world import World

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_A_GPU = DEVICE.type == "cuda"


class Race(NamedTuple):
    about: str
    options: dict
    batch_size: int
    settings: list[dict]  # on top of the workload's fast recipe, each tried in turn


RACES = {
    # NVIDIA's published batch
    "ncf": Race(
        "NCF with NVIDIA's model, at MovieLens-20M's size",
        {"model": "nvidia", "size": "ml-20m"},
        2**20,
        [{"sparse": False}, {"sparse": False, "compile": True}],
    ),
    "resnet50": Race("ResNet-50 on images of 224 x 224", {}, 128, [{}, {"cuda_graphs": True}]),
    "bert": Race("BERT-base on rows of 128 tokens", {}, 64, [{}]),
}
TOYS = {"ncf": {"size": "small"}, "resnet50": {"size": "tiny"}, "bert": {"size": "tiny"}}


def say(**line):
    print(json.dumps(line), flush=True)


def speed_of(step, batch_size, seconds):
    def steps(many):
        started = time.perf_counter()
        for _ in range(many):
            step()
        if ON_A_GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    steps(3)
    many = max(1, round(seconds / (steps(2) / 2)))
    return many * batch_size / steps(many)


def stepper(workload, batches, tuned):
    """The tuned loop has what an engineer adds by hand: mixed precision, TF32, a fused optimizer, the autotuner."""
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = tuned
    model, recipe = workload.model().to(DEVICE).train(), workload.fast
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[recipe.optimizer]
    own = {"momentum": recipe.momentum} if recipe.optimizer == "sgd" else {}
    optimizer = kind(model.parameters(), 1e-5, weight_decay=recipe.weight_decay, fused=tuned or None, **own)
    half = torch.bfloat16 if not ON_A_GPU or torch.cuda.is_bf16_supported(False) else torch.float16
    scaler = torch.amp.GradScaler(enabled=tuned and half == torch.float16)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", half) if tuned and ON_A_GPU else nullcontext():
            losses = workload.loss(model, next(batches))
        scaler.scale(losses[0].sum() / losses[1].sum() if isinstance(losses, tuple) else losses.mean()).backward()
        if recipe.clip_norm:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
        scaler.step(optimizer)
        scaler.update()

    return step


def ready_batches(workload, batch_size, tuned):
    """A few, made ahead, so that no loop pays for reading. Only the plain one copies each to the device."""
    loader = Loader(workload.train, batch_size, to="torch", transform=workload.transform)
    made = [batch for batch, _ in zip(loader, range(4), strict=False)]
    return cycle([batch.to(DEVICE) for batch in made]) if tuned else (batch.to(DEVICE) for batch in cycle(made))


def in_rampup(workload, settings, seconds):
    """As `rampup bench` does, reading and sampling included. A fast path that is dropped is named."""
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(Path(path))
        build_spec(workload, None, "fast", 0, None, settings).replace(kind="bench", max_seconds=seconds).write(
            folder.spec
        )
        timing = execute(folder, World(), workload)
        for line in folder.events.read_text().splitlines() if folder.events.exists() else ():
            if "dropped" in (text := json.loads(line).get("text", "")):
                say(problem=text)
    return timing.metrics["samples_per_second"]


def main(name, toy=None):
    race, seconds = RACES[name], 0.05 if toy else 2
    batch_size, settings = (16, [{}]) if toy else (race.batch_size, race.settings)
    workload = entry_points(group="rampup.workloads")[name].load()(**TOYS[name] if toy else race.options)
    say(about=f"{race.about}. Synthetic rows, in batches of {batch_size:,}.")
    loops = {"plain": "fp32, with ready batches", "tuned": "mixed precision, fused, with ready batches on the device"}
    for side, text in loops.items():
        step = stepper(workload, ready_batches(workload, batch_size, side == "tuned"), side == "tuned")
        say(side=side, samples_per_second=speed_of(step, batch_size, seconds), settings=text)
        del step
        gc.collect()
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = False
    for changes in settings:
        try:
            speed = in_rampup(workload, changes | {"batch_size": batch_size}, seconds)
        except InputError as error:
            say(problem=str(error))
        else:
            words = ["--recipe fast", *(f"{key}={value}" for key, value in changes.items())]
            say(side="rampup", samples_per_second=speed, settings=" ".join(words))


if __name__ == "__main__":
    main(*sys.argv[1:])
