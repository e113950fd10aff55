"""`rampup recipe`."""

from pathlib import Path
from typing import Any

from rampup.disk import expanded
from rampup.errors import InputError
from rampup.report.recipe_code import Framework, frameworks_of, left_behind, recipe_code
from rampup.runs.folder import RunFolder
from rampup.tuning.outcome import Outcome


def winner_as_code(search: Path, framework: Framework | None) -> dict[str, Any]:
    """Gives the lines as "code", and as "remark" what they leave behind. A command's winner is its line."""
    folder = RunFolder(expanded(search))
    if not folder.outcome.is_file():
        raise InputError(f"{search} holds no finished search. Give the --out of `rampup scale`.")
    outcome = Outcome.read(folder.outcome)
    if not outcome.is_confirmed:
        raise InputError(
            f"The search in {search} ended {outcome.verdict}, so it has no winner to offer. See its report."
        )
    if outcome.winner_command:
        if framework:
            raise InputError(f"The search in {search} tuned a command, so its winner is a line. Leave --for out.")
        return {"code": f"{outcome.winner_command}\n", "remark": "It is your own script, so it has the whole gain."}
    framework = framework or frameworks_of(outcome.workload)[0]
    code = recipe_code(outcome, framework, str(folder.path / "recipe.yaml"))
    return {"code": code, "remark": left_behind(outcome, framework)}
