"""One rank's part of any kind of run."""

import dataclasses
import os

from rampup.engine.batch_choice import choose_batch
from rampup.engine.benchmarking import benchmark
from rampup.engine.describing import describe
from rampup.engine.doctor import examine
from rampup.engine.exporting import export
from rampup.engine.frameworks import framework_of
from rampup.engine.identity import identity_as_loaded
from rampup.engine.identity.configuration import watching_files
from rampup.engine.job import open_job
from rampup.engine.predicting import predict
from rampup.engine.probing import probe
from rampup.engine.pulse import Pulse
from rampup.engine.resolve import choose_recipe, load_workload
from rampup.engine.torch.hardware import choose_precision, pick_device, seed_all, settings_restored
from rampup.engine.torch.ranks import Store, joined
from rampup.engine.tracing import trace
from rampup.engine.training import run_training
from rampup.errors import InputError
from rampup.runs.files import Stored
from rampup.runs.folder import RunFolder
from rampup.runs.spec import RunSpec
from rampup.secrets import printing_no_secrets
from rampup.workload import Workload
from rampup.world import World

_KINDS = {
    "train": run_training,
    "describe": describe,
    "probe": probe,
    "trace": trace,
    "bench": benchmark,
    "predict": predict,
    "export": export,
}
_DOCTORS_PATIENCE_SECONDS = 60
# A workload's file may use JAX before the ranks have met, and would then take most of every GPU's memory.
_BEFORE_LOADING = {"KERAS_BACKEND": "torch", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def execute(folder: RunFolder, world: World, given: Workload | None = None, store: Store | None = None) -> Stored:
    """Does what the folder's spec asks for. Rank 0 also leaves the result in the folder."""
    spec, device, pulse = RunSpec.read(folder.spec), pick_device(world), Pulse()
    with settings_restored(device), pulse.beating(folder, world.rank), printing_no_secrets():
        if spec.kind == "doctor":
            pulse.set_limit(_DOCTORS_PATIENCE_SECONDS)
            pulse.mark("in a test all-reduce")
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
        pulse.set_limit(recipe.stall_seconds)
        if recipe.strategy == "dp" and world.size > 1:
            raise InputError("strategy=dp is one process. Give it with --set and --devices, and with no launcher.")
        if recipe.ranks != world.size and spec.kind != "describe" and world.launcher is None:
            raise InputError(f"The workload's recipe asks for {recipe.ranks} devices. Say how many with --devices.")
        framework = framework_of(workload)
        with joined(world, framework.meeting_device(world), store) as ranks, framework.joined(world, ranks):
            recipe = recipe.replace(precision=choose_precision(recipe.precision, framework.machine(), spec.native))
            job = open_job(spec, folder, world, workload, recipe, pulse)
            if len(set(ranks.gather(job.fingerprint()))) > 1:
                raise InputError("The ranks built different data. Seed whatever makes or splits the workload's rows.")
            if spec.kind != "trace":  # A check is never reused.
                identity = identity_as_loaded(job, loaded, opened) if world.rank == 0 else job.identity
                job = dataclasses.replace(job, identity=ranks.gather(identity)[0])
            if spec.auto_batch:
                choice = choose_batch(job, ranks)
                job = dataclasses.replace(job.with_recipe(recipe.replace(**choice.settings)), notes=choice.explanation)
            return _KINDS[spec.kind](job)
