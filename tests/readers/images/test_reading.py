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


def test_pictures_come_upright_on_white_and_in_eight_bits(tmp_path):
    (tmp_path / "a").mkdir()
    (turned := Image.Exif())[274] = 6
    Image.fromarray(np.rot90(PIXELS[0])).save(tmp_path / "a/1.png", exif=turned)
    Image.fromarray(PIXELS[0].astype(np.uint16) * 257).save(tmp_path / "a/2.png")
    Image.fromarray(PIXELS[0]).convert("RGBA").save(tmp_path / "a/3.png")
    Image.fromarray(PIXELS[0].astype(np.uint16) * 257).save(tmp_path / "a/4.pgm")
    drawing = Image.new("RGBA", PIXELS[0].shape[::-1], "black")
    drawing.putalpha(Image.fromarray(255 - PIXELS[0]))
    drawing.save(tmp_path / "a/5.png")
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
    with pytest.raises(InputError, match=r"mnist\.npz or folders such as .*test"):
        read_images(tmp_path)
    assert len(read_images(tmp_path / "mnist.npz")["train"]) == len(LABELS)


def save_pictures(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[0]).save(root / name, "PNG")


def test_an_underscore_hides_no_picture(tmp_path):
    save_pictures(tmp_path, "cat/_DSC1.JPG", "_background_/1.png", "__MACOSX/cat/1.png", "cat/._1.png", ".trash/1.png")
    images = read_images(tmp_path)["train"]
    assert len(images) == 2
    assert images.classes == ["_background_", "cat"]


@pytest.mark.parametrize(("train", "test"), [("trainset", "testset"), ("TrainingData", "TestData")])
def test_splits_and_classes_are_known_however_they_are_spelt(tmp_path, train, test):
    save_pictures(tmp_path, f"{train}/caf\u00e9/1.png", f"{train}/tea/1.png", f"{test}/cafe\u0301/1.png")
    images = read_images(tmp_path)["test"]
    assert images.classes == ["caf\u00e9", "tea"]
    assert images.labels.tolist() == [0]


def test_each_split_may_have_an_archive_of_its_own(tmp_path):
    for split, rows in SPLITS.items():
        np.savez(tmp_path / f"{split}.npz", x=PIXELS[rows], y=LABELS[rows])
    save_pictures(tmp_path, "notes/.ipynb_checkpoints/plot.png")
    assert {split: each.labels.tolist() for split, each in read_images(tmp_path).items()} == {
        split: LABELS[rows].tolist() for split, rows in SPLITS.items()
    }
    np.savez(tmp_path / "train.npz", x_train=PIXELS, y_train=LABELS, x_val=PIXELS, y_val=LABELS)
    with pytest.raises(InputError, match=r"train\.npz is named for one split and holds several"):
        read_images(tmp_path)


def test_a_single_picture_and_odd_channels_are_refused(tmp_path):
    save_pictures(tmp_path, "a/1.png")
    with pytest.raises(InputError, match="Give the images' folder"):
        read_images(tmp_path / "a/1.png")
    with pytest.raises(InputError, match="channels=4"):
        read_images(tmp_path, channels=4)


def test_mnist_has_its_published_size(real_data):
    assert {split: len(each) for split, each in read_images(real_data / "mnist").items()} == {
        "train": 60_000,
        "test": 10_000,
    }
