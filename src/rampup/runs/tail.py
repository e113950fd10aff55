"""Reading a run's log and events while they grow."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


class Tail:
    """The whole lines that a file gains after `position`, which by default is its present end."""

    def __init__(self, path: Path, position: int | None = None) -> None:
        self._path = path
        size = path.stat().st_size if path.exists() else 0
        self.position = size if position is None else position

    def lines(self) -> list[str]:
        try:
            with self._path.open("rb") as file:
                file.seek(self.position)
                whole, newline, _ = file.read().rpartition(b"\n")
        except OSError:
            return []
        self.position += len(whole + newline)
        return (whole + newline).decode(errors="replace").splitlines()

    def events(self) -> list[dict[str, Any]]:
        """Reads the lines as those of `metrics.jsonl`, but for any that a killed run has spoilt."""
        events = []
        for line in self.lines():
            with suppress(ValueError):
                events.append(json.loads(line))
        return [event for event in events if isinstance(event, dict) and "event" in event]
