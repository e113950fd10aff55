import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from rampup import InputError, Loader, Ragged
from rampup.loader.parquet.files import MAX_COLUMNS, ParquetFiles


def save(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def everything(source, **options):
    (batch,) = Loader(source, 10**6, shuffle=False, **options)
    return batch


def test_files_folders_patterns_and_lists_give_the_same_rows(tmp_path):
    files = [save(tmp_path / name, x=[n]) for n, name in enumerate(["a/1.parquet", "a/2.PARQUET", "b/000000_0"])]
    for litter in ("_SUCCESS", ".1.parquet.crc", "notes.txt", "_temporary/9.parquet"):
        (tmp_path / "a" / litter).parent.mkdir(exist_ok=True)
        (tmp_path / "a" / litter).write_text("litter")
    for source in (tmp_path, str(tmp_path), f"{tmp_path}/*", f"{tmp_path}/**", files, [tmp_path / "a", files[2]]):
        assert everything(source)["x"].tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="given twice"):
        Loader([tmp_path, files[0]], 1)


def test_partition_folders_become_columns(tmp_path):
    save(tmp_path / "day=10/shop=007/a.parquet", x=[1, 2])
    save(tmp_path / "day=9/shop=a%2Fb/a.parquet", x=[3])
    found = {name: column.tolist() for name, column in everything(tmp_path).items()}
    assert found == {"x": [1, 2, 3], "day": [10, 10, 9], "shop": ["007", "007", "a/b"]}
    assert everything(f"{tmp_path}/day=*/*/*.parquet", columns=["day"])["day"].tolist() == [10, 10, 9]


def test_empty_files_count_for_nothing(tmp_path):
    save(tmp_path / "a.parquet", other=[]), save(tmp_path / "c.parquet", x=[])
    with pytest.raises(InputError, match=r"All 2 files.* have no rows"):
        Loader(tmp_path, 1)
    save(tmp_path / "b.parquet", x=range(5))
    assert everything(tmp_path)["x"].tolist() == [0, 1, 2, 3, 4]


def test_schemas_that_differ_harmlessly_load_together(tmp_path):
    small = {
        "n": pa.array([1], pa.int16()),
        "l": pa.array([[1]], pa.list_(pa.int32())),
        "t": pa.array([1], pa.timestamp("ms")),
    }
    save(tmp_path / "a.parquet", **small, s=pa.array(["a"]).dictionary_encode(), f=[None], __index_level_0__=[5])
    save(
        tmp_path / "b.parquet",
        f=[0.5],
        s=["b"],
        t=pa.array([1], pa.timestamp("us")),
        l=[[2**40, 3]],
        n=[2**40],
        new=[7],
    )
    batch = everything(tmp_path, fill_nulls={"new": -1})
    assert {name: batch[name].tolist() for name in ("n", "l", "s", "new")} == {
        "n": [1, 2**40],
        "l": [[1], [2**40, 3]],
        "s": ["a", "b"],
        "new": [-1, 7],
    }
    assert batch["t"].astype("int64").tolist() == [1000, 1]
    assert np.array_equal(batch["f"], [np.nan, 0.5], equal_nan=True)


@pytest.mark.parametrize("second", [{"x": ["text"], "y": [1]}, {"x": [[1]], "y": [1]}, {"y": [1]}])
def test_a_real_conflict_names_both_files(tmp_path, second):
    save(tmp_path / "a.parquet", x=[1], y=[0]), save(tmp_path / "b.parquet", **second)
    with pytest.raises(InputError, match=r"'x' is .*a\.parquet.*b\.parquet"):
        Loader(tmp_path, 1)
    assert everything(tmp_path, columns=["y"])["y"].tolist() == [0, 1]


@pytest.mark.parametrize("kept", [0, 3, 200, -1])
def test_a_truncated_file_is_named_before_any_batch(tmp_path, kept):
    save(tmp_path / "a.parquet", x=range(100))
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:kept])
    with pytest.raises(InputError, match=r"b\.parquet is cut short"):
        Loader(tmp_path, 1)


def test_a_damaged_page_is_named_by_the_loop(tmp_path):
    content = save(tmp_path / "a.parquet", x=range(1000)).read_bytes()
    (tmp_path / "a.parquet").write_bytes(content[:4] + b"\xff" * 100 + content[104:])
    with pytest.raises(InputError, match=r"a\.parquet is cut short, damaged"):
        list(Loader(tmp_path, 1))


