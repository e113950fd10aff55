"""From a field's own files to what a person wants back."""

import io

import nibabel
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from PIL import Image
from sounds import save_corpus

import rampup
from rampup import InputError
from rampup.readers.images.masks import read_masked
from rampup.workloads.segmentation.industrial import defect_scores
from rampup.workloads.segmentation.medical import nnunet
from rampup.workloads.segmentation.planning import plan_space
from rampup.workloads.speech.recognition import jasper

pytestmark = pytest.mark.usefixtures("shared_launcher")


@pytest.fixture
def predicted(train):
    def run(name, data, rows=None, **settings):
        result = train(f"={name}", data=data, **{"size": "tiny", "workers": 0, "eval_every": 999} | settings)
        return result, pq.read_table(rampup.predict(result.path, data=rows)["out"]).to_pydict()

    return run


@pytest.mark.slow
def test_a_transcript_is_scored_as_jiwer_does(predicted, tmp_path):
    import jiwer

    manifest = save_corpus(tmp_path / "data", ["ab c", "ba"] * 10)
    result, found = predicted("quartznet", manifest, epochs=30, devices=2, augment=False)
    truth = ["ab c" if int(file.rpartition("/")[2][:-4]) % 2 == 0 else "ba" for file in found["file"]]
    assert result["metrics"]["test"]["wer"] == jiwer.wer(truth, found["text"]) == 0


def test_a_transcript_longer_than_its_frames_is_named_or_counted(tmp_path):
    manifest = save_corpus(tmp_path)
    manifest.write_text(manifest.read_text().replace('"ab"', '"aaaaaa"'))
    with pytest.raises(InputError, match=r"0\.wav has 9 frames of 20 ms, and its transcript needs 11"):
        jasper(manifest, "tiny")
    assert "1 clip(s) dropped" in jasper(manifest, "tiny", skip_bad_rows=True).data_label


@pytest.mark.slow
def test_a_voice_writes_a_wav_file_for_each_line(train, tmp_path):
    settings = {"data": save_corpus(tmp_path / "data"), "size": "tiny", "workers": 0, "max_steps": 1}
    (tmp_path / "lines.txt").write_text("A cab.\n\nBac\n")
    voice, vocoder = train("=fastpitch", **settings).path, train("=waveglow", **settings).path
    done = rampup.predict(voice, data=tmp_path / "lines.txt", out=tmp_path / "spoken.csv", vocoder=vocoder)
    table = pd.read_csv(done["out"])
    assert table["sound"].tolist() == ["spoken-files/line-1.wav", "spoken-files/line-3.wav"]
    assert soundfile.info(tmp_path / table["sound"][0]).duration == pytest.approx(table["seconds"][0])


def test_a_forecast_has_its_times_and_sorted_quantiles(predicted, tmp_path):
    hours = pd.date_range("2024-01-01", periods=60, freq="h")
    pd.DataFrame({"time": hours, "a": np.arange(60) % 4, "b": 100.0}).to_csv(tmp_path / "x.csv", index=False)
    result, found = predicted("tft", tmp_path / "x.csv", history=8, horizon=2, season=4, max_steps=2)
    assert found["series"] == ["a", "b"]
    assert found["times"][0] == ["2024-01-03T12:00:00", "2024-01-03T13:00:00"]
    assert (np.diff([found[name] for name in ("q10", "q50", "q90")], axis=0) >= 0).all()
    assert result["metrics"]["test"]["seasonal_naive_q_risk_50"] == 0


def test_a_few_tagged_sentences_are_fitted_and_spans_count_characters(predicted, tmp_path):
    (data := tmp_path / "data").mkdir()
    for split in ("train", "valid"):
        (data / f"{split}.conll").write_text("Ada B-PER\nLovelace I-PER\nsaw O\nParis B-LOC\n. O\n\nIt O\nrains O\n")
    (tmp_path / "new.txt").write_text("Ada  Lovelace saw Paris.\n\n")
    result, found = predicted("bert-tagger", data, tmp_path / "new.txt", epochs=40)
    assert result["metrics"]["valid"]["f1"] == 1
    assert found["entities"] == [
        [
            {"text": "Ada  Lovelace", "kind": "PER", "start": 0, "end": 13},
            {"text": "Paris", "kind": "LOC", "start": 18, "end": 23},
        ],
        [],
    ]


def save_volumes(root):
    """The last has other axes, directions and spacing than the rest."""
    for number in range(4):
        affine = np.eye(4) if number < 3 else np.array([[0, 0, -2, 9], [0.5, 0, 0, 3], [0, -1, 0, 4], [0, 0, 0, 1]])
        mask = np.zeros((16, 12, 10), np.uint8)
        mask[2:10, 1:5, 4:9] = 7
        for folder, array in {"imagesTr": mask.astype(np.float32), "labelsTr": mask}.items():
            (root / folder).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, affine), root / folder / f"{number}.nii.gz")


def test_a_mask_comes_back_in_its_images_own_space(tmp_path):
    save_volumes(tmp_path)
    found = read_masked(tmp_path)
    space, _ = plan_space(tmp_path, found, found.pairs["train"])
    image_path, mask_path = found.pairs["train"][3]
    image = space.image(image_path)
    assert image.shape == (1, 20, 8, 12)
    file = space.mask_file(torch.cat([(image.max() + image.min()) / 2 - image, 0 * image]), image_path)
    (tmp_path / file.name).write_bytes(file.content)
    written, wanted = nibabel.load(tmp_path / file.name), nibabel.load(mask_path)
    assert np.array_equal(written.affine, wanted.affine)
    assert np.array_equal(written.dataobj, wanted.dataobj)


def test_a_mask_of_another_shape_is_named(tmp_path):
    save_volumes(tmp_path)
    nibabel.save(nibabel.Nifti1Image(np.ones((16, 12, 9), np.uint8), np.eye(4)), tmp_path / "labelsTr/1.nii.gz")
    with pytest.raises(InputError, match=r"labelsTr/1\.nii\.gz is \(16, 12, 9\)"):
        nnunet(tmp_path, "tiny")


def test_an_image_without_a_mask_has_no_defect(predicted, tmp_path):
    (data := tmp_path / "Train").joinpath("Label").mkdir(parents=True)
    for number in range(10):
        Image.new("L", (40, 24), number).save(data / f"{number}.PNG")
    Image.fromarray(255 * np.eye(24, 40, dtype=np.uint8)).save(data / "Label/3_label.PNG")
    result, found = predicted("unet-industrial", data, patch_size=16, max_steps=1)
    assert "9 image(s) without a mask" in result["data_label"]
    assert Image.open(io.BytesIO((result.path / found["mask"][0]).read_bytes())).size == (40, 24)


def test_found_defects_and_false_alarms_count_images():
    none, left, right = torch.tensor([[[0, 0]], [[1, 0]], [[0, 1]]]).bool()
    scores = defect_scores([left, right, left, none, none], [left, left, none, none, none])
    assert [[int(part.sum()) for part in scores[name]] for name in ("found_defects", "false_alarms")] == [
        [1, 2],
        [1, 3],
    ]
