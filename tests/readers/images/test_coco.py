import json

import pytest
from PIL import Image
from shapes import save_coco

from rampup import InputError
from rampup.readers.images.coco import read_coco


def changed(folder, change):
    change(content := save_coco(folder, "all", range(3)))
    (folder / "all.json").write_text(json.dumps(content))
    return read_coco(folder, outlines=True)


def test_a_box_of_no_area_is_left_out_by_name_and_a_photo_with_no_box_stays(tmp_path):
    def change(content):
        content["annotations"][2]["bbox"][2] = 0
        content["annotations"][3]["bbox"] = [500, 0, 10, 10]
        content["annotations"][4]["bbox"] = [-5, 90, 15, 20]

    coco = changed(tmp_path, change)
    assert [len(photo.things) for photo in coco.photos["train"]] == [2, 0, 2]
    assert coco.photos["train"][2].things[0].box == (0, 90, 10, 96)
    assert coco.remarks == ["2 box(es) of no area left out of all.json, the first in 1.png"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["images"][1].update(file_name="gone.png"), r"all\.json names .*gone\.png"),
        (lambda content: content["annotations"][0].update(category_id=4), "annotation 1 has category 4"),
        (lambda content: content["annotations"][0].update(image_id=9), "annotation 1 is of image 9"),
        (lambda content: content["annotations"][0].pop("bbox"), r"all\.json: annotation 1: an entry has no 'bbox'"),
        (lambda content: content["annotations"][0].update(bbox=None), "annotation 1, of .* has the bbox null"),
        (lambda content: content["categories"].append({"id": 3, "name": "blue"}), "category 3 'blue', after 'red'"),
        (lambda content: [each.update(bbox=[0.5, 0.5, 0.2, 0.1]) for each in content["annotations"]], "fractions"),
        (lambda content: content["annotations"][0].pop("segmentation"), "annotation 1 has no segmentation"),
        (lambda content: content.pop("images"), "holds no COCO JSON"),
    ],
)
def test_a_fault_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        changed(tmp_path, change)


def test_an_id_may_be_a_whole_float(tmp_path):
    def as_floats(content):
        for each in content["annotations"]:
            each["image_id"] = float(each["image_id"])

    assert all(photo.things for photo in changed(tmp_path, as_floats).photos["train"])


@pytest.mark.parametrize("mode", ["L", "RGBA", "P", "CMYK"])
def test_any_picture_becomes_rgb_and_one_of_another_size_or_cut_short_is_named(tmp_path, mode):
    first, second, third = changed(tmp_path, lambda _: None).photos["train"]
    Image.new("RGB", (128, 96), "white").convert(mode).save(first.path, "TIFF")
    assert first.pixels().shape == (96, 128, 3)
    assert first.pixels().min() == 255
    Image.new(mode, (64, 48)).save(second.path, "TIFF")
    third.path.write_bytes(third.path.read_bytes()[:900])
    for photo, message in (
        (second, r"1\.png has a height and width of \(48, 64\)"),
        (third, r"2\.png cannot be decoded"),
    ):
        with pytest.raises(InputError, match=message):
            photo.pixels()


def test_cocos_own_layout_is_found(tmp_path):
    (tmp_path / "annotations").mkdir()
    for split, seeds in {"train2017": range(3), "val2017": range(3, 5)}.items():
        save_coco(tmp_path, split, seeds)
        (tmp_path / "images").rename(tmp_path / split)
        (tmp_path / f"{split}.json").rename(tmp_path / f"annotations/instances_{split}.json")
        (tmp_path / f"annotations/captions_{split}.json").write_text("{")
    coco = read_coco(tmp_path, outlines=False)
    assert {split: len(each) for split, each in coco.photos.items()} == {"train": 3, "valid": 2}
    assert coco.categories == {3: "red", 7: "green"}
