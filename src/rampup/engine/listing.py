"""The workloads that are registered, with their options."""

import inspect
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from rampup.extras import lacking_extras
from rampup.faults.exceptions import locate


def registered_workloads() -> list[dict[str, Any]]:
    return [_described(entry) for entry in sorted(entry_points(group="rampup.workloads"), key=lambda each: each.value)]


def _described(entry: EntryPoint) -> dict[str, Any]:
    missing = lacking_extras(entry.extras)
    found: dict[str, Any] = {"name": entry.name, "about": "", "options": {}, "missing_extras": missing, "error": None}
    try:
        function = entry.load()
    except Exception as error:  # One plug-in that is broken does not hide the others.
        return found | {"error": None if missing else locate(error)}
    if not callable(function):
        return found
    parameters = inspect.signature(function).parameters.values()
    options = {
        each.name: None if each.default is each.empty else each.default
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name != "data"
    }
    return found | {"about": (inspect.getdoc(function) or "").partition("\n")[0], "options": options}
