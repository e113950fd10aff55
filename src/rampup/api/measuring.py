"""A sweep's attempt at a workload, as the command that it runs sees it."""

from contextlib import closing
from pathlib import Path

from rampup.api.request import build_spec
from rampup.api.runner import Runner
from rampup.bench.plan import Run
from rampup.distributed.group import Group
from rampup.report.live import Display
from rampup.runs.folder import RunFolder
from rampup.runs.spec import RunSpec


def measure(folder: Path) -> None:
    """The command that a workload's attempt runs. It leaves its result in the folder, or why there is none."""
    paths, group = RunFolder(folder), Group()
    with closing(runner := Runner(RunSpec.read(paths.spec).workload, Display(quiet=True), group=group)):
        runner.run(paths, "Measuring")


def spec_of(run: Run) -> RunSpec:
    assert run.measuring is not None
    how = run.measuring
    spec = build_spec(how.workload, how.data, how.recipe, 0, None, how.changes).replace(native=True)
    if how.trains:
        return spec.replace(score="valid")
    return spec.replace(kind="bench", mode=how.mode, max_seconds=how.seconds)
