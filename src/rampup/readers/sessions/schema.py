"""Merlin's schema file, which is TensorFlow Metadata's `Schema` as JSON or as protobuf text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format

from rampup.errors import InputError
from rampup.readers.protobuf import message_class
from rampup.text import read_text

_NAMES = ("schema.json", "schema.pbtxt", "schema.pb")
_MAX_BYTES = 2**22
_Schema = message_class(
    "Schema",
    """
    field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Feature" }
    nested_type {
        name: "Feature"
        field { name: "name" number: 1 type: TYPE_STRING }
        field { name: "int_domain" number: 9 type_name: "IntDomain" }
        field { name: "annotation" number: 15 type_name: "Annotation" }
    }
    nested_type { name: "IntDomain" field { name: "max" number: 4 type: TYPE_INT64 } }
    nested_type { name: "Annotation" field { name: "tag" number: 1 label: LABEL_REPEATED type: TYPE_STRING } }
    """,
)


@dataclass(frozen=True)
class Feature:
    name: str
    tags: frozenset[str]
    largest: int | None  # id

    @property
    def is_item(self) -> bool:
        return "item_id" in self.tags or {"item", "id"} <= self.tags


def find_schema(folder: Path) -> Path | None:
    return next((path for name in _NAMES if (path := folder / name).is_file()), None)


def read_schema(path: Path) -> list[Feature]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over {_MAX_BYTES // 2**20} MiB, the limit for a schema. Is it the right file?")
        text, schema = read_text(path), _Schema()
        if text.lstrip().startswith("{"):
            json_format.Parse(text, schema, ignore_unknown_fields=True)
        else:
            text_format.Parse(text, schema, allow_unknown_field=True)
        if schema.feature and all(each.name for each in schema.feature):
            return list(map(_feature, schema.feature))
        problem = "a feature has no name" if schema.feature else "it lists no feature"
    except OSError as error:
        problem = str(error.strerror)
    except (json_format.ParseError, text_format.ParseError, RecursionError):
        problem = "it is cut short, or neither JSON nor protobuf text"
    raise InputError(f"The schema {path} cannot be read: {problem}. Correct it, or go without by --set schema=none.")


def write_schema(folder: Path, largest_ids: Mapping[str, int], continuous: Sequence[str], lengths: range) -> None:
    """The first of `largest_ids` is the items' column."""
    counts = {"valueCount": {"min": str(lengths[0]), "max": str(lengths[-1])}}
    features: list[dict[str, Any]] = []
    for name, largest in largest_ids.items():
        tags = ["list", "categorical", "item"] if features else ["list", "categorical", "item", "item_id", "id"]
        domain = {"name": name, "min": "0", "max": str(largest), "isCategorical": True}
        features.append({"name": name, **counts, "type": "INT", "intDomain": domain, "annotation": {"tag": tags}})
    features += [
        {"name": name, **counts, "type": "FLOAT", "annotation": {"tag": ["list", "continuous"]}} for name in continuous
    ]
    (folder / _NAMES[0]).write_text(json.dumps({"feature": features}, indent=1), encoding="utf-8")


def _feature(entry: Any) -> Feature:
    tags = frozenset(tag.lower().removeprefix("tags.") for tag in entry.annotation.tag)
    return Feature(entry.name, tags, entry.int_domain.max or None)  # Unset, it is written as 0.
