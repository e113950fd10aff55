"""`rampup submit`."""

import os
from contextlib import closing

from rampup.api.runner import Runner
from rampup.errors import InputError
from rampup.launch.sites import load_site
from rampup.launch.slots import WITHOUT_GPUS
from rampup.launch.slurm.sbatch import JobRequest
from rampup.launch.slurm.submit import Submission, plan
from rampup.readers.cache import cache_folders
from rampup.report.live import Display
from rampup.runs.folder import RunFolder
from rampup.runs.identity import difference
from rampup.runs.results import Result
from rampup.runs.spec import PLAINEST, RunSpec


def use_cache_of(site: str) -> None:
    """So that data is fetched and prepared here into the folder in which the job will look for it."""
    if folder := load_site(site).environment.get("RAMPUP_DATA"):
        os.environ["RAMPUP_DATA"] = str(folder)


def prepare(asked: Submission, display: Display, load: bool = True) -> tuple[JobRequest, str]:
    """Gives the job and its script. With `load`, the workload is first loaded here, unless it lives in a container."""
    job, script = plan(asked, cache_folders(), display.say)
    if load and asked.spec and not asked.spec.command and job.container is None:
        _load(asked.spec, job.folder, display)
    return job, script


def _load(spec: RunSpec, folder: RunFolder, display: Display) -> None:
    """Finds before the wait what the job would refuse. It also fetches and prepares the data, for offline nodes.

    A login node's GPU is everyone's, so it is left alone.
    """
    with closing(runner := Runner(spec.workload, display)):
        found = runner.describe(spec.replace(settings=spec.settings | PLAINEST, auto_batch=False), WITHOUT_GPUS)
    display.say(f"The workload loads: {found.rows['train']:,} training rows, {found.parameters:,} parameters.")
    earlier = Result.read_if_sound(folder.result)
    if earlier is None or earlier.identity.recipe is None:
        return
    then = earlier.identity.model_copy(update={"recipe": earlier.identity.recipe.replace(**PLAINEST)})
    stored = RunSpec.read_if_sound(folder.spec)
    is_the_recipe_known = not spec.auto_batch and not (stored and stored.kept)
    if change := difference(then if is_the_recipe_known else then.without_recipe(), found.identity, spec.same_code):
        raise InputError(f"The run in {folder.path} cannot go on, since {change}. Resume it as it was.")
