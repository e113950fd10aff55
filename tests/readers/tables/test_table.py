import bz2
import csv
import gzip
import io
import json
import math
import tempfile
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rampup import InputError
from rampup.readers.entries import Entry
from rampup.readers.options import TableOptions
from rampup.readers.tables.raw import Column
from rampup.readers.tables.sql import database
from rampup.readers.tables.table import read_table

KINDS = {"key": "id", "price": "number", "time": "time"}


def read(content, **options):
    """The rows, as far as the file has the columns in `KINDS`."""

    def choose(head):
        return {name: Column(kind, (head.names.index(name),)) for name, kind in KINDS.items() if name in head.names}

    with tempfile.TemporaryDirectory() as work, database(Path(work)) as db:
        (path := Path(work, "a.csv")).write_bytes(content.encode() if isinstance(content, str) else content)
        read_table(
            db, [Entry.of(path)], TableOptions(**options), lambda names: len(KINDS.keys() & names), choose, path.parent
        )
        return db.sql("SELECT * EXCLUDE (number, file, fault) FROM clean WHERE fault ISNULL").fetchall()


def column(name, cells, separator="\t", **options):
    lines = [f"note{separator}{name}", *(f'x{separator}"{cell}"' for cell in cells)]
    return [value for (value,) in read("\n".join(lines), **options)]


LETTERS = {
    "utf-8": "é学ж",
    "utf-8-sig": "é学ж",
    "utf-16": "é学ж",
    "cp1252": "é€ñ",
    "cp1251": "жЯ",
    "shift_jis": "学ソポ",
}
NUMBERS = ["{:.2f}".format, "${:,.2f}".format, lambda x: f"{x:,.2f} EUR".translate(str.maketrans(",.", ".,"))]
TIMES = ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S"]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from(list(LETTERS)), st.sampled_from(NUMBERS), st.sampled_from(TIMES))
def test_random_tables_in_random_dialects_and_encodings_read_back(data, encoding, number, time_format):
    key = st.text(LETTERS[encoding] + "a,;|\t'\"\n $(07", max_size=6).map("k{}k".format)
    price = st.integers(-(10**8), 10**8).map(lambda cents: cents / 100)
    time = st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)).map(lambda each: each.replace(microsecond=0))
    rows = [*data.draw(st.lists(st.tuples(key, price, time), max_size=8)), ("k", 0.5, datetime(2024, 1, 31))]
    written = [
        dict(zip(KINDS, (key, number(price), time.strftime(time_format)), strict=True)) for key, price, time in rows
    ]

    content = io.StringIO()
    if separator := data.draw(st.sampled_from([*",;\t|", None])):
        newline = data.draw(st.sampled_from(["\n", "\r\n"]))
        quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        content.write(data.draw(st.sampled_from(["", f"Sales, by day{newline * 2}"])))
        names = data.draw(st.permutations([*KINDS, "note"]))
        writer = csv.DictWriter(content, names, delimiter=separator, lineterminator=newline, quoting=quoting)
        writer.writeheader()
        writer.writerows(written)
    else:
        content.writelines(json.dumps(each, ensure_ascii=False) + "\n" for each in written)
    packed = data.draw(st.sampled_from([bytes, gzip.compress, bz2.compress]))(content.getvalue().encode(encoding))
    assert read(packed, quote="double", encoding=None if encoding.startswith("utf") else encoding) == rows


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,299", "12.50", "2,450", "999", "$1,099"], [1299, 12.5, 2450, 999, 1099]),
        (["$1,099", "$5"], [1099, 5]),
        (["1,299.99", "1,000,000", "12,34,567.5"], [1299.99, 1e6, 1234567.5]),
        (["1.299,50 €", "1.299 €", "3,5 €"], [1299.5, 1299, 3.5]),
        (["1,250", "12,5"], [1.25, 12.5]),
        (["1.299", "2.450"], [1.299, 2.45]),
        (["1 299,5", "1\u202f000", "1'299.50", "CHF 7"], [1299.5, 1000, 1299.5, 7]),
        (["($5.50)", "-$2", "$-3", "\u22124", "6-", "1,5E+03"], [-5.5, -2, -3, -4, -6, 1500]),
    ],
)
def test_a_number_is_read_as_it_was_written(cells, expected):
    assert column("price", cells) == expected


def test_a_word_for_a_missing_number_is_none():
    assert [math.isnan(each) for each in column("price", ["n/a", "NULL", "1"])] == [True, True, False]


