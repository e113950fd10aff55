"""What differs from one cluster to the next, as small TOML files. The built-in ones lie beside this module."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rampup.disk import expanded
from rampup.errors import InputError, unknown
from rampup.recipe.recipe import Count

_BUILT_IN = Path(__file__).parent
_MAX_BYTES = 64 * 1024


class Site(BaseModel):
    """`docs/clusters.md` explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    partition: str | None = None
    max_time: str | None = None
    dev_partition: str | None = None
    dev_max_time: str | None = None
    gpus_per_node: Annotated[int, Field(ge=0)] | None = None  # None: ask Slurm whether the partition has any
    cores_per_node: Count | None = None
    account: str | None = None
    needs_account: bool = False
    modules: list[str] = []
    environment: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str | int] = {}
    setup: list[str] = []
    sbatch: list[str] = []
    container: str | None = None
    container_runtime: Literal["pyxis", "apptainer"] | None = None
    mounts: list[str] = []
    python: str | None = None


def built_in_sites() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml") if not path.stem.startswith("_"))


def load_site(name: str) -> Site:
    """A built-in name, or the path of a file."""
    path = expanded(name)
    if name not in built_in_sites() and not path.is_file():
        raise InputError(f"{unknown('site', name, built_in_sites())} Or give the path of your own TOML file.")
    try:
        return Site(**_settings(_BUILT_IN / f"{name}.toml" if name in built_in_sites() else path))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{name}: {fault['loc'][0]} = {fault['input']!r} is not valid. {fault['msg']}.") from None


def _settings(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over {_MAX_BYTES // 1024} KiB, the limit for a site. Is it the right file?")
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} cannot be read as TOML in UTF-8: {error}.") from None
    base = settings.pop("extends", None)
    for key in settings:
        if key not in Site.model_fields:
            raise InputError(f"{path}: {unknown('key', key, [*Site.model_fields, 'extends'])}")
    if base is None:
        return settings
    if not re.fullmatch(r"[\w-]+", str(base)) or not (_BUILT_IN / f"{base}.toml").is_file():
        raise InputError(f"{path}: {unknown('site to extend', str(base), built_in_sites())}")
    inherited = _settings(_BUILT_IN / f"{base}.toml")
    if isinstance(own := settings.get("environment"), dict):
        settings["environment"] = inherited.get("environment", {}) | own
    return inherited | settings
