import gzip
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rampup import InputError
from rampup.readers.clicks.columns import ClickOptions
from rampup.readers.clicks.preparing import encode_clicks, prepare_clicks
from rampup.readers.options import TableOptions

HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
ROWS = [[str(n % 2), *([str(n - 3), ""] * 7)[:13], *(f"{n % (k + 2):08x}" for k in range(25)), ""] for n in range(30)]


def prepared(path, **options):
    usual = {"label_column": None, "continuous": None, "categorical": None, "min_count": 1, "max_ids": 100}
    return prepare_clicks(path, ClickOptions(**usual | options))


def rows_of(clicks):
    return [row for split in clicks.layout.rows for row in pq.read_table(clicks.path / f"{split}.parquet").to_pylist()]


def text(separator, rows):
    return "\r\n".join(map(separator.join, rows))


def test_criteos_own_form_a_spreadsheets_and_parquet_give_the_same_rows(tmp_path):
    (tmp_path / "day_0.gz").write_bytes(gzip.compress(text("\t", ROWS).encode()))
    (tmp_path / "a.csv").write_text("Clicks\n\n" + text(";", [HEADER, *ROWS, [""] * 40]), "utf-16", newline="")
    columns = zip(HEADER, zip(*ROWS, strict=True), strict=True)
    table = {name: each if name[0] == "C" else [int(cell) if cell else None for cell in each] for name, each in columns}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    first, *others = (rows_of(prepared(tmp_path / name)) for name in ("day_0.gz", "a.csv", "a.parquet"))
    assert len(first) == 30
    assert others == [first, first]
    assert first[0]["number_0"] == pytest.approx(-math.log(4))
    assert first[0]["number_1"] == 0


def test_ids_come_from_the_training_rows_alone_and_new_rows_keep_their_order(tmp_path):
    (tmp_path / "data").mkdir()
    for name, cities in {"data/train": "bbbaac", "data/valid": "zzza", "new": "zcab"}.items():
        pq.write_table(pa.table({"city": list(cities), "click": [True] * len(cities)}), tmp_path / f"{name}.parquet")
    clicks = prepared(tmp_path / "data", min_count=2)
    assert [row["id_0"] for row in rows_of(clicks)] == [1, 1, 1, 2, 2, 0, 0, 0, 0, 2]
    assert pq.read_table(encode_clicks(tmp_path / "new.parquet", clicks, TableOptions())).to_pydict() == {
        "id_0": [0, 0, 2, 1]
    }


def test_criteos_downloads_are_read_as_folders(tmp_path):
    files = {"kaggle/train.txt": ROWS, "kaggle/test.txt": [row[1:] for row in ROWS], "terabyte/day_0": ROWS}
    for name, rows in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text("\t", rows))
    kaggle, terabyte = prepared(tmp_path / "kaggle"), prepared(tmp_path / "terabyte")
    assert kaggle.layout.unlabelled == ["test.txt"]
    assert rows_of(kaggle) == rows_of(terabyte)


def test_the_label_is_never_an_input_and_an_empty_row_is_still_predicted(tmp_path):
    pq.write_table(pa.table({"Bought": [0, 1] * 15, "site": list("ab" * 15)}), tmp_path / "a.parquet")
    assert prepared(tmp_path / "a.parquet", label_column="bought").layout.categorical == ["site"]
    with pytest.raises(InputError, match="give the answer away"):
        prepared(tmp_path / "a.parquet", label_column="Bought", categorical="site,bought")
    (tmp_path / "pandas.csv").write_text("sep=,\nClicks,,,\n,bought,price,site\n" + "0,1,3,a\n1,0,4,b\n" * 15)
    clicks = prepared(tmp_path / "pandas.csv", label_column="bought", categorical="site")
    (tmp_path / "new.csv").write_text("price,site\n1,b\n,\n2,a\n")
    assert pq.read_table(encode_clicks(tmp_path / "new.csv", clicks, TableOptions()))["id_0"].to_pylist() in (
        [1, 0, 2],
        [2, 0, 1],
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["2", *ROWS[0][1:]], r"a\.tsv, line 31: '2' in column 1 is neither 0 nor 1"),
        (["1", "many", *ROWS[0][2:]], r"a\.tsv, line 31: 'many' in column 2 is not a number"),
        (["1", "17,668", *ROWS[0][2:]], "'17,668' in column 2 may have a decimal mark or a thousands mark"),
        (ROWS[0][:7], r"a\.tsv, line 31: .* does not have 40 fields"),
    ],
)
def test_a_fault_names_its_file(tmp_path, row, message):
    (tmp_path / "a.tsv").write_text(text("\t", [*ROWS, row]))
    with pytest.raises(InputError, match=message):
        prepared(tmp_path / "a.tsv")


