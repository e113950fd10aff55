import itertools

import nibabel
import numpy as np
import pytest
from pictures import TURNS, save_turned
from PIL import Image
from shapes import save_masks

from rampup import InputError
from rampup.readers import limits
from rampup.readers.images.masks import read_masked


def test_a_mask_gives_the_same_classes_however_it_was_saved(tmp_path):
    save_masks(tmp_path, range(3))
    before = (found := read_masked(tmp_path)).pair(*found.pairs["train"][1])
    for kind, name in (("RGBA", "masks/1_mask.png"), ("RGBA", "images/1.png"), ("L", "images/2.png")):
        Image.open(tmp_path / name).convert(kind).save(tmp_path / name)
    (tmp_path / "masks/Thumbs.db").touch()
    found = read_masked(tmp_path)
    assert found.values.tolist() == [0, 100, 200]
    assert found.pair(*found.pairs["train"][2])[0].shape == (3, 96, 128)
    assert all(map(np.array_equal, before, found.pair(*found.pairs["train"][1])))


@pytest.mark.parametrize(("image", "mask"), [("img_{:04}", "img_{:04}_mask"), ("case{}_0000", "case{}")])
def test_splits_may_lie_below_images_and_masks(tmp_path, image, mask):
    for number, split in enumerate(("train", "train", "test")):
        for kind, name in {"images": image, "masks": mask}.items():
            (tmp_path / kind / split).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / kind / split / name.format(number % 2), np.eye(4))
    assert {split: len(pairs) for split, pairs in read_masked(tmp_path).pairs.items()} == {"train": 2, "test": 1}


def test_volumes_are_read_from_nifti_numpy_and_tiff(tmp_path):
    volume = np.arange(5 * 6 * 7, dtype=np.uint8).reshape(5, 6, 7)
    for name, array in {"imagesTr": volume, "labelsTr": volume // 100}.items():
        (folder := tmp_path / name).mkdir()
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), folder / "a.nii.gz")
        np.save(folder / "b.npy", array)
        first, *others = map(Image.fromarray, array)
        first.save(folder / "c.tif", save_all=True, append_images=others)
    found = read_masked(tmp_path)
    images, masks = zip(*(found.pair(*each) for each in found.pairs["train"]), strict=True)
    assert found.dims == 3
    assert [mask.tolist() for mask in masks] == [(volume // 100).tolist()] * 3
    assert np.allclose(images, (volume - volume.mean()) / volume.std(), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: (root / "masks/1_mask.png").unlink(), r"images/1\.png has no mask"),
        (lambda root: (root / "masks/1_mask.png").write_text("?"), r"1_mask\.png cannot be decoded"),
        (lambda root: Image.new("L", (9, 9)).save(root / "masks/0_mask.png"), r"0_mask\.png is \(9, 9\)"),
        (lambda root: Image.open(old := root / "masks/1_mask.png").save(old.rename(old.with_suffix(".jpg"))), "JPEG"),
        (lambda root: Image.linear_gradient("L").save(root / "masks/2_mask.png"), r"2_mask\.png, the masks have over"),
    ],
)
def test_a_fault_names_its_file(tmp_path, change, message):
    save_masks(tmp_path, range(3))
    change(tmp_path)
    with pytest.raises(InputError, match=message):
        (found := read_masked(tmp_path)).pair(*found.pairs["train"][0])


LABELS = np.random.default_rng(0).integers(4, size=(4, 5, 6), dtype=np.uint8)
AFFINE = np.array([[-0.7, 0.1, 0, 90], [0.1, 0.7, 0, -120], [0, 0, 3, 40], [0, 0, 0, 1]])


