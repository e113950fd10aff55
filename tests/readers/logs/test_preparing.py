import bz2
import gzip
import io
import json
import lzma
import shutil
import subprocess
import sys
import zipfile
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rampup import InputError
from rampup.readers.interactions import leave_last_out, read_log
from rampup.readers.logs.ids import read_users
from rampup.readers.logs.prepared import Manifest
from rampup.readers.logs.preparing import prepare
from rampup.readers.logs.roles import LogOptions

START = datetime(2024, 1, 9, 13, 30, tzinfo=UTC)
ROWS = [
    (10 * user + 1, 3 * (user + n) + 2, 3.5, START + timedelta(days=2 * n, minutes=user))
    for user in range(8)
    for n in range(5)
]
HEADER = ("userId", "movieId", "rating", "timestamp")


def seconds(time):
    return int(time.timestamp())


def text(separator=",", header=HEADER, time=seconds, id=str, rating=str):
    rows = [(id(user), id(item), rating(score), time(when)) for user, item, score, when in ROWS]
    return "".join(separator.join(map(str, row)) + "\n" for row in [*([header] if header else []), *rows])


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def parquet(**changes):
    frame = pd.DataFrame(ROWS, columns=HEADER).astype(changes)
    return frame.to_parquet()


def read(path, **options):
    """The rows under their own ids, and the manifest."""
    prepared = prepare([path], LogOptions(**options))
    frame = pd.read_parquet(prepared.path)
    for role in {"user", "session", "item"} & set(frame):
        frame[role] = pd.read_parquet(prepared.id_map(role))["id"].to_numpy()[frame[role]]
    return list(frame.itertuples(index=False, name=None)), Manifest.read(prepared.manifest)


def save(folder, content, name="log.csv"):
    (path := Path(folder, name)).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def dated(pattern):
    return text(";", time=lambda time: time.strftime(pattern))


