"""The hidden `rampup measure`, which a sweep's attempt at a workload runs. Stored job scripts call it."""

from contextlib import closing
from pathlib import Path

from rampup.api.runner import Runner
from rampup.distributed.group import Group
from rampup.report.live import Display
from rampup.runs.folder import RunFolder


def measure(folder: Path) -> None:
    """The command that a workload's attempt runs. It leaves its result in the folder, or why there is none."""
    with closing(Runner("measure", Display(quiet=True), group=Group())) as runner:
        runner.run(RunFolder(folder), "Measuring")
