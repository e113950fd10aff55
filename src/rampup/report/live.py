"""The progress display. It only reads the run folder, so it works the same wherever the ranks are."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, DownloadColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from rampup.runs.folder import RunFolder
from rampup.runs.tail import Tail
from rampup.secrets import redacted
from rampup.wording import amount, duration, score

_POLL_SECONDS = 0.25
_LOG_SECONDS = 30  # between lines of progress where there is no terminal to draw a bar in


class Display:
    """Everything goes to stderr, which leaves stdout to the result."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._status = ""

    def say(self, text: str) -> None:
        self._console.print(text)

    def show_status(self, text: str) -> None:
        """Keeps a line above the bars from now on. Without a terminal, it is said once."""
        self._status = text
        if text and not self._draws:
            self.say(f"  {text}")

    @property
    def _draws(self) -> bool:
        return self._console.is_terminal or self._console.is_jupyter

    def working(self, label: str) -> AbstractContextManager[object]:
        return self._console.status(label) if self._console.is_terminal else nullcontext()

    @contextmanager
    def downloading(self) -> Iterator[Callable[[str, int, int | None], None]]:
        """A function to call with a file's name, the bytes so far and the bytes in all."""
        columns = (TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeRemainingColumn())
        bar, tasks = Progress(*columns, console=self._console), {}

        def update(name: str, done: int, total: int | None) -> None:
            if name not in tasks:
                bar.start()
                tasks[name] = bar.add_task(name, total=total)
            bar.update(tasks[name], completed=done)

        try:
            yield update
        finally:
            if tasks:
                bar.stop()

    @contextmanager
    def watching(self, labels: Mapping[RunFolder, str], detailed: bool) -> Iterator[None]:
        """Shows a bar for the run in each folder. If `detailed`, also its notes, evaluations and printed output."""
        if self._console.quiet:
            yield
            return
        bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=56)),
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left,"),
            TextColumn("{task.fields[status]}", markup=False),
        )
        shown = Group(Text(self._status, style="bold"), bars) if self._status else bars
        live = Live(shown, console=self._console, transient=True, auto_refresh=False)
        updates = [self._updating(bars, folder, label, detailed) for folder, label in labels.items()]

        def update_all() -> None:
            for update in updates:
                update()
            if self._draws:
                live.refresh()

        def follow() -> None:
            while not done.wait(_POLL_SECONDS):
                update_all()

        done, follower = threading.Event(), threading.Thread(target=follow, daemon=True)
        with live if self._draws else nullcontext():
            follower.start()
            try:
                yield
            finally:
                done.set()
                follower.join()
                update_all()

    def _updating(self, bars: Progress, folder: RunFolder, label: str, detailed: bool) -> Callable[[], None]:
        """Adds a run's bar. Gives the function that shows what the run has recorded since the last call."""
        task = bars.add_task(label, total=None, status="loading")
        recorded, log = Tail(folder.events), Tail(folder.log(0))
        logged_at = time.monotonic()

        def update() -> None:
            nonlocal logged_at
            if detailed:
                for line in log.lines():
                    self.say(redacted(line))
            for event in recorded.events():
                if "progress" in event:
                    bars.update(task, total=1, completed=event["progress"], status=_status(event))
                    if not self._draws and time.monotonic() - logged_at > _LOG_SECONDS:
                        self.say(f"    {label}: {event['progress']:.0%} {_status(event)}")
                        logged_at = time.monotonic()
                elif detailed:
                    self.say(_LINES[event["event"]](event))

        return update


def _status(event: dict[str, Any]) -> str:
    if event["event"] != "train":
        return ""
    return f"loss {score(event['loss'])}, {amount(event['samples_per_second'])} samples/s"


def _evaluation(event: dict[str, Any]) -> str:
    metrics = ", ".join(f"{name} {score(value)}" for name, value in event["metrics"].items())
    where = f"epoch {event['epoch']:.3g}, step {event['step']:,}, {duration(event['seconds'])}"
    return f"{where}: training loss {score(event['train_loss'])}, validation {metrics}"


def _period(event: dict[str, Any]) -> str:
    metrics = ", ".join(f"{name} {score(value)}" for name, value in list(event["metrics"].items())[:3])
    return f"period {event['name']}, step {event['step']:,}: test {metrics}"


_LINES: dict[str, Callable[[dict[str, Any]], str]] = {
    "note": lambda event: event["text"],
    "valid": _evaluation,
    "period": _period,
}
