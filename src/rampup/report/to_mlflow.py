"""A run in MLflow. A resume continues it, and a search's trials are its children."""

import os
import re
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from rampup.extras import require
from rampup.runs.folder import RunFolder
from rampup.runs.results import Result

_ID_TAG = "rampup.id"
# MLflow's own patience with a server that is down lasts minutes.
_DEFAULTS = {"HTTP_REQUEST_MAX_RETRIES": "0", "HTTP_REQUEST_TIMEOUT": "10", "DISABLE_TELEMETRY": "true"}
_SENDING_SECONDS = 5  # between two requests, and so between two tries
_ENDINGS = {"completed": "FINISHED", "interrupted": "KILLED", "out_of_time": "KILLED"}


class Mlflow:
    """Takes all of a run's values, from the first, and sends those that MLflow lacks.

    What cannot be sent is kept for the next try, so an outage that ends before the run loses nothing.
    """

    def __init__(self, folder: Path) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(f"MLFLOW_{name}", value)
        self._mlflow, self._folder = require("mlflow"), RunFolder(folder)
        self._unsent: dict[tuple[str, int], Any] = {}  # by name and step, which a run repeats after a crash
        self._step, self._next_try = 0, 0.0

    def log(self, values: dict[str, float], step: int) -> None:
        self._unsent |= {(each.key, step): each for each in self._metrics(values, step)}
        self._step = step
        if time.monotonic() > self._next_try:
            with suppress(self._mlflow.MlflowException):
                self._send()
            self._next_try = time.monotonic() + _SENDING_SECONDS

    def finish(self, config: dict[str, Any], summary: dict[str, float], status: str) -> None:
        self._send()
        latest = self._run.data.metrics
        changed = [each for each in self._metrics(summary, self._step) if latest.get(each.key) != each.value]
        self._client.log_batch(self._run.info.run_id, metrics=changed)
        for trial in sorted(self._folder.inner_runs(), key=lambda each: each.path):
            if (result := Result.read_if_sound(trial.result)) and result.steps:
                self._add_trial(trial.path.name, result)
        if self._folder.outcome.exists():  # A resume may change a search's verdict and winner, and tags can change.
            tags = [self._mlflow.entities.RunTag(_plain(name), str(value)) for name, value in config.items()]
            self._client.log_batch(self._run.info.run_id, tags=tags)
            config = {}
        self._end(self._run, config, status)

    def _send(self) -> None:
        lacking = [metric for point, metric in self._unsent.items() if point not in self._held]
        self._client.log_batch(self._run.info.run_id, metrics=lacking)
        self._held.update(self._unsent)
        self._unsent = {}

    def _add_trial(self, name: str, result: Result) -> None:
        run = self._found_or_made(
            f"{self._folder.lasting_id()}-{name}", name, {"mlflow.parentRunId": self._run.info.run_id}
        )
        if not run.info.end_time:
            scores = {
                f"metrics/{split}/{key}": value for split, some in result.metrics.items() for key, value in some.items()
            }
            metrics = self._metrics(scores | {"seconds": result.seconds}, result.steps)
            for point in result.curve:
                metrics += self._metrics({f"valid/{result.quality_measure}": point.quality}, point.step)
            self._client.log_batch(run.info.run_id, metrics=metrics)
            self._end(run, (result.recipe.model_dump() if result.recipe else {}) | {"seed": result.seed}, result.status)

    def _end(self, run: Any, config: dict[str, Any], status: str) -> None:
        """A parameter cannot change in MLflow, so one that a resume has changed gets a tag with its latest value."""
        entities, first = self._mlflow.entities, run.data.params
        given = {_plain(name): str(value) for name, value in config.items()}
        new = [entities.Param(name, value) for name, value in given.items() if name not in first]
        changed = [
            entities.RunTag(f"latest.{name}", value)
            for name, value in given.items()
            if first.get(name, value) != value or f"latest.{name}" in run.data.tags
        ]
        self._client.log_batch(run.info.run_id, params=new, tags=changed)
        self._client.set_terminated(run.info.run_id, _ENDINGS.get(status, "FAILED"))

    def _metrics(self, values: dict[str, float], step: int) -> list[Any]:
        now = int(1000 * time.time())
        return [self._mlflow.entities.Metric(_plain(name), value, now, step) for name, value in values.items()]

    def _found_or_made(self, lasting_id: str, name: str, tags: dict[str, str]) -> Any:
        found = self._client.search_runs([self._experiment], f"tags.`{_ID_TAG}` = '{lasting_id}'")
        return (
            found[0]
            if found
            else self._client.create_run(self._experiment, tags=tags | {_ID_TAG: lasting_id}, run_name=name)
        )

    @cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient()

    @cached_property
    def _experiment(self) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "rampup")
        return os.environ.get("MLFLOW_EXPERIMENT_ID") or self._mlflow.set_experiment(name).experiment_id

    @cached_property
    def _run(self) -> Any:
        run = self._found_or_made(self._folder.lasting_id(), self._folder.path.name, {})
        self._client.update_run(run.info.run_id, "RUNNING")
        return run

    @cached_property
    def _held(self) -> set[tuple[str, int]]:
        """The names and steps that MLflow has of this run."""
        run_id, names = self._run.info.run_id, self._run.data.metrics
        return {(name, each.step) for name in names for each in self._client.get_metric_history(run_id, name)}


def _plain(name: str) -> str:
    """MLflow's names allow few signs."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
