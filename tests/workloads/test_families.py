"""Each family trains on files on two ranks, and the reference library scores what one rank then predicts."""

import io
import json

import numpy as np
import pictures
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapes
import torch
from marks import slow
from PIL import Image

import rampup
from rampup.loader.ragged import Ragged
from rampup.workloads.recommendation.autoencoder import ranking_metrics

pytestmark = pytest.mark.usefixtures("shared_launcher")


@pytest.fixture
def scored(train):
    def run(name, data, rows=None, **settings):
        result = train(f"={name}", data=data, size="tiny", devices=2, **{"workers": 0, "eval_every": 999} | settings)
        return result, pq.read_table(rampup.predict(result.path, data=rows)["out"]).to_pydict()

    return run


def test_accuracies_agree_with_scikit_learn_whatever_is_in_the_class_folders(scored, tmp_path):
    from sklearn.metrics import accuracy_score

    pictures.save_folders(data := tmp_path / "data")
    first, second, *_ = sorted(data.glob("train/a/[!.]*"))
    Image.open(first).convert("RGBA").save(first, "png")
    Image.open(second).convert("RGB").save(second, "png")
    for name in ("notes.txt", "Thumbs.db", "._1.png"):
        (first.parent / name).write_text("stray")
    result, found = scored("resnet50", data, data / "test", epochs=2, workers=1)
    truth = [file.split("/")[-2] for file in found["file"]]
    assert result["metrics"]["test"] == {"top1": accuracy_score(truth, found["class"]), "top5": 1}
    assert sum(result["rows"].values()) == 110
    assert "2 other file(s) passed over" in result["data_label"]

    second.write_bytes(second.read_bytes()[:70])
    with pytest.raises(rampup.InputError, match=rf"^{second} cannot be decoded"):
        rampup.predict(result.path, data=first.parent, out=tmp_path / "more.csv", same_code=True)


