"""Recipes as YAML files."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from rampup.errors import InputError, require_format
from rampup.recipe.recipe import Recipe, checked_settings
from rampup.text import read_text

# In format 1, a workload's own optimizer went by the name and the rate that the workload's recipe declared.
FORMAT = 2
_MAX_BYTES = 64 * 1024


def recipe_text(recipe: Recipe, heading: str) -> str:
    """YAML that spells out every setting, so that it means the same whatever the defaults become."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump({"format": FORMAT, **recipe.model_dump(mode="json", exclude={"command_choices"})}, text)
    return "".join(f"# {line}\n" for line in heading.splitlines()) + text.getvalue()


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a recipe file. The keys that it leaves out keep the prototype's values."""
    settings = _content(path)
    require_format(path, settings.pop("format", FORMAT), FORMAT)
    try:
        return checked_settings(settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def is_format_1(path: Path) -> bool:
    return str(_content(path).get("format")) == "1"


def _content(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no recipe file {str(path)!r}. Give 'prototype', 'fast' or the path of a YAML file.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES // 1024} KiB, the limit for a recipe. Is it the right file?")
    try:
        settings = YAML(typ="safe", pure=True).load(read_text(path))
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}. A recipe is YAML, with one `key: value` a line.") from None
    except (YAMLError, OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as a YAML recipe: {error}") from None
    if not isinstance(settings, dict) or not all(_is_setting(key, value) for key, value in settings.items()):
        raise InputError(f"{path} is not a recipe. Write one `key: value` a line, such as `batch_size: 4096`.")
    return settings


def _is_setting(key: object, value: object) -> bool:
    parts = value if isinstance(value, list) else [value]
    return isinstance(key, str) and not any(isinstance(part, list | dict) for part in parts)
