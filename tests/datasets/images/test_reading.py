import numpy as np
import pictures
import pytest
from pictures import LABELS, PIXELS, SPLITS
from PIL import Image

from rampup import InputError, Loader, read_images


@pytest.mark.parametrize("form", ["idx", "npz", "folders", "parquet", "lmdb"])
def test_every_form_gives_the_same_images_and_a_class_keeps_its_number_where_others_are_missing(tmp_path, form):
    getattr(pictures, f"save_{form}")(tmp_path)
    found = read_images(tmp_path)
    assert list(found) == list(SPLITS)
    for split, rows in SPLITS.items():
        (batch,) = Loader(found[split], 200, shuffle=False, workers=form == "lmdb")
        for columns in (batch, found[split].arrays()):
            assert np.array_equal(columns["image"], PIXELS[rows, ..., None])
            assert np.array_equal(columns["label"], LABELS[rows])


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ("idx", "train-images*"),
        ("npz", "*.npz"),
        ("folders", "train/b/050*"),
        ("parquet", "*/train*"),
        ("lmdb", "training/data*"),
    ],
)
def test_a_file_that_is_cut_short_is_named(tmp_path, form, pattern):
    getattr(pictures, f"save_{form}")(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=str(path.parent)):
        read_images(tmp_path)["train"].arrays()


def test_pictures_come_upright_and_in_eight_bits(tmp_path):
    (tmp_path / "a").mkdir()
    (turned := Image.Exif())[274] = 6
    Image.fromarray(np.rot90(PIXELS[0])).save(tmp_path / "a/1.png", exif=turned)
    Image.fromarray(PIXELS[0].astype(np.uint16) * 257).save(tmp_path / "a/2.png")
    Image.fromarray(PIXELS[0]).convert("RGBA").save(tmp_path / "a/3.png")
    assert (read_images(tmp_path)["train"].arrays()["image"] == PIXELS[0, ..., None].repeat(3, -1)).all()


def test_wrappers_and_notes_are_passed_over_and_a_folder_of_no_split_is_asked_about(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pictures.save_folders(tmp_path / "set/inner")
    (tmp_path / "set/inner/meta").mkdir()
    assert read_images("set")["test"].classes == ["a", "b", "c"]
    (tmp_path / "set/inner/test").rename("set/inner/extra")
    with pytest.raises(InputError, match="extra for training, validation or test"):
        read_images("set")


def test_an_archive_beside_folders_of_images_is_asked_about(tmp_path):
    pictures.save_folders(tmp_path)
    pictures.save_npz(tmp_path)
    with pytest.raises(InputError, match=r"mnist\.npz or the folders beside it"):
        read_images(tmp_path)
    assert len(read_images(tmp_path / "mnist.npz")["train"]) == len(LABELS)


def test_mnist_has_its_published_size(real_data):
    assert {split: len(each) for split, each in read_images(real_data / "mnist").items()} == {
        "train": 60_000,
        "test": 10_000,
    }
