"""Where each of a search's runs is stored, and what marks it as finished."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.runs.files import Stored
from rampup.runs.folder import RunFolder
from rampup.runs.spec import RunSpec
from rampup.tuning.load import Load

Stage = Literal["reference", "probe", "search", "confirm", "timing", "ladder"]

MARKER = "finished.json"


class Finished(Stored):
    """Marks a trial as done."""

    seconds: float  # start-up included
    error: str | None = None
    out_of_memory: bool = False
    blamed: bool = False  # Any failure in it was found to be the recipe's own.
    failed_seconds: float = 0  # of the attempts before this one
    load: Load | None = None
    again: bool | None = None  # whether it is measured again, once that is decided for a disturbed trial
    waited_seconds: float = 0  # for that decision

    @property
    def failure(self) -> Literal["out_of_memory", "failed"]:
        return "out_of_memory" if self.out_of_memory else "failed"


@dataclass(frozen=True)
class Task:
    stage: Stage
    spec: RunSpec
    label: str
    turn: int = 1  # A trial that is measured again has a folder for each turn.


class TrialFolders:
    """Finds a trial by what its `spec.json` asks for. What the workload is, and where, is no part of that.

    Args:
        usable: Says whether the trial of a stored spec may be used.
    """

    def __init__(self, path: Path, usable: Callable[[RunSpec], bool]) -> None:
        self._path, self.usable = path, usable
        self._stored: dict[str, Path] = {}
        for folder in sorted(path.glob("*-*"), key=lambda each: ((each / MARKER).exists(), each)):
            stage, _, *turn = folder.name.split("-")
            if (spec := RunSpec.read_if_sound(RunFolder(folder).spec)) and usable(spec):
                with suppress(InputError):
                    self._stored["-".join([stage, _digest(spec), *turn])] = folder

    def of(self, task: Task) -> RunFolder:
        name = f"{task.stage}-{_digest(task.spec)}" + (f"-{task.turn}" if task.turn > 1 else "")
        return RunFolder(self._stored.get(name, self._path / name))


def finished_trials(folder: RunFolder) -> int:
    return len(list(folder.path.glob(f"trials/*/{MARKER}")))


def _digest(spec: RunSpec) -> str:
    """Defaults are left out, so that a recipe key that a later release adds renames no trial."""
    settings = spec.recipe if isinstance(spec.recipe, dict) else {}
    recipe = Recipe(**settings).model_dump(mode="json", exclude_defaults=True)
    asked = spec.model_dump(mode="json", include={"kind", "seed", "score", "variants", "ascending", "profile"})
    return hashlib.blake2b(json.dumps([asked, recipe], sort_keys=True).encode(), digest_size=5).hexdigest()