@pytest.mark.parametrize("kind", ["parquet", "table"])
def test_each_type_follows_the_policy(tmp_path, kind):
    columns = {
        "int": [1, 2],
        "float": pa.array([1.5, None], pa.float32()),
        "bool": [True, False],
        "fixed": pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 3), np.uint8)),
        "list": [[1, 2], None],
        "price": [Decimal("0.10"), Decimal("1.15")],
        "id": pa.array([2**60 + 1, 2], pa.decimal128(38, 0)),
        "image": [{"bytes": b"\0", "path": "a"}, {"bytes": b"", "path": None}],
        "day": [dt.date(2024, 2, 29), None],
        "clock": [dt.time(0, 0, 1), dt.time(1)],
    }
    batch = everything(save(tmp_path / "a.parquet", **columns) if kind == "parquet" else pa.table(columns), to="torch")
    dtypes = [torch.int64, torch.float32, torch.bool, torch.int16, torch.uint8]
    assert [batch[name].dtype for name in list(columns)[:5]] == dtypes
    assert batch["fixed"].shape == (2, 2)
    assert batch["tensor"].shape == (2, 2, 3)
    assert batch["float"][1].isnan()
    assert {name: batch[name].tolist() for name in list(batch)[5:]} == {
        "list": [[1, 2], []],
        "price": [0.1, 1.15],
        "id": [2**60 + 1, 2],
        "image.bytes": [b"\0", b""],
        "image.path": ["a", None],
        "day": [dt.date(2024, 2, 29), None],
        "clock": [dt.timedelta(seconds=1), dt.timedelta(hours=1)],
    }


def test_whole_numbers_with_nulls_are_masked_filled_or_refused(tmp_path):
    path = save(tmp_path / "a.parquet", n=[2**60 + 1, None], l=[[None, 1], []])
    assert everything(path)["n"].tolist() == [2**60 + 1, None]
    assert everything(path)["l"].tolist() == [[None, 1], []]
    filled = everything(path, fill_nulls={"n": -1, "l": 0}, to="torch")
    assert filled["n"].tolist() == [2**60 + 1, -1]
    assert filled["l"].tolist() == [[0, 1], []]
    with pytest.raises(InputError, match=r"'n' of .*a\.parquet has nulls"):
        Loader(path, 1, to="torch")
    with pytest.raises(InputError, match="'l' has nulls"):
        everything(path, columns=["l"], to="torch")
    with pytest.raises(InputError, match=r"'n' is int64, so fill_nulls cannot fill it with 0\.5"):
        Loader(path, 1, fill_nulls={"n": 0.5})


@pytest.mark.filterwarnings("ignore:.*data prepare --shuffle")
@pytest.mark.parametrize("memory_budget", ["2GiB", "300kB"])
def test_other_writers_files_give_pyarrows_values(real_data, memory_budget):
    for path in sorted((real_data / "parquet-testing").glob("*.parquet")):
        table = pq.read_table(path)
        if path.name.startswith("nested_lists"):
            with pytest.raises(InputError, match=r"Column 'a' has the type list<.*cannot be a tensor"):
                Loader(path, 1)
            table = table.drop_columns("a")
        for batch in Loader(path, 777, columns=table.schema.names, memory_budget=memory_budget):
            for name, column in batch.items():
                expected = table[name].take(batch.index)
                if isinstance(column, Ragged):
                    assert column.tolist() == [row or [] for row in expected.to_pylist()]
                elif column.dtype.kind in "fM":
                    np.testing.assert_array_equal(column, expected.to_numpy().astype(column.dtype))
                else:
                    assert column.tolist() == expected.to_pylist()


def test_long_text_that_repeats_counts_at_its_decoded_size(tmp_path):
    pq.write_table(pa.table({"text": ["a", "m" * 6000, "n" * 6000, "z"] * 500}), tmp_path / "a.parquet")
    assert ParquetFiles([tmp_path]).bytes == pytest.approx(2000 * 3000, rel=0.05)


def test_files_are_found_whatever_parquet_ending_they_have(tmp_path):
    for name in ("a.parquet.gzip", "b.pqt", "c.snappy", "000_0", "a.parquet.bak"):
        pq.write_table(pa.table({"x": [1]}), tmp_path / name)
    assert ParquetFiles([tmp_path]).rows == 4


def test_partitions_that_are_listed_keep_their_column(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 2, 3], "y": [4, 5, 6]}), tmp_path, partition_cols=["y"])
    assert next(iter(Loader([tmp_path / "y=4", tmp_path / "y=6"], 2, shuffle=False)))["y"].tolist() == [4, 6]


