"""The start of a search or of its resume: the workload is loaded, and must be the one that the folder's trials ran."""

from functools import partial

from rampup.errors import InputError
from rampup.runs.folder import RunFolder
from rampup.runs.identity import difference
from rampup.runs.results import Description
from rampup.runs.spec import RunSpec
from rampup.tuning.trainable import Trainable
from rampup.tuning.trial_folders import TrialFolders, finished_trials
from rampup.tuning.trials import Runner, Trials, start


def open_search(trainable: Trainable, folder: RunFolder, runner: Runner, untrained: int) -> tuple[Description, Trials]:
    """Loads the workload, and scores so many `untrained` models."""
    stored = folder.path / "workload.json"
    earlier, workload = Description.read_if_sound(stored), _describe(trainable, folder, runner, untrained)
    if workload.periods:
        raise InputError("scale needs one training run, and this workload has periods. Scale it without them.")

    # Format 1 stored a recipe as declared, which a workload's own optimizer may not have followed.
    misstated = bool(earlier and earlier.format == 1 and earlier.own_optimizer and earlier.recipe != workload.recipe)
    if earlier is None or (workload.command and not finished_trials(folder)):  # Its first run may have failed.
        workload.write(stored)
    else:
        identity = earlier.identity.without_recipe() if misstated else earlier.identity
        if change := difference(identity, workload.identity, trainable.same_code):
            raise InputError(f"Since the search in {folder.path} began, {change}. Undo that, or choose another --out.")
    folders = TrialFolders(folder.path / "trials", partial(_is_usable, trainable, misstated))
    return workload, Trials(folders, trainable, workload, runner)


def _describe(trainable: Trainable, folder: RunFolder, runner: Runner, untrained: int) -> Description:
    """Never answered from an earlier folder, so that a resume notices what has changed."""
    own = RunFolder(folder.path / "trials" / "workload")
    Description.read_if_sound(own.result)
    seeds = [trainable.seed + offset for offset in range(untrained)]
    start(own, trainable.describing(seeds), "Loading the workload", runner)
    return Description.read(own.result)


def _is_usable(trainable: Trainable, misstated: bool, trial: RunSpec) -> bool:
    return not (misstated and trial.format == 1) and not trainable.asked_otherwise(trial)