@pytest.mark.slow
def test_box_and_mask_map_agree_with_pycocotools(scored, tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    data = tmp_path / "data"
    content = shapes.save_coco(data, "train", range(16))
    (data / "train.json").write_text(json.dumps(content | {"annotations": content["annotations"][2:]}))
    for split, seeds in {"val": range(16, 17), "test": range(17, 20)}.items():
        shapes.save_coco(data, split, seeds)
    result, found = scored("mask-rcnn", data, epochs=10, batch_size=4, lr=0.004)
    truth = COCO(data / "test.json")
    for name, kind in {"map": "bbox", "mask_map": "segm"}.items():
        rows = zip(range(17, 20), found["detections"], strict=True)
        entries = [each | {"image_id": number} for number, detections in rows for each in detections]
        evaluation = COCOeval(truth, truth.loadRes(entries), kind)
        for stage in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            stage()
        assert evaluation.stats[0] > 0.02
        assert [result["metrics"]["test"][name + level] for level in ("", "50")] == pytest.approx(evaluation.stats[:2])


@pytest.mark.parametrize("name", ["ssd", "efficientdet"])
def test_a_photo_with_no_box_is_trained_on_as_background(tmp_path, name):
    from rampup.workloads import detection

    content = shapes.save_coco(tmp_path, "train", range(2))
    (tmp_path / "train.json").write_text(json.dumps(content | {"annotations": content["annotations"][2:]}))
    shapes.save_coco(tmp_path, "val", [2])
    workload = getattr(detection, name)(tmp_path, "tiny")
    totals, weights = workload.loss(workload.model(), workload.collate([workload.train[0]] * 2))
    assert 0 < totals.sum() < np.inf
    assert weights.tolist() == [1, 1]


def test_dice_agrees_with_scikit_learn(scored, tmp_path):
    from sklearn.metrics import f1_score

    for split, seeds in {"train": range(4), "test": range(4, 7)}.items():
        shapes.save_masks(tmp_path / "data" / split, seeds)
    result, found = scored("unet", tmp_path / "data", max_steps=12, epochs=0.4, lr=0.02, patch_size=32)
    scores = []
    for seed, mask in zip(range(4, 7), found["mask"], strict=True):
        truth, own = (
            np.ravel(Image.open(each)) for each in (tmp_path / f"data/test/masks/{seed}_mask.png", io.BytesIO(mask))
        )
        scores.append(f1_score(truth, own, labels=np.unique(truth)[1:], average="macro"))
    assert result["metrics"]["test"]["dice"] == pytest.approx(np.mean(scores)) != 0


def sentences(count, seed):
    return [" ".join(each) for each in np.random.default_rng(seed).choice(["cats", "dogs", "run"], (count, 5))]


@pytest.mark.parametrize("name", ["transformer", slow("bart")])
def test_bleu_and_rouge_agree_with_their_libraries(scored, tmp_path, name):
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import corpus_bleu

    (data := tmp_path / "data").mkdir()
    for split, lines in {"train": sentences(300, 0), "test": (wanted := sentences(7, 1))}.items():
        for side in ("source", "target"):
            (data / f"{split}.{side}").write_text("\n".join(lines))
    result, found = scored(name, data, data / "test.source", epochs=3, max_target_length=10)
    rouge = np.mean(
        [
            RougeScorer(["rougeL"], True).score(*pair)["rougeL"].fmeasure
            for pair in zip(wanted, found["text"], strict=True)
        ]
    )
    expected = corpus_bleu(found["text"], [wanted]).score if name == "transformer" else rouge
    assert result["metrics"]["test"][result["quality_measure"]] == pytest.approx(expected) != 0


def test_berts_loss_is_hugging_faces_and_it_fills_in_blanks(scored, tmp_path):
    from rampup.workloads.language.masked import bert

    (text := tmp_path / "a.txt").write_text("\n".join(sentences(400, 0)))
    (blanks := tmp_path / "blanks.txt").write_text("cats [MASK] run\n\ndogs")
    result, found = scored("bert", text, blanks, epochs=8)
    assert found["text"][1:] == ["", "dogs"]
    assert found["fillers"][0][0] in ("cats", "dogs", "run")

    (model := (workload := bert(text, "tiny")).model().eval()).load_state_dict(result.weights)
    (batch,) = rampup.Loader(workload.test, 999, shuffle=False, transform=workload.transform, to="torch")
    labels = torch.full_like(batch.input_ids, -100).put(batch.asked, batch.answers)
    theirs = model(batch.input_ids, batch.attention_mask, labels=labels).loss.exp().item()
    assert result["metrics"]["test"]["perplexity"] == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("name", ["dlrm", "wide-and-deep"])
def test_auc_agrees_with_scikit_learn(scored, tmp_path, name):
    from sklearn.metrics import roc_auc_score

    (data := tmp_path / "data").mkdir()
    for seed, split in enumerate(("train", "test")):
        shop, price, noise = np.random.default_rng(seed).integers(8, size=(3, 1001))
        table = {"shop": shop, "price": price / 2, "click": (clicks := 4 * (shop % 2) + price + noise > 9)}
        pq.write_table(pa.table(table), data / f"{split}.parquet")
    pq.write_table(pa.table(table).drop_columns("click"), tmp_path / "new.parquet")
    result, found = scored(name, data, tmp_path / "new.parquet", epochs=10, lr=0.02)
    assert result["metrics"]["test"]["auc"] == pytest.approx(roc_auc_score(clicks, found["probability"]), abs=1e-4)
    assert result["metrics"]["test"]["auc"] > 0.8


def test_the_autoencoders_ndcg_agrees_with_scikit_learn():
    from sklearn.metrics import ndcg_score

    scores, order = torch.rand(2, 1, 150, generator=torch.Generator().manual_seed(0))
    seen, held = (Ragged(each, torch.tensor([0, len(each)])) for each in order[0].argsort()[:60].split([30, 30]))
    found = {name: value.item() for name, (value, _) in ranking_metrics(scores, seen, held).items()}
    unseen, relevant = ~np.isin(np.arange(150), seen.values), np.isin(np.arange(150), held.values)
    assert found["ndcg@100"] == pytest.approx(ndcg_score([relevant[unseen]], scores[:, unseen], k=100))
    assert found["recall@20"] == relevant[unseen][scores[0, unseen].topk(20).indices].mean()
