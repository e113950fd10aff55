"""The score that a trainer monitors, as a workload's quality measure."""

from typing import Any

from rampup.errors import unknown


def monitored_first(scores: dict[str, Any], name: str, kind: str) -> dict[str, Any]:
    if name not in scores:
        raise unknown(f"{kind} to monitor", name, scores)
    return {name: scores[name]} | scores
