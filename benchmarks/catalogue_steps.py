"""The speech, series, molecule, long-text and volume models at their published sizes, against a plain PyTorch loop.

    python benchmarks/catalogue_steps.py [NAME ...]

The two take single steps in turn, on the same synthetic batch, with the same model, loss and kind of optimizer. The
plain loop has that batch ready, and rampup has to load it.
"""

import statistics
import sys
import tempfile
import time
from importlib.metadata import entry_points
from itertools import pairwise

import torch

import rampup

SECONDS, LEAST_PAIRS, WARM_UP = 12, 7, 2
# Small batches of short rows, on which the engine's own work counts for most
OPTIONS = {
    "efficientnet-widese-b0": {},
    "efficientnet-widese-b4": {"image_size": 128},
    "jasper": {"max_seconds": 1},
    "quartznet": {"max_seconds": 4},
    "fastpitch": {"seconds": 2},
    "fastspeech": {"seconds": 2},
    "tacotron2": {"seconds": 0.5},
    "waveglow": {"segment": 1024},
    "tft": {},
    "se3-transformer": {},
    "transformer-xl": {"length": 64, "memory": 64, "segments": 2},
    "gnmt": {},
    "electra": {},
    "bert-tagger": {},
    "nnunet": {"patch_size": 64},
    "vnet": {"patch_size": 48},
    "unet-industrial": {"patch_size": 256},
}
BATCHES = {"tft": 32, "nnunet": 1, "vnet": 1, "transformer-xl": 1}


class Measured(BaseException):
    """Ends the run without a checkpoint."""


def plain_loop(workload):
    model, recipe = workload.model().train(), workload.recipe.replace(lr=1e-6)
    if workload.optimizer:
        optimizer = workload.optimizer(model, recipe)
    elif recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), 1e-6, recipe.momentum, weight_decay=recipe.weight_decay)
    elif recipe.optimizer in ("adam", "adamw"):
        kind = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
        optimizer = kind(model.parameters(), 1e-6, weight_decay=recipe.weight_decay)
    else:  # PyTorch has neither LAMB nor NovoGrad.
        optimizer, _ = rampup.optimizer_for(model, recipe, rows=len(workload.train))

    def step(batch):
        loss = workload.loss(model, batch)
        (loss[0].sum() / loss[1].sum() if isinstance(loss, tuple) else loss.mean()).backward()
        if recipe.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ratios(workload, batch_size):
    """The plain step is taken between two of rampup's, so all the time between two of them is rampup's."""
    plain_step, marks, due = plain_loop(workload), [], []

    def loss(model, batch):
        if due:  # and so not in the checks before the run
            due.clear()
            started = time.perf_counter()
            plain_step(batch)
            marks.append((started, time.perf_counter()))
            if len(marks) > WARM_UP + LEAST_PAIRS and started - marks[WARM_UP][0] > SECONDS:
                raise Measured
        return workload.loss(model, batch)

    timed = rampup.Workload(**vars(workload) | {"loss": loss, "before_step": lambda *_: due.append(True)})
    settings = {"batch_size": batch_size, "micro_batch_size": batch_size, "lr": 1e-6, "workers": 0}
    with tempfile.TemporaryDirectory() as out:
        try:
            rampup.train(timed, out=out, quiet=True, **settings)
        except Measured:
            return [(after - end) / (end - start) for (start, end), (after, _) in pairwise(marks[WARM_UP:])]
    sys.exit("The run ended before enough steps were timed.")


if __name__ == "__main__":
    for name in sys.argv[1:] or OPTIONS:
        workload = entry_points(group="rampup.workloads")[name].load()(rows=4096, **OPTIONS[name])
        low, middle, high = statistics.quantiles(each := ratios(workload, BATCHES.get(name, 2)))
        print(
            f"{name}: {middle:.3f} times the plain step (quartiles {low:.2f}, {high:.2f}; {len(each)} pairs)",
            flush=True,
        )
