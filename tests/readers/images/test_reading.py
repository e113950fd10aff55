import gzip
import struct
import tracemalloc
import zlib

import numpy as np
import pictures
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pictures import LABELS, PIXELS, SPLITS
from PIL import Image

from rampup import InputError, Loader, read_images
from rampup.readers import limits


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


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("Train/a Train/b val2017/a", {"train": "a b", "valid": "a"}),
        ("split=train/a split=train/b split=test/b", {"train": "a b", "test": "b"}),
        ("train/a train/b", {"train": "a b"}),
        ("train/train/a train/train/b test/test/a test/test/b", {"train": "a b", "test": "a b"}),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a", {"train": "a b", "test": "a"}),
        ("a/train a/test b/train b/test", {"train": "a b", "test": "a b"}),
        ("a/a_train a/a_val b/b_train", {"train": "a b", "valid": "a"}),
        ("bus/train bus/test train/train train/test", {"train": "bus train", "test": "bus train"}),
        ("train/test_tube train/train test/test_tube test/train", dict.fromkeys(["train", "test"], "test_tube train")),
        ("train/invalid train/valid", {"train": "invalid valid"}),
        ("bus test_tube train", {"train": "bus test_tube train"}),
        ("bullet_train/images test_tube/images zebra/images", {"train": "bullet_train test_tube zebra"}),
        ("land/bus land/train sea/ship", {"train": "land land sea"}),
    ],
)
def test_a_splits_folder_is_never_a_class_and_a_class_never_a_split(tmp_path, folders, classes):
    save_pictures(tmp_path, *(f"{folder}/test_1.png" for folder in folders.split()))
    found = read_images(tmp_path)
    assert {split: " ".join(each.classes[label] for label in each.labels) for split, each in found.items()} == classes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("test/a test/b", "none named for training"),
        ("train", "train are in no class's folder"),
        ("train test", "are in no class's folder"),
        ("cat dog test", "cat for training, validation or test"),
        ("cat dog my_test/cat my_test/dog", "cat for training, validation or test"),
        ("train/a train/b train/val/a", "train/val/a for training, validation or test"),
        ("a/train a/test b", "b for training, validation or test"),
        ("one/train/a one/test/a two/train/b", "of the class one or a"),
    ],
)
def test_folders_that_could_mean_two_things_are_asked_about(tmp_path, folders, message):
    save_pictures(tmp_path, *(f"{folder}/1.png" for folder in folders.split()))
    with pytest.raises(InputError, match=message):
        read_images(tmp_path)


@pytest.mark.parametrize("form", ["idx", "npz", "folders", "parquet", "lmdb"])
def test_every_file_that_is_not_used_is_counted(tmp_path, form):
    getattr(pictures, f"save_{form}")(tmp_path)
    save_pictures(tmp_path, "preview.png", "notes/a.heic")
    assert read_images(tmp_path)["train"].remarks() == ["2 other file(s) passed over, such as notes/a.heic"]


RAMP = np.arange(256).reshape(16, 16)


def read_deep(root, *images):
    (root / "scans").mkdir()
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(root / f"scans/{number}.tif")
    return read_images(root)["train"].arrays()["image"][..., 0]