CLEAN = [(str(user), str(item), time.replace(tzinfo=None), rating) for user, item, rating, time in ROWS]
AS_JSON = [
    {"user_id": user, "item_id": str(item), "rating": rating, "ts": seconds(time)} for user, item, rating, time in ROWS
]
SAVED = {
    "clean.csv": text(),
    "u.data": text("\t", None),
    "ratings.dat": text("::", None),
    "spaces.txt": text(" "),
    "bars.txt": text("|", ("USER ID", "Item_Id", "RATING", "Time")),
    "decimal commas.csv": text(";", rating=lambda score: "3,5", id=lambda number: f"{number},0"),
    "float ids [1].csv": text(id=float),
    "quoted and padded.csv": text(", ", id=lambda number: f'"{number}"'),
    "bom.csv": text().replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac.csv": text().replace("\n", "\r"),
    "utf16.txt": text("\t").encode("utf-16"),
    "1252.csv": ("Käufe – März\n" + text()).encode("cp1252"),  # noqa: RUF001
    "titles.csv": 'sep=,\n"Ratings by\nuser",,,\nExported,2024\n\n' + text().replace("\n", "\n\n,,,\n  \n", 9),
    "trailing.csv": text().replace("\n", ",\n"),
    "twice.csv": text().replace("\n11,", "\nuserId,movieId,rating,timestamp\n11,", 1),
    "grouped.csv": text(";", time=lambda time: f"{seconds(time):,}"),
    "odd title.csv": "Export; made | 2024\n" + text(),
    "joined.csv": text().replace("\n11,", "\n\ufeffUSERID,movieId,rating,timestamp\n11,", 1),
    "long cell.csv": text(header=(*HEADER, "review")).replace("0\n", "0,\n").replace(",\n", f",{'x' * 3_000_000}\n", 1),
    "colons.csv": text(header=(*HEADER, "meta::x")).replace("0\n", "0,a::b\n"),
    "half.parquet": parquet(rating="float16"),
    "ms.csv": text(time=lambda time: seconds(time) * 1000),
    "ns.csv": text(time=lambda time: seconds(time) * 10**9),
    "iso.csv": text(time=lambda time: time.astimezone(timezone(timedelta(hours=2))).isoformat()),
    "utc.csv": dated("%Y-%m-%d %H:%M:%S UTC"),
    "iso pm.csv": dated("%Y-%m-%d %I:%M:%S %p"),
    "german.csv": dated("%d.%m.%Y %H:%M"),
    "american.csv": dated("%-m/%-d/%y %-I:%M %p"),
    "worded.csv": dated("%d %b %Y %H:%M"),
    "compact.csv": dated("%Y%m%d%H%M%S"),
    "two columns.csv": dated("%d-%m-%Y;%H:%M:%S").replace("timestamp", "Date;Time"),
    "dashes.csv": dated("%m-%d-%y %H:%M"),
    "number in header.csv": text(header=(*HEADER, 2024)).replace("0\n", "0,1\n"),
    "prose.csv": text(header=(*HEADER, "review")).replace("0\n", '0,"Good,\nand, yes, so, it, is"\n'),
    "log.csv.bz2": bz2.compress(text().encode()),
    "log.csv.xz": lzma.compress(text().encode()),
    "log.csv.zst": pa.compress(text().encode(), "zstd", asbytes=True),
    "log.csv.gz": gzip.compress(text().encode()),
    "ml.zip": zipped(**{"ml/ratings.dat": text("::", None), "ml/movies.dat": "1::A", "__MACOSX/ml/ratings.dat": "\0"}),
    "parts.zip": zipped(
        **{"1.csv": text()[: text().index("\n41,") + 1], "2.tsv": text("\t", None).split("\n", 20)[20]}
    ),
    "log.jsonl": "\n\n".join(map(json.dumps, AS_JSON)),
    "log.json": json.dumps(AS_JSON, indent=1),
    "log.parquet": parquet(),
    "floats.zip": zipped(**{"log.parquet": parquet(userId=float, movieId="category")}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name):
    rows, manifest = read(save(tmp_path, SAVED[name], name))
    assert rows == CLEAN
    assert manifest.rows == 40
    assert manifest.users == 8
    assert manifest.items == 12
    assert manifest.first_time == CLEAN[0][2]
    assert manifest.dropped.keys() <= {"blank", "repeated header", "above the first row"}


def test_ids_that_look_alike_or_missing_stay_apart(tmp_path):
    rows, manifest = read(save(tmp_path, "user,item\nnull,1\nNA,1\n007,1\n7,1\n7.0,1\n"))
    assert [row[0] for row in rows] == ["null", "NA", "007", "7", "7"]
    assert manifest.users == 4


def test_every_dropped_row_is_counted_with_its_reason(tmp_path):
    bad = ",1,1,5\n,2,1,5\n1,,1,5\n1,2,1,\n1,2,1,n/a\n1,2\n1,2,3,4,5\n1.2E+11,2,3,4\n,,,\n1,2,good,5\n"
    rows, manifest = read(save(tmp_path, text() + bad), skip_bad_rows=True)
    assert rows[:40] == CLEAN
    assert len(rows) == 41
    assert manifest.not_numbers == {"rating": 1}
    assert manifest.dropped == {
        "no user": 2,
        "no item": 1,
        "no time": 1,
        "unreadable time": 1,
        "wrong number of fields": 2,
        "rounded user": 1,
        "blank": 1,
    }


REFUSED = {
    "line 44: 'n/a' in timestamp is not a time": "Title\n\n" + text() + "1,2,3,n/a\n",
    "line 42: '1,2' does not have 4 fields": text() + "1,2\n",
    "line 2: .* has a stray quote": text().replace("\n1,2,", '\n1,"2,'),
    "line 3 is not a whole JSON object": '{"user": 1, "item": 2}\n\n{"user": 1,\n',
    "line 2: '01/02/2024' in date may have its day or its month first": "user,item,date\n1,2,01/02/2024\n",
    "line 3: .* its month first, and '13/01/2024' its day": "user,item,date\n1,2,13/01/2024\n1,2,01/13/2024\n",
    "a spreadsheet's days or seconds": "user,item,date\n1,2,45300.5\n",
    "which column is the item.*'thing'": "user,thing,time\n1,2,3\n",
    "which column is the time.*'when'": "user,item,when\n1,2,3\n",
    "could be column 'sku' .* or 'product_id'": "user,sku,product_id\n1,2,3\n",
    "has no header.* which column is the item": "1,2,1700000000\n",
    "looks like several rows": 'user\titem\ttime\n1\t2\t"a\n3\t4\tb\n5\t6\t12"\n',
    "'21-01-24' in date may have its year first": "user,item,date\n1,2,21-01-24\n",
    "'2024-02-01 930' in time is not a time": "user,item,date,time\n1,2,2024-02-01,930\n",
    "'-99999999999' in time is not a time": "user,item,time\n1,2,-99999999999\n",
    "line 2: 'item' holds lists": '{"user": 1, "item": 2}\n{"user": 1, "item": [2, 3]}\n',
    "line 5: 'u' does not have 2": 'user,item\n"a\nb\nc",i\nu\n',
    "'2024021' in date is not a time": "user,item,date\n1,2,20240131\n1,2,20240201\n1,2,2024021\n",
    "is empty": "\n",
    "no usable rows": "user,item\n",
    "is not text": b"\x89PNG\0\0",
    "cut short, get it again": gzip.compress(text().encode())[:40],
    "is a spreadsheet": zipped(**{"[Content_Types].xml": ""}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_wrong_or_ambiguous_is_named_and_leaves_nothing(tmp_path, cache, message):
    with pytest.raises(InputError, match=message):
        read(save(tmp_path, REFUSED[message]))
    assert list(cache.glob("prepared/*")) == []


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (
            "who,what,when\n1,2,01/02/2024\n",
            {"user_column": "WHO", "item_column": "what", "time_column": "when", "time_format": "day-first"},
        ),
        ("2,1706745600,1\n", {"user_column": 3, "item_column": 1, "time_column": 2}),
        ("user,item,date\n1,2,45323\n", {"time_format": "excel"}),
        ("user,item,date\n1,2,o'24_32\n", {"time_format": "o'%y_%j"}),
        ("user,item,date\n1,2,24-02-01\n", {"time_format": "year-first"}),
        ("user,item,date\n1,2,01-02-24\n", {"time_format": "day-first"}),
        ("user,item,date\n1,2,20240201.0\n", {}),
        ("user,item,date,time\n1,2,2024-02-01,0000\n", {"time_format": "%Y-%m-%d %H%M"}),
        ('user,item,note,date\n1,2,"red" shoes,2024-02-01\n', {"quote": "none"}),
        ('user,item,note,date\n1,2,"a \\",b",2024-02-01\n', {"quote": "backslash"}),
        ("0,1,2\n2,1706745600,1\n", {"user_column": 3, "item_column": 1, "time_column": 2, "header": True}),
        ("user,item,date\n1,2,2024020100\n", {}),
        ("user,item,year,month,day\n1,2,2024,2,1\n", {}),
    ],
)
def test_options_settle_it(tmp_path, content, options):
    assert read(save(tmp_path, content), **options)[0] == [("1", "2", datetime(2024, 2, 1))]


def test_a_first_line_that_could_be_a_header_or_a_row_is_asked_about(tmp_path):
    path, columns = save(tmp_path, "who,what\nann,apple\n"), {"user_column": 1, "item_column": 2}
    with pytest.raises(InputError, match="a header or a row"):
        read(path, **columns)
    assert [len(read(path, **columns, header=header)[0]) for header in (True, False)] == [1, 2]


def test_each_log_in_a_folder_is_read_once(tmp_path):
    for name in ("ratings.csv", "ratings_2.csv", "ratings.csv.1"):
        save(tmp_path, text(), name)
    save(tmp_path, "movieId,title\n1,A\n", "movies.csv")
    shutil.copytree(prepare([tmp_path], LogOptions()).path, tmp_path / "prepared")
    rows, manifest = read(tmp_path)
    assert rows == CLEAN * 3
    assert manifest.files == 3
    save(tmp_path, gzip.compress(text().encode()), "ratings_2.csv.gz")
    with pytest.raises(InputError, match="packed copy"):
        read(tmp_path)


def test_the_cache_follows_the_content_and_the_options(tmp_path):
    first, copy = (prepare([save(tmp_path, text(), name)], LogOptions()) for name in ("a.csv", "b.csv"))
    assert first == copy == prepare([first.path], LogOptions())
    assert prepare([tmp_path / "a.csv"], LogOptions(rating_column="none")) != first
    assert prepare([save(tmp_path, text().replace("71,", "81,"), "a.csv")], LogOptions()) != first


def test_jobs_that_ask_at_once_share_one_result_and_clear_up_after_a_killed_one(tmp_path, cache):
    path = save(tmp_path, text())
    target = prepare([path], LogOptions()).path
    target.rename(target.with_name(f".{target.name}.partial-killed"))
    command = [sys.executable, "-m", "rampup", "data", "prepare", path, "--json"]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert {json.loads(job.communicate()[0])["path"] for job in jobs} == {str(target)}
    assert list(target.parent.iterdir()) == [target]


def test_a_partitioned_parquet_log_takes_its_time_from_the_folders(tmp_path):
    table = pa.table({"session_id": ["a", "b"], "item_id": [5.0, float("nan")], "date": ["2024-02-01"] * 2})
    pq.write_to_dataset(table, tmp_path, partition_cols=["date"])
    rows, manifest = read(tmp_path)
    assert rows == [("a", "5", datetime(2024, 2, 1))]
    assert manifest.dropped == {"no item": 1}


def test_the_papers_test_items_and_negatives_are_used_as_given(tmp_path):
    save(tmp_path, text("\t", None), "a.train.rating")
    with pytest.raises(InputError, match=r"a\.test\.negative is missing"):
        read(tmp_path)
    save(tmp_path, "(1,20)\t23\t35\n(71,2)\t5\t8\n", "a.test.negative")
    log, test, _ = read_log(prepare([tmp_path], LogOptions()))
    split = leave_last_out(log, 5, test)
    assert split.test.users.tolist() == [0, 7]
    assert split.test.candidates.tolist() == [[6, 7, 11], [0, 1, 2]]
    assert split.valid.candidates[:, 0].tolist() == list(range(4, 12))


@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("ml-100k", {}, (100_000, 943, 1682)),
        ("ml-latest-small", {}, (100_836, 610, 9724)),
        ("ml-1m.zip", {}, (1_000_209, 6040, 3706)),
        ("clickstream", {"item_column": "page 2 (clothing model)"}, (165_474, 24_026, 217)),
    ],
)
def test_the_real_data_sets_have_their_published_sizes(real_data, name, options, sizes):
    manifest = Manifest.read(prepare([real_data / name], LogOptions(**options)).manifest)
    assert (manifest.rows, manifest.users or manifest.sessions, manifest.items) == sizes


