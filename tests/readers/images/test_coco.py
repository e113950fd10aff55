import gzip
import json

import numpy as np
import pytest
from pictures import TURNS, save_turned
from PIL import Image
from shapes import save_coco

from rampup import InputError
from rampup.readers import limits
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
    assert coco.remarks == [
        "2 box(es) of no area left out of all.json, the first in 1.png",
        "1 box(es) cut to the image in all.json, the first in 2.png",
    ]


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


DOOR = np.zeros((96, 48), np.uint8)
DOOR[56:88, 4:20] = 255


def box_of(pixels):
    rows, columns = pixels.nonzero()
    return [int(each) for each in (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)]


def save_doors(folder, turns, drawn_on, listed, outline=None):
    """`drawn_on` and `listed` give, for a turn, the pixels that were annotated and those whose size is stated."""
    content = {"images": [], "annotations": [], "categories": [{"id": 1}]}
    for turn in turns:
        save_turned(DOOR, folder / f"{turn}.png", turn)
        height, width = listed(turn).shape
        content["images"].append({"id": turn, "file_name": f"{turn}.png", "height": height, "width": width})
        thing = {"bbox": box_of(drawn_on(turn)), "segmentation": outline}
        content["annotations"].append({"image_id": turn, "category_id": 1, **thing})
    (folder / "doors.json").write_text(json.dumps(content))


def upright(turn):
    return DOOR


def stored(turn):
    return TURNS[turn](DOOR)


@pytest.mark.parametrize(("drawn_on", "listed"), [(upright, upright), (upright, stored), (stored, stored)])
def test_a_box_lies_on_its_thing_under_every_exif_turn(tmp_path, drawn_on, listed):
    save_doors(tmp_path, TURNS, drawn_on, listed)
    for photo in read_coco(tmp_path, outlines=False).photos["train"]:
        left, top, width, height = box_of(photo.pixels()[..., 0])
        assert photo.things[0].box == (left, top, left + width, top + height)


def test_boxes_that_contradict_an_upright_size_are_refused(tmp_path):
    save_doors(tmp_path, TURNS, stored, upright)
    with pytest.raises(InputError, match=r"5\.png is listed with its size as its EXIF tag turns it"):
        read_coco(tmp_path, outlines=False)


def test_a_turn_that_nothing_settles_is_asked_about_unless_a_masks_size_does(tmp_path):
    save_doors(tmp_path, [8], stored, stored, {"size": [48, 96], "counts": [48 * 96]})
    assert read_coco(tmp_path, outlines=True).photos["train"][0].pixels().shape == (48, 96, 3)
    with pytest.raises(InputError, match=r"8\.png is listed with its size as stored"):
        read_coco(tmp_path, outlines=False)


def test_photos_that_were_annotated_both_ways_leave_a_half_turn_in_doubt(tmp_path):
    save_doors(tmp_path, [3, 5, 6], lambda turn: stored(turn) if turn == 5 else DOOR, stored)
    with pytest.raises(InputError, match=r"Was .*3\.png annotated as its EXIF tag turns it, like 6\.png"):
        read_coco(tmp_path, outlines=False)


def test_the_folders_of_one_files_images_are_its_splits_and_an_unlisted_image_is_counted(tmp_path):
    content = save_coco(tmp_path, "all", range(3))
    for image, split in zip(content["images"], ("train", "train", "test"), strict=True):
        (tmp_path / split).mkdir(exist_ok=True)
        (tmp_path / "images" / image["file_name"]).rename(tmp_path / split / image["file_name"])
        image["file_name"] = f"{split}/{image['file_name']}"
    (tmp_path / "all.json").write_text(json.dumps(content))
    (tmp_path / "train/9.png").touch()
    coco = read_coco(tmp_path, outlines=False)
    assert {split: len(each) for split, each in coco.photos.items()} == {"train": 2, "test": 1}
    assert coco.remarks == ["1 other file(s) passed over, such as train/9.png"]


def test_a_splits_folder_decides_over_the_name_of_its_annotations(tmp_path):
    save_coco(tmp_path / "test", "train", range(2))
    assert list(read_coco(tmp_path, outlines=False).photos) == ["test"]


def test_packed_annotations_are_read_up_to_the_limit(tmp_path, monkeypatch):
    content = json.dumps(save_coco(tmp_path, "all", range(3))).encode()
    (tmp_path / "all.json").rename(tmp_path / "all.json.gz").write_bytes(gzip.compress(content))
    assert len(read_coco(tmp_path, outlines=False).photos["train"]) == 3
    monkeypatch.setattr(limits, "IN_MEMORY_BYTES", len(content) - 1)
    with pytest.raises(InputError, match=r"all\.json\.gz is over"):
        read_coco(tmp_path, outlines=False)
