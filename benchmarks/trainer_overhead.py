"""A step of the Lightning and Trainer examples in rampup's loop, against one in their own trainers, in turns.

python benchmarks/trainer_overhead.py

The other trainers run without loggers, progress bars and checkpoints. No side validates, and start-up is left out.
"""

import dataclasses
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import lightning
import numpy as np
import torch
import transformers
from measuring import data

import rampup

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TURNS, WARM_STEPS = 5, 10


def step_seconds(train, steps):
    """`train(steps, note)` calls `note` after each step."""
    times = []
    train(WARM_STEPS + steps, lambda *_, **__: times.append(time.perf_counter()))
    return np.diff(times[WARM_STEPS:]).mean()


def in_rampup(workload):
    def train(steps, note):
        def after_step(model, moment):
            if workload.after_step:
                workload.after_step(model, moment)
            note()

        timed = dataclasses.replace(workload, valid=None, test=None, after_step=after_step, after_validation=None)
        with tempfile.TemporaryDirectory() as out:
            rampup.train(timed, max_steps=steps, out=out, quiet=True)

    return train


def lightnings_sides():
    example = runpy.run_path(EXAMPLES / "lightning_digits.py")
    workload = example["workload"](data("mnist"))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)

    def own(steps, note):
        noting = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=note)
        lightning.Trainer(max_steps=steps, callbacks=[noting], **quiet).fit(example["Classifier"](), workload.train)

    return in_rampup(workload), own, 400


def trainers_sides():
    example = runpy.run_path(EXAMPLES / "hf_trainer.py")
    characters, train, valid, _ = example["read"](data("tinyshakespeare"))

    def own(steps, note):
        trainer = example["trainer"](characters, train, valid)
        trainer.args.max_steps, trainer.args.eval_strategy = steps, "no"
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.add_callback(type("Noting", (transformers.TrainerCallback,), {"on_step_end": note}))
        trainer.train()

    return in_rampup(example["workload"](data("tinyshakespeare"))), own, 50


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, sides in {"Lightning": lightnings_sides, "Trainer": trainers_sides}.items():
        ours, theirs, steps = sides()
        ratios = sorted(step_seconds(ours, steps) / step_seconds(theirs, steps) for _ in range(TURNS))
        print(
            f"{name}: a step takes {statistics.median(ratios):.2f} times as long ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
