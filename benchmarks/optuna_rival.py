"""What plain Optuna TPE finds in the seconds that a finished `scale` took to probe and search.

python benchmarks/optuna_rival.py SEARCH OUT

It has the recipe keys that `scale` has, the same bar, and trials that start as quickly and validate as seldom. It
minimizes a trial's seconds under the constraint of the bar, and a trial ends once it has outlasted the best so far.
"""

import json
import math
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path

import optuna

from rampup.api.runner import Runner
from rampup.errors import InputError, RunError
from rampup.recipe.file import recipe_text
from rampup.report.live import Display
from rampup.runs.folder import RunFolder
from rampup.runs.results import Result
from rampup.runs.spec import RunSpec
from rampup.tuning.outcome import Outcome
from rampup.tuning.trainable import TrainableWorkload
from rampup.tuning.trials import start

SWITCHES = ("fused", "channels_last", "resident", "group_by_length", "compile_cache", "sparse")


def suggested(trial, outcome):
    prototype, workload = outcome.prototype, outcome.workload
    is_sgd = (optimizer := trial.suggest_categorical("optimizer", optimizers(prototype))) == "sgd"
    most_doublings = min(8, int(math.log2(workload.rows["train"] / prototype.batch_size)))
    settings = {
        "optimizer": optimizer,
        "lr": trial.suggest_float("sgd_lr", 1e-2, 1, log=True)
        if is_sgd
        else trial.suggest_float("lr", 1e-4, 0.1, log=True),
        "batch_size": int(prototype.batch_size * 2 ** trial.suggest_int("doublings", -2, most_doublings)),
        "epochs": prototype.epochs * trial.suggest_float("length", 1 / 32, 1, log=True),
        "betas": (trial.suggest_float("beta1", 0.7, 0.95), 1 - trial.suggest_float("1-beta2", 0.001, 0.05, log=True)),
        "weight_decay": trial.suggest_categorical("weight_decay", [prototype.weight_decay, 0.01, 0.1]),
        "warmup": trial.suggest_float("warmup", 0, 0.3),
        "decay": "linear",
        "cooldown": trial.suggest_float("cooldown", 0.2, 1),
        "average": trial.suggest_categorical("average", [None, 0.1]),
    }
    if workload.table_scale != 1:  # It has embedding tables.
        settings["table_lr_factor"] = trial.suggest_float("table_lr_factor", 1, 10, log=True)
    settings |= {key: trial.suggest_categorical(key, [False, True]) for key in SWITCHES if key in workload.tunable}
    return prototype.replace(**settings)


def optimizers(prototype):
    return list(dict.fromkeys([prototype.optimizer, "adamw", "muon", "soap"]))


def main(search, out):
    outcome, trainable = Outcome.read(search.outcome), TrainableWorkload(RunSpec.read(search.spec))
    recipes, longest = [], statistics.median(run.seconds for run in outcome.reference)
    deadline = time.perf_counter() + outcome.search_seconds

    def passed():
        return [each for each in study.trials if each.user_attrs.get("shortfall", math.inf) <= 0]

    def objective(trial):
        recipes.append(suggested(trial, outcome))
        limit = min(longest, deadline - time.perf_counter(), *(each.value for each in passed()))
        folder = RunFolder(out / f"trial-{trial.number}")
        validated_once = recipes[-1].replace(eval_every=math.ceil(recipes[-1].epochs))
        spec = trainable.training(validated_once, 1000 + trial.number, "valid", max(1, limit))
        try:
            start(folder, spec, "Trial", runner)
            run = Result.read(folder.result)
        except (InputError, RunError):
            run = None
        quality = run.best.quality if run and run.best else math.nan
        shortfall = outcome.workload.direction * (outcome.bar - quality)
        trial.set_user_attr("shortfall", shortfall if math.isfinite(shortfall) else sys.float_info.max)
        if not run or run.status != "completed":
            trial.set_user_attr("shortfall", max(trial.user_attrs["shortfall"], sys.float_info.min))
        return run.seconds if run else longest

    sampler = optuna.samplers.TPESampler(seed=0, constraints_func=lambda trial: [trial.user_attrs["shortfall"]])
    study = optuna.create_study(sampler=sampler)
    with closing(Runner(None, Display(quiet=True))) as runner:
        study.optimize(objective, timeout=outcome.search_seconds)

    if not any(out.glob("trial-*/result.json")):
        sys.exit(f"Every trial failed, so this is no fair rival. See {out}/trial-0.")
    best = min(passed(), key=lambda each: each.value, default=None)
    if best:
        (out / "recipe.yaml").write_text(recipe_text(recipes[best.number], "The best of Optuna's trials."))
    found = json.dumps({"trials": len(study.trials), "seconds": best and best.value})
    (out / "study.json").write_text(found)
    print(found)


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), Path(sys.argv[2]))
