import nibabel
import numpy as np
import pytest
from PIL import Image
from shapes import save_masks

from rampup import InputError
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
