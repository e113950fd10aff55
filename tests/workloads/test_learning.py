"""One model of each family learns from real data, at its tiny size. `make test-slow` prints the scores."""

import shutil
from importlib.metadata import entry_points

import numpy as np
import pytest
import torch
from PIL import Image
from sounds import spoken_digits

import rampup
from rampup.readers.sound.files import clip_of
from rampup.workloads.speech import mels

pytestmark = pytest.mark.slow


@pytest.fixture
def learnt(train):
    """The test scores of the trained model, and its quality measure before any training."""

    def run(name, data, **settings):
        settings = {"data": data, "size": "tiny", "workers": 0, "eval_every": 999} | settings
        untrained = train(f"={name}", **settings | {"max_steps": 1, "lr": 1e-12})["metrics"]["test"]
        result = train(f"={name}", **settings)
        scores, quality = result["metrics"]["test"], result["quality_measure"]
        print(f"\n{name} on {result['data_label']}, {result['seconds']:.0f} s")
        print(f"{quality}: {scores[quality]:.3f}, untrained {untrained[quality]:.3f}")
        return scores, untrained[quality]

    return run


def trivial(what, score):
    print(f"{what}: {score:.3f}")
    return score


def test_a_classifier_learns_digits_from_class_folders(learnt, real_data, tmp_path):
    digits = rampup.read_images(real_data / "mnist")
    for split, count in {"train": 20_000, "test": 10_000}.items():
        for number in range(count):
            row = digits[split][number]
            (folder := tmp_path / "digits" / split / str(row["label"])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(row["image"][..., 0]).save(folder / f"{number}.png")
    scores, untrained = learnt("resnet50", tmp_path / "digits", augment=False, epochs=2, batch_size=64)
    commonest = trivial("the commonest class", np.bincount(digits["test"].labels).max() / 10_000)
    assert scores["top1"] > 0.95 > 5 * max(untrained, commonest)


def test_a_detector_learns_blood_cells(learnt, real_data):
    from rampup.workloads.detection import scoring, ssd

    scores, untrained = learnt("ssd", real_data / "bccd", epochs=10)
    workload = ssd(real_data / "bccd", "tiny")
    truth = [scoring._truth(row["frame"]) for row in map(workload.test.__getitem__, range(len(workload.test)))]
    guess = [box | {"score": 1} for box in scoring._truth(workload.train[0]["frame"])]
    same = trivial("one training photo's boxes", scoring.average_precision("bbox", "map", truth, [guess] * len(truth)))
    assert scores["map"] > 0.3 > 10 * max(untrained, same)


def test_a_unet_learns_membranes(learnt, real_data):
    from rampup.workloads.segmentation.patches import dice
    from rampup.workloads.segmentation.plain import unet

    scores, untrained = learnt("unet", real_data / "membranes")
    truth = unet(real_data / "membranes", "tiny").test[0]["mask"]
    everywhere = trivial("foreground everywhere", float(dice(2, torch.ones_like(truth), truth)))
    assert 1 - scores["dice"] < 0.7 * (1 - max(untrained, everywhere))


def test_a_transformer_learns_german(learnt, real_data):
    from sacrebleu import corpus_bleu

    from rampup.readers.texts import read_pairs

    scores, untrained = learnt("transformer", real_data / "multi30k", epochs=2)
    pairs = read_pairs(real_data / "multi30k", None, None)
    copied = trivial("the source, copied", corpus_bleu(pairs.sources["test"], [pairs.targets["test"]]).score)
    assert scores["bleu"] > 10 > 10 * max(untrained, copied)


def test_bert_learns_shakespeare(learnt, real_data):
    from rampup.workloads.language.masked import bert

    scores, untrained = learnt("bert", real_data / "tinyshakespeare")
    workload = bert(real_data / "tinyshakespeare", "tiny")
    seen, asked = (ids[ids > 4] for ids in (workload.train["tokens"].values, workload.test["tokens"].values))
    counts = np.bincount(seen, minlength=asked.max() + 1) + 1
    unigram = trivial("the tokens' frequencies", np.exp(-np.log(counts[asked] / counts.sum()).mean()))
    assert scores["perplexity"] < 0.6 * min(untrained, unigram)


def test_an_autoencoder_learns_film_tastes(learnt, real_data):
    scores, untrained = learnt("vae-cf", real_data / "ml-1m.zip")
    assert scores["recall@20"] > 1.5 * max(untrained, trivial("popularity", scores["popularity_recall@20"]))


@pytest.mark.parametrize("name", ["jasper", "quartznet"])
def test_a_recogniser_learns_spoken_digits(learnt, real_data, tmp_path, name):
    scores, _ = learnt(name, spoken_digits(real_data, tmp_path), epochs=10)
    assert scores["wer"] < 0.5 * trivial("always the same digit", 0.9)


def test_a_forecaster_beats_the_seasonal_naive_forecast(learnt, real_data):
    scores, _ = learnt("tft", real_data / "m4-hourly", history=48, windows=65_536, epochs=2)
    print(f"q_risk_50: {scores['q_risk_50']:.4f}")
    assert scores["q_risk_50"] < trivial("the day before", scores["seasonal_naive_q_risk_50"])


def test_positions_say_more_of_an_energy_than_atom_counts(learnt, real_data):
    scores, _ = learnt("se3-transformer", real_data / "qm7")
    assert scores["mae"] < 0.6 * trivial("a linear fit on atom counts", scores["atom_counts_mae"])


def test_transformer_xl_beats_a_count_of_word_pairs(learnt, real_data):
    from rampup.workloads.language.long_text import transformer_xl

    scores, _ = learnt("transformer-xl", real_data / "tinyshakespeare")
    workload = transformer_xl(real_data / "tinyshakespeare", "tiny")
    seen, asked = (
        np.concatenate([np.column_stack([row[:-1], row[1:]]) for row in each["words"]])
        for each in (workload.train, workload.test)
    )
    np.add.at(counts := np.zeros((2000, 2000)), tuple(seen.T), 1)
    # Kneser-Ney, with the usual discount
    spare, after_how_many = 0.75 * (counts > 0).sum(1, keepdims=True), (counts > 0).sum(0)
    chances = ((counts - 0.75).clip(0) + spare * after_how_many / after_how_many.sum()) / counts.sum(1, keepdims=True)
    assert scores["perplexity"] < trivial("word pairs", np.exp(-np.log(chances[tuple(asked.T)]).mean()))


def test_gnmt_learns_german(learnt, real_data):
    scores, untrained = learnt("gnmt", real_data / "multi30k", epochs=2, beams=1, lr=0.006, group_by_length=True)
    assert scores["bleu"] > 5 > 5 * untrained


def test_electra_spots_more_than_the_share_of_replaced_tokens_tells(learnt, real_data):
    scores, _ = learnt("electra", real_data / "tinyshakespeare", epochs=3)
    share = scores["replaced_share"]
    print(f"discriminator_loss: {scores['discriminator_loss']:.3f}")
    assert scores["discriminator_loss"] < trivial(
        "the share alone", -share * np.log(share) - (1 - share) * np.log1p(-share)
    )


@pytest.mark.parametrize(
    ("name", "data"), [("nnunet", "hippocampus"), ("vnet", "hippocampus"), ("unet-industrial", "membranes")]
)
def test_a_segmenter_beats_foreground_everywhere(learnt, real_data, name, data):
    from rampup.workloads.segmentation.patches import dice

    scores, _ = learnt(name, real_data / data)
    test = entry_points(group="rampup.workloads")[name].load()(real_data / data, "tiny").test
    masks = [test[number]["mask"] for number in range(len(test))]
    everywhere = trivial("foreground everywhere", np.mean([dice(3, torch.ones_like(mask), mask) for mask in masks]))
    assert 1 - scores["dice"] < 0.7 * (1 - everywhere)


@pytest.mark.parametrize(
    ("name", "epochs"), [("fastpitch", 150), ("fastspeech", 500), ("tacotron2", 300), ("waveglow", 150)]
)
def test_a_voice_fits_a_few_clips(train, real_data, tmp_path, name, epochs):
    """There are too few to learn to speak from, so the same two are trained on and scored."""
    lines = [
        line
        for line in (real_data / "ljspeech/metadata.csv").read_text().splitlines()
        if line[:10] in ("LJ001-0002", "LJ001-0008")
    ]
    for split in ("train", "valid"):
        (folder := tmp_path / "clips" / split).mkdir(parents=True)
        (folder / "metadata.csv").write_text("\n".join(lines))
        for line in lines:
            shutil.copy(real_data / f"ljspeech/wavs/{line[:10]}.wav", folder)
    result = train(
        f"={name}", data=tmp_path / "clips", size="tiny", workers=0, epochs=epochs, eval_every=999, resident=True
    )
    (measure, score), *_ = result["metrics"]["valid"].items()
    clips = [clip_of(path).read(mels.RATE) for path in folder.glob("*.wav")]
    print(f"\n{name}: {measure} {score:.3f}")
    if name == "waveglow":
        assert score > trivial("noise of the same loudness", -np.log(np.concatenate(clips).std()) - 1.419) + 0.5
    else:
        frames = torch.cat([mels.log_mel(torch.from_numpy(each)) for each in clips], dim=1)
        assert score < 0.5 * trivial("the mean frame", float(frames.var(1).mean()))