@pytest.mark.parametrize(
    ("cells", "separator", "message"),
    [
        (["999", "1,299"], ",", "line 3: '1,299' in price may have a decimal mark or a thousands mark"),
        (["1.299", "999"], ";", "line 2: '1.299' in price may have"),
        (["1,299", "2,450", "12,5"], ",", "line 2: '1,299' in price may have"),
        (["1,299", "2.5", "12,5"], ",", "line 2: '1,299' in price may have"),
        (["USD 5", "EUR 5"], ",", "in another currency"),
        (["$5", "6 €"], ",", "line 3: '6 €' in price is in another currency"),
        *((["1", cell], ",", "line 3: .* in price is not a number") for cell in ("12%", "1,2,3", "1$5", "1e99", "inf")),
    ],
)
def test_a_number_that_could_be_misread_is_refused_with_its_line(cells, separator, message):
    with pytest.raises(InputError, match=message):
        column("price", cells, separator)


@pytest.mark.parametrize(("decimal", "expected"), [("point", 1299), ("comma", 1.299)])
def test_an_option_settles_the_decimal_mark(decimal, expected):
    assert column("price", ["1,299"], decimal=decimal) == [expected]


def test_the_option_also_settles_a_point_but_never_a_typed_number():
    assert column("price", ["1.299", "15"], decimal="comma") == [1299, 15]
    pq.write_table(pa.table({"price": [1.299]}), stored := io.BytesIO())
    assert read(stored.getvalue(), decimal="comma") == [(1.299,)]


HOURS_BEHIND = {"CET": -1, "CEST": -2, "PST": 8, "PDT": 7, "EDT": 4, "est": 5, "GMT": 0, "GMT+2": -2, "-0700": 7}


@pytest.mark.parametrize(
    ("form", "time_format"),
    [
        ("2024-07-15 10:00:00 {}", None),
        ("15.07.2024 10:00 {}", None),
        ("7/15/2024 10:00 AM {}", None),
        ("Mon Jul 15 10:00:00 {} 2024", None),
        ("24_197 10:00 {}", "%y_%j %H:%M %Z"),
    ],
)
def test_a_zone_has_the_offset_that_is_written_in_any_season(form, time_format):
    found = column("time", [*map(form.format, HOURS_BEHIND), form.format("Europe/London")], time_format=time_format)
    assert found == [datetime(2024, 7, 15, 10 + hours) for hours in (*HOURS_BEHIND.values(), -1)]


@pytest.mark.parametrize("zone", ["CST", "IST", "BST"])
def test_a_zone_with_several_meanings_needs_its_offset(zone):
    cells = ["2024-07-15 10:00:00 UTC", f"2024-07-15 10:00:00 {zone}"]
    with pytest.raises(InputError, match=f"line 3: .*{zone}' in time has a zone with several meanings"):
        column("time", cells, skip_bad_rows=True)
    assert column("time", cells, time_zones=f"{zone}=+05:30")[1] == datetime(2024, 7, 15, 4, 30)


@pytest.mark.parametrize(
    "cells",
    [
        ["2001-09-09", "2001-09-09", "9999-12-31", "0001-01-01"],
        [999993600, 999993600, 253402214400, -62135596800],
        [999993600000, 999993600000, 253402214400000, -62135596800000],
    ],
)
def test_far_dates_are_as_written(cells):
    assert column("time", cells)[1:] == [datetime(2001, 9, 9), datetime(9999, 12, 31), datetime(1, 1, 1)]


def test_no_code_page_is_guessed_but_one_in_a_column_that_is_not_read_does_no_harm():
    assert read("Käufe\nkey,note\na,£5\n".encode("cp1252")) == [("a",)]
    with pytest.raises(InputError, match=r"line 3: 'Wroc\?aw' in key is not UTF-8.*encoding=cp1252"):
        read("key,note\na,\nWrocław,\n".encode("cp1250"))
    with pytest.raises(InputError, match="encoding=latin9000 is not known"):
        read("key,note\na,\n", encoding="latin9000")


def test_a_replacement_character_that_was_written_is_kept():
    assert read("key,note\na\ufffd,\n") == [("a\ufffd",)]


PAST_A_LIMIT = {
    "line 3: it is over 16 MiB": lambda: "key,note\na,b\nc," + "x" * (2**24 + 1) + "\nd,e\n",
    "line 2: .* has a stray quote": lambda: 'key,note\na,"b\n' + f"c,{'x' * 1000}\n" * 40_000,
    "over 200 times its size": lambda: gzip.compress(b"key,note\n") + gzip.compress(b"a,b\n" * 2**22) * 20,
    "over 10,000 columns": lambda: ",".join(["key", *["n"] * 10_000]) + "\n" + "1," * 10_000 + "1\n",
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(message):
    with pytest.raises(InputError, match=message):
        read(PAST_A_LIMIT[message]())
