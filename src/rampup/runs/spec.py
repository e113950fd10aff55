"""Everything that the ranks need to know to do a run."""

import glob
import json
import os
from pathlib import Path
from typing import Any, Literal

from rampup.runs.command import Command
from rampup.runs.files import Stored
from rampup.runs.identity import FREE_ON_RESUME
from rampup.secrets import REFERENCE, hidden

Kind = Literal[
    "train", "describe", "probe", "trace", "check", "scale", "doctor", "bench", "predict", "export", "profile"
]


class RunSpec(Stored):
    format: int = 2
    kind: Kind = "train"
    workload: str  # a registered name, `/path/file.py[:name]`, or `OBJECT`
    data: str | None = None
    options: dict[str, Any] = {}  # for the workload's function, with their secrets hidden
    recipe: Literal["prototype", "fast"] | dict[str, Any] = "prototype"  # a dict holds a recipe file's settings
    # The dict's optimizer settings are relative to the recipe that the workload declares, and not to its own optimizer.
    as_declared: bool = False
    kept: dict[str, Any] = {}  # changes to that recipe, from the attempts before a resume
    settings: dict[str, Any] = {}  # changes on top of those
    seed: int = 0
    init_from: str | None = None
    auto_batch: bool = False  # The batch size is chosen by a probe, when the run first starts.
    from_run: dict[str, str] = {}  # each path above as seen from the run's folder, to find it again after a move
    same_code: bool = False  # The user vouches that changes to the code leave earlier work valid.

    # Set by `scale`.
    command: Command | None = None  # that runs in place of a workload, which then only gives it a name
    score: Literal["none", "valid", "test", "all"] = "all"  # how far the model is scored; "all" adds final metrics
    hold_back: bool = False  # without test rows, use half of the validation rows as such
    max_seconds: float | None = None
    untrained_seeds: list[int] = []  # describe: score a fresh model from each
    variants: list[dict[str, Any]] = []  # probe: changes to the recipe, each measured in turn
    ascending: bool = False  # probe: each variant is larger, so stop at the first that is too large
    profile: bool = False  # probe: also time the parts of a step

    # Set by `bench`, whose timed seconds are `max_seconds`.
    mode: Literal["training", "inference", "tensorrt", "loader"] = "training"
    native: bool = False  # A precision that the hardware would only emulate is refused.

    # Set by `predict` and `export`, whose finished run is `init_from`.
    into: str | None = None  # the file or folder to make
    rows_path: str | None = None  # to predict
    formats: list[str] = []  # to export

    @property
    def devices(self) -> int:
        return int(self._given("devices") or 1)

    @property
    def nodes(self) -> int:
        return int(self._given("nodes") or 1)

    @property
    def ranks_per_node(self) -> int:
        return 1 if self._given("strategy") == "dp" else self.devices

    @property
    def asked_keys(self) -> set[str]:
        """The recipe keys that were given for this run, and so hold even where they equal the workload's recipe."""
        from_file = self.recipe if isinstance(self.recipe, dict) and not self.as_declared else {}
        return {*self.settings, *from_file}

    @property
    def lasting_options(self) -> dict[str, Any]:
        """What a later use of this run must keep. In format 1, clicks were held out evenly whatever their times."""
        is_even = self.format == 1 or self.options.get("time_column") == "none"
        return {"time_column": "none"} if self.workload in ("dlrm", "wide-and-deep") and is_even else {}

    def _given(self, key: str) -> Any:
        return {**(self.recipe if isinstance(self.recipe, dict) else {}), **self.settings}.get(key)

    def replace(self, **changes: Any) -> "RunSpec":
        return RunSpec(**{**self.model_dump(), **changes})

    def placed_in(self, folder: Path) -> "RunSpec":
        named = [str(split_reference(self.workload)[0]), self.data, *self.options.values()]
        paths = [each for each in named if isinstance(each, str) and each.startswith(os.sep)]
        return self.replace(from_run={path: os.path.relpath(path, folder) for path in paths})

    def where_now(self, path: Any, folder: Path) -> Any:
        """A path of this spec: beside the run as before, if the two have moved together, and otherwise as it was."""
        if not isinstance(path, str) or path not in self.from_run:
            return path
        moved = os.path.normpath(folder / self.from_run[path])
        return moved if Path(moved).exists() or glob.glob(moved, recursive=True) else path  # noqa: PTH207

    def continuing(self, earlier: "RunSpec") -> "RunSpec":
        """This spec for a resume, with the settings that the run has had and that its command need not repeat."""
        if self.kind != "train":
            return self
        kept = _implied_by_format_1(earlier) if earlier.format == 1 else earlier.kept
        if "batch_norm" in earlier.settings:
            kept = kept | {"batch_norm": earlier.settings["batch_norm"]}
        return self.replace(kept=kept, options=earlier.lasting_options | self.options)

    def conflict(self, other: "RunSpec") -> str:
        """What `other` asks for and this spec does not, as far as shows without loading the workload."""
        ours, theirs = self._asked(), other._asked()
        if other.workload == OBJECT and split_reference(self.workload)[0]:  # The object may have come from that file.
            theirs["workload"] = ours["workload"]
        differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        if other.format == 1 and not split_reference(self.workload)[0]:
            differing = [name for name in differing if name not in _GUESSED_IN_FORMAT_1]
        return ", ".join(f"{name}={theirs[name]}" if name in theirs else f"no {name}" for name in differing)

    def _asked(self) -> dict[str, Any]:
        recipe = self.recipe if isinstance(self.recipe, dict) else {"recipe": self.recipe}
        asked = {"workload": self.workload, "data": self.data, "init_from": self.init_from, "seed": self.seed}
        asked |= {"auto_batch": self.auto_batch, **hidden("options", self.options), **recipe, **self.settings}
        return {
            name: _plain(value) for name, value in asked.items() if name not in FREE_ON_RESUME and value is not None
        }


