"""The warnings of the runs that a verdict rests on."""

import re
from collections.abc import Iterator, Sequence

from rampup.tuning.clock import Run

_NOTE = "Warning: "
_NUMBER = re.compile(r"(?<![\w-])(?<!Rank )-?\d[\d,.]*(e[-+]?\d+)?")


def warnings_of(reference: Sequence[Run], winners: Sequence[Run]) -> list[str]:
    """Each once, though its figures differ from seed to seed. One that only the winner gives says so."""
    distinct: dict[str, str] = {}
    for runs, whose in ((reference, ""), (winners, "In the winner's runs: ")):
        for run in runs:
            for text in _said_by(run):
                distinct.setdefault(_NUMBER.sub("N", text), whose + text)
    return list(distinct.values())


def _said_by(run: Run) -> Iterator[str]:
    yield from run.result.warnings
    for event in run.events:
        if event["event"] == "note" and event["text"].startswith(_NOTE):
            yield event["text"].removeprefix(_NOTE)