def test_folders_name_the_splits_whatever_is_above_them(tmp_path):
    for name, rows in {"train": 9, "valid": 4, "test": 2}.items():
        (folder := tmp_path / "data/train_test" / name).mkdir(parents=True)
        pq.write_table(pa.table({"city": ["a"] * rows, "click": [True] * rows}), folder / "part_0.parquet")
    assert prepared(tmp_path / "data").layout.rows == {"train": 9, "valid": 4, "test": 2}


def places_by_split(clicks):
    """Of rows whose first number is their place in time."""
    tables = {split: pq.read_table(clicks.path / f"{split}.parquet") for split in clicks.layout.rows}
    return {
        split: sorted(round(math.expm1(x)) for x in table["number_0"].to_pylist()) for split, table in tables.items()
    }


LATEST_HELD_OUT = {"train": list(range(32)), "valid": [32, 33, 34, 35], "test": [36, 37, 38, 39]}


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("timestamp", lambda n: n),
        ("hour", lambda n: 14102100 + n),
        ("click_time", lambda n: f"2024-01-05 10:{n:02}:00"),
        ("clickedAt", lambda n: f"{1990 + n}-01-05"),
        ("epoch", lambda n: 1700000000 + n),
        ("Date", lambda n: f"13.01.{1990 + n}"),
    ],
)
def test_later_rows_never_train_a_model_that_is_scored_on_earlier_ones(tmp_path, name, written):
    rows = [["1", str(n), "a", str(written(n))] for n in (7 * k % 40 for k in range(40))]
    (tmp_path / "a.csv").write_text(text(",", [["click", "n", "site", name], *rows]))
    assert places_by_split(prepared(tmp_path / "a.csv", continuous="n", categorical="site")) == LATEST_HELD_OUT


@pytest.mark.parametrize(
    "name", ["day_{}", "2024-01-{:02}.tsv", "date=2024-01-{:02}/part.tsv", "2024/1/{}/a.tsv", "a_2024_01_{}.tsv"]
)
def test_files_of_days_are_in_order_of_time(tmp_path, name):
    for day in range(1, 21):
        (path := tmp_path / "data" / name.format(day)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text("\t", [["1", str(n), *ROWS[0][2:]] for n in (2 * day - 2, 2 * day - 1)]))
    assert places_by_split(prepared(tmp_path / "data")) == LATEST_HELD_OUT


def test_an_hour_of_the_day_is_no_time_and_two_times_are_asked_about(tmp_path):
    rows = [[str(n % 2), "a", str(n % 24), "2024-01-01", "2024-01-02"] for n in range(40)]
    (tmp_path / "a.csv").write_text(text(",", [["click", "site", "hour"], *(row[:3] for row in rows)]))
    assert prepared(tmp_path / "a.csv", categorical="site,hour").layout.held_out == "spread evenly"
    (tmp_path / "a.csv").write_text(text(",", [["click", "site", "hour", "seen_at", "paid_at"], *rows]))
    with pytest.raises(InputError, match="'seen_at' or 'paid_at'"):
        prepared(tmp_path / "a.csv", categorical="site")


def test_sparse_first_rows_are_used_and_blank_ones_counted(tmp_path):
    sparse = ["1", *[""] * 39]
    (tmp_path / "a.txt").write_text(text("\t", [sparse, sparse, *ROWS[:9], ["   "], [""] * 40, *ROWS[9:]]))
    layout = prepared(tmp_path / "a.txt").layout
    assert sum(layout.rows.values()) == 32
    assert layout.dropped == {"blank": 2}


def test_the_cache_follows_the_names_of_the_splits(tmp_path):
    for name, rows in {"dev": ROWS, "train": ROWS[:9]}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.tsv").write_text(text("\t", rows))
    assert prepared(tmp_path).layout.rows == {"train": 9, "valid": 30}
    (tmp_path / "train").rename(tmp_path / "valid")
    (tmp_path / "dev").rename(tmp_path / "train")
    assert prepared(tmp_path).layout.rows == {"train": 30, "valid": 9}


def test_a_number_is_not_taken_for_a_time_and_a_date_of_no_telling_name_is_asked_about(tmp_path):
    table = {"click": [0, 1] * 10, "candidate_id": range(500101, 500121), "watch_time": [0.142857] * 20}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    assert prepared(tmp_path / "a.parquet").layout.categorical == ["candidate_id"]
    pq.write_table(pa.table(table | {"Zeit": pa.array(range(20), pa.timestamp("s"))}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="is the time of a row in 'Zeit'"):
        prepared(tmp_path / "a.parquet")
