"""What a `benchmarks.yml` may hold. `docs/bench.md` explains each key."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from rampup.bench.document import Document
from rampup.errors import unknown

Capability = Literal["FP32", "TF32", "AMP", "BF16", "FP16"]
Value = bool | int | float | str | None


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _ids(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else _listed(value)


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=lambda name: name.replace("_", "-"), coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys_without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias for field in cls.model_fields.values()]
        for key in given:
            if key not in known:
                raise PydanticCustomError("unknown_key", "Unknown key", {"key": key, "known": known})
        return {key: value for key, value in given.items() if value is not None}


class Wandb(_Section):
    active: bool = True
    key: SecretStr | None = None
    project: str | None = None
    user: str | None = None
    additional_tags: Annotated[list[str], BeforeValidator(_listed)] = []
    mode: Literal["online", "offline"] | None = None


class System(_Section):
    active: bool = True
    devices_ids: Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_ids), Field(min_length=1)]
    compute_capabilities: dict[Capability, bool] = {"FP32": True}
    cpu: bool = False
    site: str | None = None
    account: str | None = None
    partition: str | None = None


class Executable(_Section):
    path: str | None = None
    commands: dict[Capability, str | None] = {}


class Docker(_Section):
    path: str | None = None
    dockerfile: str | None = None
    image: str | None = None
    engine: Literal["docker", "podman"] = "docker"
    mounts: dict[str, str] = {}
    executable: Executable | None = None


class Template(_Section):
    params: dict[str, Annotated[list[Value], BeforeValidator(_listed), Field(min_length=1)]] = {}
    preparation: Annotated[list[str], BeforeValidator(_listed)] = []
    repeats: Annotated[int, Field(ge=1, le=100)] | None = None
    timeout: str | None = None

    workload: str | None = None
    data: str | None = None
    recipe: str = "prototype"
    mode: Literal["training", "inference", "loader"] = "training"
    runtime: Literal["own", "tensorrt"] = "own"
    seconds: Annotated[float, Field(gt=0, le=86_400)] = 10
    scaling: Literal["strong", "weak"] = "strong"

    command: str | None = None
    executable: Executable | None = None
    docker: Docker | None = None
    metrics: dict[str, str] = {}


class Benchmark(Template):
    benchmark_template: str | None = None
    active: bool = True


class SweepFile(_Section):
    data: dict[str, str | None] = {}
    wandb: Wandb | None = None
    systems: dict[str, System]
    benchmarks_template: dict[str, Template] = {}
    benchmarks: dict[str, Benchmark]


def read_file(document: Document) -> SweepFile:
    try:
        return SweepFile.model_validate(document.content)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda each: each["type"] != "unknown_key")  # A typo explains what is missing.
    place = fault["loc"]
    if fault["type"] == "unknown_key":
        key, known = fault["ctx"]["key"], fault["ctx"]["known"]
        if not re.fullmatch(r"[\w -]{1,30}", key):  # It may be a key that lacks the space after its colon.
            raise document.error((*place, key), f"Unknown key. Choose from: {', '.join(known)}.")
        raise document.error((*place, key), unknown("key", key, known))
    if place[-1:] == ("[key]",):
        raise document.error(place, unknown("capability", str(place[-2]), get_args(Capability)))
    if fault["type"] == "literal_error":
        choices = fault["ctx"]["expected"].split("'")[1::2]
        raise document.error(place, unknown(str(place[-1]), str(fault["input"]), choices))
    name = ".".join(map(str, place[:4])) or "the file"
    problem = "should be a mapping of keys to values" if fault["type"] in ("model_type", "dict_type") else fault["msg"]
    problem = "should be a number or text" if "params" in place[:3] and len(place) > 5 else problem
    raise document.error(place, f"{name} is missing." if fault["type"] == "missing" else f"{name}: {problem}.")


def merged(base: Template, benchmark: Benchmark) -> Benchmark:
    """A new object. Mappings are merged key by key, and anything else replaces the template's."""

    def deep(old: Any, new: Any) -> Any:
        if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
            return new
        return {**old, **{key: deep(old.get(key), value) for key, value in new.items()}}

    old, new = (each.model_dump(exclude_unset=True, by_alias=True) for each in (base, benchmark))
    spelt = {name.replace("_", "-"): name for name in old.get("params", ())}
    new["params"] = {spelt.get(name.replace("_", "-"), name): values for name, values in new.get("params", {}).items()}
    return Benchmark.model_validate(deep(old, new))


def param_key(name: str) -> str:
    """The recipe key or option that a parameter stands for."""
    return {"learning_rate": "lr"}.get(key := name.replace("-", "_"), key)