def test_an_id_loses_only_a_fraction_of_zeros_that_cannot_mark_thousands(tmp_path):
    rows, _ = read(save(tmp_path, "user;item\n1,000;7.0\n1;17850.000\n"))
    assert rows == [("1,000", "7", 0), ("1", "17850", 1)]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
@pytest.mark.parametrize("name", ["_items.parquet", "interactions.parquet", "_prepared.json", ".digest"])
def test_an_entry_that_was_half_purged_or_half_written_is_made_again(tmp_path, name, damage):
    path = save(tmp_path, text())
    damage(prepare([path], LogOptions()).path / name)
    assert read(path)[0] == CLEAN


@pytest.mark.parametrize("name", ["old?", "a*[1]", "back\\slash", "key=value", "it's"])
def test_the_cache_may_have_any_name(tmp_path, monkeypatch, name):
    monkeypatch.setenv("RAMPUP_DATA", str(tmp_path / name / "cache"))
    assert len(pq.read_table(prepare([save(tmp_path, text())], LogOptions()).interactions, partitioning=None)) == 40
    assert {path.name for path in tmp_path.iterdir()} == {name, "log.csv"}


def test_a_test_file_is_pooled_only_if_that_is_asked_for(tmp_path):
    files = [save(tmp_path, text(), name) for name in ("train.csv", "test.csv")]
    for place in (tmp_path, tmp_path / "*.csv"):
        with pytest.raises(InputError, match=r"test\.csv is named as held out"):
            read(place)
    assert read(tmp_path, pool_splits=True)[0] == CLEAN * 2
    assert Manifest.read(prepare(files, LogOptions()).manifest).rows == 80


