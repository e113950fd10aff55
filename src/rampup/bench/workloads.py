"""How a sweep reaches workloads: through functions that the command hands it."""

from collections.abc import Callable
from dataclasses import dataclass

from rampup.bench.plan import Run
from rampup.runs.results import Description
from rampup.runs.spec import RunSpec


@dataclass(frozen=True)
class Workloads:
    build_spec: Callable[..., RunSpec]
    command_line: Callable[..., str]
    describe: Callable[[RunSpec], Description]

    def spec_of(self, run: Run) -> RunSpec:
        assert run.measuring is not None
        how = run.measuring
        spec = self.build_spec(how.workload, how.data, how.recipe, 0, None, how.changes).replace(native=True)
        if how.trains:
            return spec.replace(score="valid")
        return spec.replace(kind="bench", mode=how.mode, max_seconds=how.seconds)