@pytest.mark.parametrize(
    ("key", "train", "valid", "expected"),
    [
        ("month", "01", "10", [1, 10]),
        ("shop", "7", "-8", [7, -8]),
        ("shop", "007", "7", ["007", "7"]),
        ("shop", "12", "A1", ["12", "A1"]),
        ("shop", "1", "1%D9%A3", ["1", "1\u0663"]),
        ("shop", "1", str(2**64), ["1", str(2**64)]),
        ("shop", "__HIVE_DEFAULT_PARTITION__", "a+b%20100%", [None, "a+b 100%"]),
    ],
)
@pytest.mark.parametrize(
    "layout", ["{split}/{key}={value}", "all/year=2024/{key}={value}", "split={split}/{key}={value}"]
)
def test_a_partition_key_has_one_type_whichever_folders_are_read(tmp_path, layout, key, train, valid, expected):
    folders = [
        layout.format(split=split, key=key, value=value) for split, value in (("train", train), ("valid", valid))
    ]
    for folder in folders:
        save(tmp_path / folder / "a.parquet", x=[1])
    columns = [everything(f"{tmp_path}/{folder.replace(f'{key}=', f'{key}[=]')}")[key] for folder in folders]
    assert [column.item() for column in columns] == expected
    assert {column.dtype for column in columns} == {everything(tmp_path)[key].dtype}


def test_escapes_that_would_merge_two_partitions_are_refused(tmp_path):
    save(tmp_path / "shop=caf%E9/a.parquet", x=[1])
    with pytest.raises(InputError, match="caf%E9 are not UTF-8"):
        Loader(tmp_path, 1)


def save_int96(path, **columns):
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True, store_schema=False)
    return path


FAR = [dt.datetime(9999, 12, 31, 23, 59, 59, 999_999), dt.datetime(1, 1, 1), None]


@pytest.mark.parametrize("to", ["numpy", "torch"])
def test_int96_times_are_read_as_written(tmp_path, to):
    nanos = pa.array([1, -1, 1000], pa.timestamp("ns"))
    nested = {"list": [FAR, [], []], "struct": [{"at": each, "x": np.nan} for each in FAR]}
    batch = everything(save_int96(tmp_path / "a.parquet", far=FAR, nanos=nanos, **nested), to=to)
    assert batch["far"].tolist() == FAR
    assert batch["list"].tolist() == [FAR, [], []]
    assert batch["struct.at"].tolist() == FAR
    assert batch["nanos"].astype("datetime64[ns]").astype(np.int64).tolist() == [1, -1, 1000]


def test_int96_times_that_no_one_unit_holds_are_refused_by_column(tmp_path):
    save_int96(tmp_path / "a.parquet", at=FAR)
    save_int96(tmp_path / "b.parquet", at=pa.array([1], pa.timestamp("ns")))
    with pytest.raises(InputError, match=r"'at' of .*a\.parquet cannot be read as it was written"):
        everything(tmp_path)


def test_int96_nanoseconds_after_the_first_rows_are_not_dropped(tmp_path):
    save_int96(tmp_path / "a.parquet", at=pa.array([0] * 5000 + [1], pa.timestamp("ns")))
    with pytest.raises(InputError, match=r"'at' of .* cannot be read as it was written"):
        everything(tmp_path)


@pytest.mark.parametrize(
    "parts",
    [
        [[2**53 + 1], [0.5]],
        [pa.array([2**63], pa.uint64()), [-1]],
        [[Decimal("1.15")], pa.array([0.5], pa.float32())],
        [[[Decimal(2**60 + 1)]], [[0.5]]],
        [[Decimal("9007199254740993.00")]],
        [[Decimal("1234567890123456.78")]],
        [[Decimal(2**64)]],
        [pa.array([1], pa.timestamp("us")), pa.array([1], pa.timestamp("us", "CET"))],
    ],
)
def test_a_value_that_the_columns_type_would_change_is_refused(tmp_path, parts):
    for number, values in enumerate(parts):
        save(tmp_path / f"{number}.parquet", x=values)
    with pytest.raises(InputError, match="Column 'x'"):
        everything(tmp_path)


def test_large_values_that_fit_their_type_are_kept(tmp_path):
    columns = {"u": pa.array([2**64 - 1], pa.uint64()), "d": [Decimal("9007199254740992.00")]}
    batch = everything(save(tmp_path / "a.parquet", **columns), to="torch")
    assert [batch[name].item() for name in columns] == [2**64 - 1, 2**53]


def test_a_file_past_the_limit_of_columns_is_refused(tmp_path):
    save(tmp_path / "a.parquet", **dict.fromkeys(map(str, range(MAX_COLUMNS + 1)), pa.array([1])))
    with pytest.raises(InputError, match="10,001 columns, and the limit is 10,000"):
        Loader(tmp_path, 1)
