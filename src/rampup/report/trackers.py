"""The process of one tracker. It follows a run's events until its input ends, and that input is the summary."""

import json
import os
import select
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rampup.extras import require
from rampup.report.to_mlflow import Mlflow
from rampup.report.tracking import CATCHING_UP
from rampup.runs.folder import RunFolder
from rampup.runs.tail import Tail


class _Wandb:
    def __init__(self, folder: Path) -> None:
        defaults = {"ERROR_REPORTING": "false", "SILENT": "true", "PROJECT": "rampup", "NAME": folder.name}
        defaults |= {"RUN_ID": RunFolder(folder).lasting_id(), "RESUME": "allow"}
        for name, value in defaults.items():
            os.environ.setdefault(f"WANDB_{name}", value)
        self._run = require("wandb").init(dir=folder)
        self._run.define_metric("*", step_metric="step")

    def log(self, values: dict[str, float], step: int) -> None:
        self._run.log({**values, "step": step})

    def finish(self, config: dict[str, Any], summary: dict[str, float], status: str) -> None:
        self._run.config.update(config)
        self._run.summary.update(summary)
        self._run.finish()


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        sys.modules["tensorflow"] = None  # type: ignore[assignment]  # It would import all that, to open a file.
        writers = require("tensorboard.summary.writer.event_file_writer")
        self._writer = writers.EventFileWriter(str(folder / "tensorboard"))
        self._step = 0

    def log(self, values: dict[str, float], step: int) -> None:
        event = require("tensorboard.compat.proto.event_pb2").Event(wall_time=time.time(), step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)
        self._step = step

    def finish(self, config: dict[str, Any], summary: dict[str, float], status: str) -> None:
        self.log(summary, self._step)
        self._writer.close()


_KINDS: dict[str, type[_Wandb | _TensorBoard | Mlflow]] = {
    "wandb": _Wandb,
    "tensorboard": _TensorBoard,
    "mlflow": Mlflow,
}


def _events(tail: Tail) -> Iterator[dict[str, Any]]:
    while not select.select([sys.stdin], [], [], 1)[0]:
        yield from tail.events()
    yield from tail.events()


def _numbers_in(tree: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    found: dict[str, float] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            found |= _numbers_in(value, f"{prefix}{name}/")
        elif type(value) in (int, float) and name != "format":
            found[prefix + name] = value
    return found


def _ending() -> dict[str, Any]:
    return dict(json.loads(sys.stdin.read() or "{}"))


def _follow(folder: Path, position: int, name: str) -> None:
    """The tracker starts only once there is something new to say, so that a run that is refused changes nothing."""
    path = folder / "metrics.jsonl"
    has_stepped = any("step" in event for event in _events(Tail(path, position)))
    ending = {} if has_stepped else _ending()
    if not (has_stepped or ending):
        return
    tracker = _KINDS[name](folder)
    for event in _events(Tail(path, 0 if name in CATCHING_UP else position)):
        if "step" in event:
            values = event.get("metrics") or {key: event.get(key) for key in ("loss", "lr", "samples_per_second")}
            tracker.log(_numbers_in(values, f"{event['event']}/"), event["step"])
    ending = ending or _ending()
    summary = ending.get("summary", {})
    status = summary.get("status", "completed") if ending else "failed"
    tracker.finish(ending.get("config") or {}, _numbers_in(summary), status)


if __name__ == "__main__":
    try:
        _follow(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    except Exception as error:
        print(f"it failed: {error}")
        sys.exit(1)
