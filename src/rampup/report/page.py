"""`report.html`: one file that needs no network and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from rampup import wording
from rampup.report.charts import draw_charts
from rampup.report.recipe_code import frameworks_of, left_behind, recipe_code
from rampup.tuning.outcome import Outcome


def render(outcome: Outcome) -> str:
    charts = {name: Markup(svg) for name, svg in draw_charts(outcome).items()}
    frameworks = frameworks_of(outcome.workload) if outcome.is_confirmed and not outcome.workload.command else []
    code = {each: (recipe_code(outcome, each, "recipe.yaml"), left_behind(outcome, each)) for each in frameworks}
    return template("scale.html").render(charts=charts, code=code, is_confirmed=outcome.is_confirmed, **dict(outcome))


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
