"""One model of each family learns from real data, at its tiny size. `make test-slow` prints the scores."""

import numpy as np
import pytest
import torch
from PIL import Image

import rampup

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
    from rampup.workloads.segmentation import dice, unet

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