@pytest.mark.parametrize(
    ("dtype", "step", "black"),
    [
        *((np.uint16, step, 0) for step in (1, 4, 16, 256, 257)),
        *((np.float32, step, 0) for step in (1 / 255, 1, 2**-16)),
        (np.int32, 2**12, 0),
        (np.float32, 1 / 128, -1),
    ],
)
def test_deep_images_keep_their_levels_and_the_darker_stays_darker(tmp_path, dtype, step, black):
    images = [RAMP, RAMP // 8]
    assert np.array_equal(read_deep(tmp_path, *((black + step * each).astype(dtype) for each in images)), images)


@pytest.mark.parametrize(
    ("odd", "message"),
    [(RAMP.astype(np.uint16), "all but blank"), (np.where(RAMP, RAMP, np.nan).astype(np.float32), "NaN")],
)
def test_a_deep_image_that_would_be_lost_is_refused(tmp_path, odd, message):
    with pytest.raises(InputError, match=rf"1\.tif .*{message}"):
        read_deep(tmp_path, (257 * RAMP).astype(np.uint16), odd)


def test_a_twelve_bit_image_that_the_sample_missed_is_refused(tmp_path):
    save_pictures(tmp_path, *(f"a/{number:03}.png" for number in range(101)))
    Image.fromarray((16 * RAMP).astype(np.uint16)).save(tmp_path / "a/001.png")
    with pytest.raises(InputError, match=r"001\.png has values from 0 to 4080, and the other images have 8 bits"):
        read_images(tmp_path)["train"][1]


def save_png(path, width, height, depth, rows):
    """An RGB file of a kind that Pillow cannot write."""
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, depth, 2), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def test_sixteen_bit_colours_are_read_if_they_fill_their_range_and_otherwise_refused(tmp_path):
    save_png(tmp_path / "a/1.png", 1, 1, 16, struct.pack(">x3H", 65535, 257, 0))
    save_png(tmp_path / "a/2.png", 1, 1, 16, struct.pack(">x3H", 4095, 257, 0))
    images = read_images(tmp_path)["train"]
    assert images[0]["image"].tolist() == [[[255, 1, 0]]]
    with pytest.raises(InputError, match=r"2\.png has 16-bit colours"):
        images[1]


@pytest.mark.parametrize(("mode", "ending"), [("P", "png"), ("P", "gif"), ("RGBA", "webp"), ("CMYK", "tif")])
def test_a_colour_is_the_same_in_every_mode(tmp_path, mode, ending):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (2, 1), (204, 51, 0)).convert(mode).save(tmp_path / f"a/1.{ending}", lossless=True)
    assert read_images(tmp_path)["train"][0]["image"].tolist() == [[[204, 51, 0]] * 2]


def test_a_file_of_several_pages_is_refused(tmp_path):
    (tmp_path / "a").mkdir()
    first, second = map(Image.fromarray, PIXELS[:2])
    first.save(tmp_path / "a/1.tif", save_all=True, append_images=[second])
    with pytest.raises(InputError, match=r"1\.tif has 2 pages"):
        read_images(tmp_path)["train"][0]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [2**14 + 1, 2**16])
def test_a_picture_past_the_limit_is_refused_by_its_header(tmp_path, side):
    save_png(tmp_path / "a/1.png", side, side, 8, b"")
    with pytest.raises(InputError, match=r"1\.png .*limit"):
        read_images(tmp_path)


@pytest.mark.parametrize(("rows", "message"), [(10, "holds more than the 7,840 bytes"), (2**31, "is over 2 GiB")])
def test_no_more_of_an_idx_file_is_unpacked_than_its_header_promises(tmp_path, rows, message):
    pictures.save_idx(tmp_path)
    header = gzip.compress(b"\0\0\x08\x03" + struct.pack(">III", rows, 28, 28))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(header + gzip.compress(bytes(2**20)) * 64)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_images(tmp_path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**24


def test_an_archive_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_FREELY_BYTES", 0)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((4, 512, 512), np.uint8), y=np.arange(4))
    with pytest.raises(InputError, match=r"a\.npz unpacks to over"):
        read_images(tmp_path)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, None], "Image 1 .* has no label"),
        ([0, -1], "Image 1 .* has the label -1"),
        ([0, 0.5], r"Image 1 .* has the label 0\.5"),
        ([0, 20240131], "Image 1 .* has the label 20240131"),
        (["cat", ""], "Image 1 .* has an empty label"),
        ([[0], [0, 1]], "one encoded image and one label"),
    ],
)
def test_a_label_that_is_no_class_is_refused(tmp_path, labels, message):
    pq.write_table(pa.table({"image": list(map(pictures.png, PIXELS[:2])), "label": labels}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=message):
        read_images(tmp_path)
