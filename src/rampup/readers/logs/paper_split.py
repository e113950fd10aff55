"""The test items and negatives that the NCF paper's files bring with them."""

import re

import pyarrow as pa

from rampup.errors import InputError
from rampup.readers.entries import Entry


def test_entry(train: Entry) -> Entry | None:
    """The `*.test.negative` that belongs to a `*.train.rating`."""
    name = (train.member or train.found.path.name).rpartition("/")[2]
    if not (match := re.fullmatch(r"(.*)\.train\.rating(\.gz)?", name, re.IGNORECASE)):
        return None
    wanted = f"{match[1]}.test.negative"
    if entry := train.beside(wanted) or train.beside(f"{wanted}.gz"):
        return entry
    raise InputError(f"{wanted} is missing. The paper's split needs it beside {train}.")


def read_candidates(entry: Entry) -> pa.Table:
    """One row for each candidate, with the line that it is on. The held-out item has place 0."""
    rows: list[list[str]] = []
    with entry.text() as lines:
        for number, line in enumerate(lines, 1):
            if fields := re.sub(r'[(),;"]', " ", line).split():
                rows.append(fields)
                if len(fields) != max(3, len(rows[0])) or not all(map(str.isdecimal, fields)):
                    raise InputError(f"{entry}, line {number}: expected (user,item) and then as many ids as on line 1.")
    if not rows:
        raise InputError(f"{entry} is empty. It should have one line for each test user.")
    cells = [(line, place, user, item) for line, (user, *items) in enumerate(rows) for place, item in enumerate(items)]
    return pa.table(list(map(list, zip(*cells, strict=True))), names=["line", "place", "user", "item"])
