"""`report.html`: one file that needs no network and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from rampup import wording
from rampup.report.charts import draw_charts
from rampup.tuning.outcome import Outcome


def render(outcome: Outcome) -> str:
    charts = {name: Markup(svg) for name, svg in draw_charts(outcome).items()}
    return template("scale.html").render(charts=charts, is_confirmed=outcome.is_confirmed, **dict(outcome))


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
