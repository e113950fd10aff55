"""Merlin's schema file, which is TensorFlow Metadata's `Schema` as JSON or as protobuf text."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rampup.errors import InputError

_NAMES = ("schema.json", "schema.pbtxt", "schema.pb")
_MAX_BYTES = 2**22
_TOKEN = re.compile(r"""#.*|("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[{}<>\[\]]|[^\s:,;{}<>\[\]]+)""")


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
        content = path.read_bytes()
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        tokens = (token for token in _TOKEN.findall(text) if token)
        tree = json.loads(text) if text.lstrip().startswith("{") else _message(tokens, closers="")
        if features := [_feature(each) for each in _all(tree, "feature")]:
            return features
        problem = "it lists no feature"
    except InputError:
        raise
    except OSError as error:
        problem = str(error.strerror)
    except (ValueError, LookupError, AttributeError, TypeError, StopIteration, RecursionError):
        problem = "it is cut short, or neither JSON nor protobuf text"
    raise InputError(f"The schema {path} cannot be read: {problem}. Correct it, or go without by --set schema=none.")


def write_schema(folder: Path, largest_ids: Mapping[str, int], continuous: Sequence[str], lengths: range) -> None:
    """The first of `largest_ids` is the items' column."""
    counts = {"valueCount": {"min": str(lengths[0]), "max": str(lengths[-1])}}
    features = [
        {"name": name, **counts, "type": "INT"}
        | {"intDomain": {"name": name, "min": "0", "max": str(largest), "isCategorical": True}}
        | {"annotation": {"tag": ["list", "categorical", "item", *["item_id", "id"] * (place == 0)]}}
        for place, (name, largest) in enumerate(largest_ids.items())
    ]
    features += [
        {"name": name, **counts, "type": "FLOAT", "annotation": {"tag": ["list", "continuous"]}} for name in continuous
    ]
    (folder / _NAMES[0]).write_text(json.dumps({"feature": features}, indent=1), encoding="utf-8")


def _feature(entry: Mapping[str, Any]) -> Feature:
    tags = (tag for annotation in _all(entry, "annotation") for tag in _all(annotation, "tag"))
    largest = [
        int(each) for domain in _all(entry, "int_domain") + _all(entry, "intDomain") for each in _all(domain, "max")
    ]
    names = frozenset(tag.lower().removeprefix("tags.") for tag in tags)
    return Feature(str(_all(entry, "name")[0]), names, max(largest, default=0) or None)  # Unset, it is written as 0.


def _all(message: Mapping[str, Any], field: str) -> list[Any]:
    value = message.get(field, [])
    return value if isinstance(value, list) else [value]


def _message(tokens: Iterator[str], closers: str) -> dict[str, list[Any]]:
    fields: dict[str, list[Any]] = {}
    for name in tokens:
        if name in closers:
            return fields
        first = next(tokens)
        for token in iter(tokens.__next__, "]") if first == "[" else [first]:
            value = _message(tokens, "}>") if token in "{<" else token[1:-1] if token[0] in "\"'" else token
            fields.setdefault(name, []).append(value)
    if closers:
        raise ValueError("unclosed")
    return fields
