import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rampup import InputError, Loader

UUID = "01970d0c-8f3a-7c1e-9b52-3f6d1a2e4c77"


def table(folder, *others):
    (folder / "data/day=1").mkdir(parents=True)
    pq.write_table(pa.table({"x": [1]}), folder / "data/day=1/a.parquet")
    for other in others:
        (folder / other).parent.mkdir(parents=True, exist_ok=True)
        (folder / other).touch()


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Iceberg", f"metadata/00001-{UUID}.gz.metadata.json"),
        ("Paimon", "schema/schema-0"),
        ("DuckLake", f"data/day=1/ducklake-{UUID}.parquet"),
        ("Hive ACID", "data/day=1/delta_0000002_0000002_0000/bucket_00000"),
        ("Hive ACID", "data/day=1/base_0000005/000000_0"),
    ],
)
@pytest.mark.parametrize("place", ["", "events", "events/data", "events/data/day=1", "events/data/*/*", "link"])
def test_a_table_that_keeps_deleted_rows_is_refused_by_name_from_any_of_its_folders(tmp_path, name, mark, place):
    table(tmp_path / "events", mark)
    (tmp_path / "link").symlink_to("events/data")
    with pytest.raises(InputError, match=f"{name} table"):
        Loader(tmp_path / place, 1)


def test_plain_folders_with_such_names_are_read(tmp_path):
    table(tmp_path, "metadata/x.metadata.json", "schema/schema.json", "snapshot/snapshot-2024.txt", "base_20240101/a")
    assert len(Loader(tmp_path, 1)) == 1


def test_files_of_a_table_that_are_named_one_by_one_are_read(tmp_path):
    table(tmp_path, "_delta_log/0.json")
    assert len(Loader([tmp_path / "data/day=1/a.parquet"], 1)) == 1