def _implied_by_format_1(spec: RunSpec) -> dict[str, Any]:
    """Batch norm was local then, and `ncf` and the image classifiers had other fast recipes."""
    implied: dict[str, Any] = {}
    if spec.devices * spec.nodes > 1 or spec._given("micro_batch_size"):
        implied["batch_norm"] = "local"
    if (spec.workload, spec.recipe) == ("ncf", "fast"):
        rate = 0.005 if spec.options.get("model") == "nvidia" else 0.008
        implied |= {"lr": rate, "betas": [0.8, 0.999], "weight_decay": 0.15, "epochs": 12, "precision": "auto"}
        implied |= {"resident": False, "cuda_graphs": False}
    is_published = spec.options.get("size") != "tiny" and not _plain(spec.options.get("pretrained"))
    if spec.recipe == "fast" and spec.workload in _FAST_CLASSIFIERS_OF_FORMAT_1 and is_published:
        implied |= _FAST_CLASSIFIERS_OF_FORMAT_1[spec.workload]
    return implied


def _plain(value: Any) -> Any:
    """A value as it is wherever the project lies, and whether it was given as text or in Python."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower())
    except ValueError:
        return Path(value).name if Path(value).is_absolute() else REFERENCE.sub("***", value)


_FAST_CLASSIFIERS_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    **{name: {"batch_size": 32, "lr": 0.032} for name in ("resnet50", "resnext101-32x4d", "se-resnext101-32x4d")},
    **{name: {"batch_size": 32, "lr": 0.001} for name in ("efficientnet-b0", "timm")},
    "efficientnet-b4": {"batch_size": 16, "lr": 0.001},
}
_GUESSED_IN_FORMAT_1 = (
    "encoding",
    "separator",
    "decimal",
    "time_zones",
    "pool_splits",
)  # A resume may have to add these options.

OBJECT = "<Workload object>"

# The settings under which any machine can load a workload or use its model.
PLAINEST = {"devices": 1, "nodes": 1, "strategy": "ddp", "precision": "fp32"} | dict.fromkeys(
    ("compile", "cuda_graphs", "checkpoint_activations", "shard_tables"), False
)


def split_reference(workload: str) -> tuple[Path | None, str]:
    """The file and the name in it, for `file.py[:name]`; otherwise no file, and the registered name."""
    stem, separator, name = workload.rpartition(".py:")
    if separator:
        return Path(f"{stem}.py"), name
    return (Path(workload), "workload") if workload.endswith(".py") else (None, workload)
