import numpy as np
import pandas as pd
import pytest

from rampup import InputError
from rampup.readers.series.layout import SeriesOptions
from rampup.readers.series.reading import read_series

DAYS = ["2024-02-28", "2024-02-29", "2024-03-01", "2024-03-02"]
WIDE = pd.DataFrame({"date": DAYS, "a": [1.5, 2, 3, 4], "b": [5, 6, 7, 8.25]})
LONG = WIDE.melt("date", var_name="shop", value_name="sales")
WANTED = {"a": [1.5, 2, 3, 4], "b": [5, 6, 7, 8.25]}


def read(path, **options):
    return read_series(path, SeriesOptions(**options))


def values(table):
    return {each.name: each.target.tolist() for each in table.series}


@pytest.mark.parametrize(
    "save",
    [
        lambda path: WIDE.to_csv(path / "x.csv", index=False),
        lambda path: WIDE.to_csv(path / "x.csv"),
        lambda path: WIDE.to_csv(path / "x.csv", index=False, sep=";", decimal=","),
        lambda path: LONG.sample(frac=1, random_state=0).to_csv(path / "x.csv.gz", index=False),
        lambda path: LONG.assign(date=pd.to_datetime(LONG["date"])).to_parquet(path / "x.parquet"),
        lambda path: LONG.to_json(path / "x.jsonl", orient="records", lines=True),
        lambda path: [WIDE[n : n + 2].to_csv(path / f"part{n}.csv", index=False) for n in (0, 2)],
        lambda path: (path / "x.csv").write_text("V1,V2,V3,V4,V5,V6\na,1.5,2,3,4,\nb,5,6,7,8.25,\n"),
    ],
)
def test_long_and_wide_tables_give_the_same_series(tmp_path, save):
    save(tmp_path)
    assert values(read(tmp_path)) == WANTED


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (LONG.drop(index=6), r"x\.csv: the series b has a gap from 2024-02-29 00:00:00 to 2024-03-02 00:00:00"),
        (WIDE.replace(3, np.nan), r"x\.csv: the series a has a gap: no value at 2024-03-01"),
        (pd.concat([LONG, LONG[:1]]), r"x\.csv: the series a has two rows for 2024-02-28"),
    ],
)
def test_a_gap_or_a_repeat_is_named_with_its_file(tmp_path, table, message):
    table.to_csv(tmp_path / "x.csv", index=False)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(("gaps", "lengths"), [("split", [4, 2, 1]), ("close", [4, 3])])
def test_a_gap_that_is_allowed_is_counted(tmp_path, gaps, lengths):
    LONG.drop(index=6).to_csv(tmp_path / "x.csv", index=False)
    table = read(tmp_path, gaps=gaps)
    assert [len(each.target) for each in table.series] == lengths
    assert table.remarks[0].startswith("1 gap(s)")


@pytest.mark.parametrize(("frequency", "following"), [("ME", "2024-02-29"), ("MS", "2024-02-01"), ("QS", "2024-04-01")])
def test_months_are_even_steps(tmp_path, frequency, following):
    dates = pd.date_range(end="2024-01-31", periods=6, freq=frequency)
    pd.DataFrame({"ds": dates, "y": range(6)}).to_csv(tmp_path / "x.csv", index=False)
    table = read(tmp_path)
    assert table.step.after(table.series[0].times[-1], 1) == [np.datetime64(following)]


def test_a_series_keeps_its_files_name_when_it_is_read_alone(tmp_path):
    for name in ("BRK.A.csv", "BRK.B.csv.gz"):
        WIDE[["date", "a"]].to_csv(tmp_path / name, index=False)
    assert list(values(table := read(tmp_path))) == ["BRK.A/a", "BRK.B/a"]
    assert list(values(read_series(tmp_path / "BRK.A.csv", SeriesOptions(), table.layout))) == ["BRK.A/a"]


def test_a_word_that_comes_and_goes_names_no_series(tmp_path):
    WIDE.assign(weather=["sun", "rain"] * 2).to_csv(tmp_path / "x.csv", index=False)
    assert values(read(tmp_path, target_column="a")) == {"a": WANTED["a"]}
