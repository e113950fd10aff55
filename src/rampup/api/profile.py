"""`rampup profile`."""

from contextlib import closing
from typing import Any

from rampup.api.request import PathLike, build_spec, require_alone
from rampup.api.runner import Runner
from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.report.live import Display
from rampup.report.profile_advice import advice, matmul_share
from rampup.runs.folder import claim, out_path
from rampup.runs.results import StepProfile
from rampup.workload import Workload


def profile(
    workload: Workload | PathLike,
    *,
    data: PathLike | None = None,
    recipe: Recipe | PathLike = "prototype",
    out: PathLike | None = None,
    quiet: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """Takes a few seconds of steps, and says where their time goes and what would help. The arguments are `train`'s.

    Returns the content of `result.json`, with "advice", "matmul_share" and the path of the "trace".
    """
    spec = build_spec(workload, data, recipe, 0, None, changes).replace(kind="profile", score="none")
    require_alone("profile")
    if spec.auto_batch:
        raise InputError("profile times one batch size. Give --batch-size a number.")
    with closing(Runner(workload, Display(quiet))) as runner:
        runner.require(spec.ranks_per_node, spec.nodes)
        with claim(out_path(out, spec.workload, "profile"), spec) as folder:
            found = runner.run(folder, "Profiling").read(StepProfile)
    more = {"advice": list(advice(found)), "matmul_share": matmul_share(found), "trace": str(folder.timeline)}
    return folder.returned(found) | more
