"""Row-sparse updates of large embedding tables. Momentum and weight decay pause for the untouched rows."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    return [{"sparse": True}] if "sparse" in workload.tunable and not prototype.sparse else []


sparse = Technique(title="Row-sparse tables", keys=("sparse",), order=60, speed_options=_options)
