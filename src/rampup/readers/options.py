"""`--set` values for reading and preparing data, checked and sorted into their models."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rampup.errors import InputError, unknown
from rampup.recipe import Recipe

Options = TypeVar("Options", bound=BaseModel)


class TableOptions(BaseModel):
    """What settles a table that could be read in more than one way."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    encoding: str | None = None
    separator: Annotated[str, Field(min_length=1, max_length=4)] | None = None
    header: bool | None = None
    quote: Literal["double", "backslash", "none"] | None = None  # how a quote is written inside a quoted value
    decimal: Literal["point", "comma"] | None = None
    time_column: str | None = None  # or several, as in "date,time" or "year,month,day"
    time_format: str | None = None
    time_zones: Annotated[str, Field(pattern=r"^([A-Z]+=[+-]\d\d(:\d\d)?(,|$))+$")] | None = None  # "CST=+08:00"
    skip_bad_rows: bool = False


def require_known(
    settings: Mapping[str, Any], *kinds: type[BaseModel], workload: Callable[..., Any] | None = None
) -> None:
    """The message for a wrong name also lists the other options of the `workload` that was given it."""
    names = {name for kind in kinds for name in kind.model_fields}
    if workload:
        parameters = inspect.signature(workload).parameters.values()
        names |= {each.name for each in parameters if each.kind is not each.VAR_KEYWORD} | set(Recipe.model_fields)
    for name in settings:
        if name not in names:
            raise unknown("option", name, names - {"data"})


def options_of(kind: type[Options], settings: Mapping[str, Any]) -> Options:
    try:
        return kind(**{name: value for name, value in settings.items() if name in kind.model_fields})
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{fault['loc'][0]}={fault['input']!r} is not valid. {fault['msg']}.") from None