@pytest.fixture
def folders(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    return tmp_path / "images", tmp_path / "masks"


def read_against_scan(folders, mask):
    for folder, volume in zip(folders, (nibabel.Nifti1Image(LABELS, AFFINE), mask), strict=True):
        nibabel.save(volume, folder / "a.nii.gz")
    found = read_masked(folders[0].parent)
    return found.values[found.pair(*found.pairs["train"][0])[1]]


def test_a_mask_in_any_orientation_lies_on_its_image(folders):
    for axes, directions in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        mask = nibabel.Nifti1Image(LABELS, AFFINE).as_reoriented(np.transpose([axes, directions]))
        assert np.array_equal(read_against_scan(folders, mask), LABELS)


def test_a_mask_that_states_no_orientation_is_taken_as_it_is(folders):
    assert np.array_equal(read_against_scan(folders, nibabel.Nifti1Image(LABELS, None)), LABELS)


@pytest.mark.parametrize("affine", [np.eye(4), AFFINE @ np.diag([2, 1, 1, 1]), AFFINE + np.eye(4, k=3)])
def test_a_mask_on_another_grid_is_refused(folders, affine):
    with pytest.raises(InputError, match=r"masks/a\.nii\.gz is on another grid"):
        read_against_scan(folders, nibabel.Nifti1Image(LABELS, affine))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize("labels", [LABELS // 2, LABELS % 3, LABELS * 39])
def test_a_mask_that_nibabel_rescaled_keeps_its_classes(folders, labels, dtype):
    assert np.array_equal(read_against_scan(folders, nibabel.Nifti1Image(labels * 1.0, AFFINE, dtype=dtype)), labels)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_mask_of_probabilities_is_refused(folders, dtype):
    with pytest.raises(InputError, match="other things than whole numbers"):
        read_against_scan(folders, nibabel.Nifti1Image(LABELS / 3, AFFINE, dtype=dtype))


@pytest.mark.parametrize("drawn", ["upright", "as stored", "with a turn of its own"])
def test_a_mask_lies_on_its_photo_under_every_exif_turn(folders, drawn):
    images, masks = folders
    for turn, stored in TURNS.items():
        save_turned(LABELS[0], images / f"{turn}.png", turn)
        own_turn = 9 - turn if drawn == "with a turn of its own" else 1
        save_turned(stored(LABELS[0]) if drawn == "as stored" else LABELS[0], masks / f"{turn}.png", own_turn)
    found = read_masked(images.parent)
    for image, mask in (found.pair(*each) for each in found.pairs["train"]):
        assert np.allclose(image[0], (mask - mask.mean()) / mask.std(), atol=1e-5)


@pytest.mark.parametrize("other", ["P", "RGB"])
def test_masks_that_number_one_colour_differently_are_refused(folders, other):
    for name, palette in {"a.png": [0, 0, 0, 200, 0, 0], "b.png": [200, 0, 0, 0, 0, 0]}.items():
        Image.fromarray(LABELS[0]).save(folders[0] / name)
        (mask := Image.fromarray(LABELS[0] % 2)).putpalette(palette)
        mask.convert(other if name == "b.png" else "P").save(folders[1] / name)
    with pytest.raises(InputError, match=r"\.png numbers its colours otherwise"):
        read_masked(folders[0].parent)


def test_a_splits_folder_decides_and_every_other_file_is_counted_or_asked_about(tmp_path):
    save_masks(tmp_path / "set/train", range(2))
    save_masks(tmp_path / "set/test/train", [2])
    (tmp_path / "set/notes.txt").touch()
    found = read_masked(tmp_path)
    assert {split: len(pairs) for split, pairs in found.pairs.items()} == {"train": 2, "test": 1}
    assert found.remarks == ["1 other file(s) passed over, such as set/notes.txt"]
    save_masks(tmp_path / "set/extra", [3])
    with pytest.raises(InputError, match=r"extra/images/3\.png for training, validation or test"):
        read_masked(tmp_path)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.npy", "a.tif"])
def test_a_volume_past_the_limit_is_refused(folders, monkeypatch, name):
    first, *others = map(Image.fromarray, LABELS)
    save = {
        "a.nii.gz": nibabel.Nifti1Image(LABELS, AFFINE).to_filename,
        "a.npy": lambda path: np.save(path, LABELS),
        "a.tif": lambda path: first.save(path, save_all=True, append_images=others),
    }[name]
    for folder in folders:
        save(folder / name)
    monkeypatch.setattr(limits, "PIXELS", LABELS.size - 1)
    with pytest.raises(InputError, match=f"{name} has over 119 pixels"):
        read_masked(folders[0].parent)


def test_the_decathlons_hippocampus_masks_are_on_their_images_grids(real_data):
    assert read_masked(real_data / "hippocampus").values.tolist() == [0, 1, 2]
