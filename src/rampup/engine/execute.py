"""One rank's part of any kind of run."""

import dataclasses
import os

from rampup.distributed.collectives import Store, joined
from rampup.engine import gpu_start
from rampup.engine.context import RunContext, open_splits
from rampup.engine.hardware import choose_precision, pick_device, seed_all
from rampup.engine.identity import identity_as_loaded
from rampup.engine.identity.configuration import watching_files
from rampup.engine.opening import framework_of
from rampup.engine.resolve import choose_recipe, load_workload
from rampup.engine.tasks.batch_size import choose_batch
from rampup.engine.tasks.bench import benchmark
from rampup.engine.tasks.describe import describe
from rampup.engine.tasks.doctor import examine
from rampup.engine.tasks.export import export
from rampup.engine.tasks.predict import predict
from rampup.engine.tasks.probe import probe
from rampup.engine.tasks.profile import profile
from rampup.engine.tasks.trace import trace
from rampup.engine.torch.cuda_autocast import safe_autocast
from rampup.engine.torch.settings import settings_restored
from rampup.engine.training.train import run_training
from rampup.errors import InputError
from rampup.faults.heartbeat import Heartbeat
from rampup.recipe import Recipe
from rampup.runs.files import Stored
from rampup.runs.folder import RunFolder
from rampup.runs.results import Machine
from rampup.runs.spec import RunSpec
from rampup.secrets import printing_no_secrets
from rampup.workload import Workload
from rampup.world import World

_KINDS = {
    "train": run_training,
    "describe": describe,
    "probe": probe,
    "trace": trace,
    "profile": profile,
    "bench": benchmark,
    "predict": predict,
    "export": export,
}
_DOCTORS_PATIENCE_SECONDS = 60
# A workload's file may use JAX before the ranks have met, and would then take most of every GPU's memory.
_BEFORE_LOADING = {"KERAS_BACKEND": "torch", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def execute(folder: RunFolder, world: World, given: Workload | None = None, store: Store | None = None) -> Stored:
    """Does what the folder's spec asks for. Rank 0 also leaves the result in the folder."""
    spec, device, heartbeat = RunSpec.read(folder.spec), pick_device(world), Heartbeat()
    gpu_start.start(device)  # before the workload loads, whose `.cuda()` then means this rank's GPU
    with settings_restored(device), safe_autocast(device), heartbeat.beating(folder, world.rank), printing_no_secrets():
        if spec.kind == "doctor":
            heartbeat.set_limit(_DOCTORS_PATIENCE_SECONDS)
            heartbeat.mark("in a test all-reduce")
            with joined(world, device, store) as ranks:
                examination = examine(world, ranks)
                if world.rank == 0:
                    examination.write(folder.result)
                return examination

        for name, value in _BEFORE_LOADING.items():
            os.environ.setdefault(name, value)
        seed_all(0)  # An unseeded split of the data then comes out the same on every rank and in every run.
        with watching_files() as opened:
            loaded = load_workload(spec, given)
        workload = loaded.workload
        recipe = choose_recipe(spec, workload)
        heartbeat.set_limit(recipe.stall_seconds)
        if recipe.strategy == "dp" and world.size > 1:
            raise InputError("strategy=dp is one process. Give it with --set and --devices, and with no launcher.")
        if recipe.ranks != world.size and spec.kind != "describe" and world.launcher is None:
            raise InputError(f"The workload's recipe asks for {recipe.ranks} devices. Say how many with --devices.")
        framework = framework_of(workload)
        with joined(world, framework.collective_device(world), store) as ranks, framework.joined(world, ranks):
            recipe = _fitted(recipe, spec, framework.machine())
            feeds = open_splits(spec, world, workload, recipe)
            run = RunContext(spec, folder, world, workload, recipe, feeds, heartbeat, ranks)
            if len(set(ranks.gather(run.fingerprint()))) > 1:
                raise InputError("The ranks built different data. Seed whatever makes or splits the workload's rows.")
            if spec.kind not in ("trace", "profile"):  # Those are never reused.
                identity = identity_as_loaded(run, loaded, opened) if world.rank == 0 else run.identity
                run = dataclasses.replace(run, identity=ranks.gather(identity)[0])
            if spec.auto_batch:
                choice = choose_batch(run)
                run = dataclasses.replace(run.with_recipe(recipe.replace(**choice.settings)), notes=choice.explanation)
            result = _KINDS[spec.kind](run)
            if world.rank == 0 and spec.kind != "train":  # Training stores its result before it removes checkpoints.
                result.write(folder.result)
            return result


def _fitted(recipe: Recipe, spec: RunSpec, machine: Machine) -> Recipe:
    """Resolves what depends on the hardware. A workload's fast recipe uses CUDA graphs only where there are any."""
    if recipe.cuda_graphs and not machine.gpus:
        if spec.recipe != "fast" or "cuda_graphs" in spec.settings:
            raise InputError("cuda_graphs needs a CUDA GPU, and none can be seen. Run with --set cuda_graphs=false.")
        recipe = recipe.replace(cuda_graphs=False)
    return recipe.replace(precision=choose_precision(recipe.precision, machine, spec.native))
