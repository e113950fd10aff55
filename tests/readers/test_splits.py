import pytest

from rampup import InputError
from rampup.readers.splits import by_split, split_of


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("test/train_tickets.csv", "test"),
        ("test/train/a.csv", "test"),
        ("train/test_results.csv", "train"),
        ("train/group=test/a.parquet", "train"),
        ("train_test/test.txt", "test"),
        ("split=test/train-0.parquet", "test"),
        ("ab_test/Train/a.csv", "train"),
        ("val2017/train.json", "valid"),
        ("TestData/train.csv", "test"),
        ("validation_set/train.csv", "valid"),
        ("news_dev/a.txt", "valid"),
        ("t10k-images-idx3-ubyte", "test"),
        ("x_train", "train"),
        ("test_id=4/a.parquet", None),
        ("contest/trains.csv", None),
        ("test_train_tickets.csv", None),
    ],
)
def test_a_splits_folder_decides_and_otherwise_the_names_must_agree(path, split):
    assert split_of(path) == split


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["a.csv", "train_test/b.csv"]},
        {"train": ["train_1.csv", "train_2.csv"]},
        {"test": ["test/train.csv", "test/a.csv"]},
        {"test": ["final_test/a.csv", "final_test/b.csv"]},
        {"train": ["ab_test/train.csv"], "test": ["ab_test/test.csv"]},
        {"train": ["ab_test_train.csv"], "valid": ["ab_test_val.csv"]},
        {"train": ["ads_train/a.csv"], "test": ["ads_test/train_tickets.csv"]},
        {"train": ["train/a.csv", "train/test.csv"], "test": ["test/a.csv"]},
    ],
)
def test_files_are_sorted_by_what_tells_them_apart(splits):
    assert by_split([path for paths in splits.values() for path in paths], str) == splits


@pytest.mark.parametrize(
    ("doubtful", "other"),
    [
        ("extra/a.csv", "train/a.csv"),
        ("bus_tickets.csv", "train_tickets.csv"),
        ("train_and_test.csv", "a.csv"),
        ("final_test/train_tickets.csv", "train/a.csv"),
        ("training_data/test.csv", "training_data/train.csv"),
        ("train/val/a.csv", "train/a.csv"),
    ],
)
def test_a_file_that_could_be_of_two_splits_is_asked_about(doubtful, other):
    with pytest.raises(InputError, match=f"Is {doubtful} for training, validation or test"):
        by_split([other, doubtful], str)
