"""`report.html`: one file that needs no network and runs no script."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from rampup import wording
from rampup.recipe import Recipe
from rampup.report.charts import draw_charts
from rampup.report.recipe_code import frameworks_of, left_behind, recipe_code
from rampup.runs.spec import OBJECT
from rampup.tuning.outcome import Outcome

_HEADLINES = {
    "kept": "Faster, and the quality held",
    "reached_target": "Faster, and it reaches the target",
    "same_result": "Faster, with the same result",
    "worse": "The faster settings lost too much quality",
    "inconclusive": "There is not enough evidence yet",
    "no_gain": "Nothing faster was found",
}


def render(outcome: Outcome) -> str:
    charts = {name: Markup(svg) for name, svg in draw_charts(outcome).items()}
    frameworks = frameworks_of(outcome.workload) if outcome.is_confirmed and not outcome.workload.command else []
    code = {each: (recipe_code(outcome, each, "recipe.yaml"), left_behind(outcome, each)) for each in frameworks}
    return template("scale.html").render(
        headline=_headline(outcome),
        charts=charts,
        code=code,
        meanings={key: _meaning(key) for key in Recipe.model_fields},
        is_confirmed=outcome.is_confirmed,
        is_object=outcome.name == OBJECT,
        **dict(outcome),
    )


def _headline(outcome: Outcome) -> str:
    if not outcome.learns:
        return "The model does not learn"
    if outcome.verdict == "reached_target" and not (outcome.speedup and outcome.speedup.is_shown):
        return "It reaches the target, but no gain in speed is shown"
    return _HEADLINES[outcome.verdict]


def _meaning(key: str) -> str:
    """The first sentence of a recipe key's description."""
    description = " ".join((Recipe.model_fields[key].description or "").split())
    return re.split(r"[.:](?: |$)", description)[0].replace("`", "")


def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("rampup.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for function in (wording.amount, wording.duration, wording.memory, wording.score, wording.setting):
        environment.filters[function.__name__] = function
    return environment.get_template(name)