def test_a_header_that_was_sorted_below_some_rows_costs_none_of_them(tmp_path):
    header, *lines = text().splitlines(keepends=True)
    rows, manifest = read(save(tmp_path, "".join([*lines[:30], header, *lines[30:]])))
    assert rows == CLEAN
    assert manifest.dropped == {"repeated header": 1}


BY_NUMBER = {"user_column": 1, "item_column": 2}


@pytest.mark.parametrize(
    ("content", "options", "kept", "dropped"),
    [
        ("kunde,artikel\na,pen\nb,book\nc,ink\n", BY_NUMBER | {"header": True}, 3, 0),
        ("1,2\n3,4\nuser,item\nv,5\n", {}, 1, 2),
        ("a,\nb,c\nd,e\n", BY_NUMBER | {"header": False}, 2, 1),
    ],
)
def test_no_row_is_lost_as_a_title(tmp_path, content, options, kept, dropped):
    rows, manifest = read(save(tmp_path, content), **options)
    assert len(rows) == kept
    assert sum(manifest.dropped.values()) == dropped


def test_a_null_partition_is_a_missing_value_and_a_file_that_is_not_read_is_counted(tmp_path):
    for item in ("5", "__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / f"item={item}").mkdir()
        save(tmp_path / f"item={item}", "user,time\n1,1700000000\n", "licensed.csv")
    save(tmp_path, text(), "more.xlsx")
    _, manifest = read(tmp_path)
    assert manifest.rows == 1
    assert manifest.dropped == {"no item": 1}
    assert manifest.remarks[0].endswith("more.xlsx")


@pytest.mark.parametrize(
    ("content", "users"),
    [
        ("alice\nbob\nmember\n\ncarol", ["alice", "bob", "member", "carol"]),
        ("Ann Lee\nSmith, J\n", ["Ann Lee", "Smith, J"]),
        ("user\nauth0|123\nauth0|456\n", ["auth0|123", "auth0|456"]),
        ("{AB-1}\na::2\n7.0\n", ["{AB-1}", "a::2", "7"]),
        ("x,user\na,1\nb,\nc,3\n", ["1", "", "3"]),
    ],
)
def test_a_list_of_users_comes_back_whole(tmp_path, content, users):
    assert read_users(save(tmp_path, content), LogOptions()).tolist() == users
