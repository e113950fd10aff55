"""`rampup report`: finished runs and sweeps, read back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rampup.bench.comparing import Change, compare
from rampup.bench.results import Sweep
from rampup.bench.sweep import SUMMARY
from rampup.errors import InputError
from rampup.runs.files import write_text
from rampup.runs.folder import RunFolder
from rampup.runs.results import Result
from rampup.runs.spec import RunSpec
from rampup.tuning.outcome import Outcome


def hold_runs(paths: Sequence[Path]) -> bool:
    """Says whether the folders hold runs and not sweeps. A mixture is refused."""
    runs = [path for path in paths if RunFolder(path).spec.exists()]
    if runs and (other := next((path for path in paths if path not in runs), None)):
        raise InputError(f"{runs[0]} holds a run and {other} does not. Give only runs, or only sweeps.")
    return bool(runs)


def read_run(path: Path) -> dict[str, Any]:
    """The content of `result.json` or `scale.json`, with the command as "kind"."""
    folder = RunFolder(path.absolute())
    if (kind := RunSpec.read(folder.spec).kind) not in ("train", "scale"):
        raise InputError(f"{path} holds a run of `rampup {kind}`. Give the folder of a `train`, `scale` or `bench`.")
    record = Outcome.read(folder.outcome) if kind == "scale" else Result.read(folder.result)
    return {"kind": kind, **folder.returned(record)}


def read_sweep(folder: Path) -> Sweep:
    if not (path := folder if folder.is_file() else folder / SUMMARY).exists():
        raise InputError(f"{folder} holds no sweep. Give the --out of `rampup bench`, or its {SUMMARY}.")
    return Sweep.read(path)


def compare_sweeps(
    folders: Sequence[Path], tolerance: float, html: Path | None
) -> tuple[list[Sweep], list[list[Change]]]:
    """The sweeps, and how each later one differs from the first."""
    sweeps = list(map(read_sweep, folders))
    changes = [compare(sweeps[0], later, tolerance) for later in sweeps[1:]]
    if html:
        from rampup.bench.page import render

        if html.exists():
            raise InputError(f"{html} exists already. Give another name, or remove it.")
        compared = {f"{folder} against {folders[0]}": each for folder, each in zip(folders[1:], changes, strict=True)}
        write_text(html, render(sweeps[-1], compared))
    return sweeps, changes
