"""Every standard model. The slow tests take the published sizes."""

import math
from importlib.metadata import entry_points

import pytest
import torch

import rampup

# The parameters with ImageNet's or COCO's classes, to as many digits as their source gives.
PUBLISHED = {
    "resnet50": "25.557032",  # torchvision
    "resnext101-32x4d": "44.18",  # timm's results
    "se-resnext101-32x4d": "48.96",
    "efficientnet-b0": "5.288548",  # torchvision
    "efficientnet-b4": "19.341616",
    "timm": "11.689512",  # ResNet-18, in torchvision
    "ssd": "22.9",  # NVIDIA
    "efficientdet": "3.9",  # Tan et al. 2020
    "mask-rcnn": "44",  # torchvision's 44.4 are without the 0.05 of batch norm, which it freezes.
    "unet": "31.0",  # from the layers of Ronneberger et al. 2015
    "unet dims=3": "31.2",  # MLPerf
    "bert": "110",  # Devlin et al. 2019
    "bart": "406",  # Hugging Face
    "transformer": "214",  # Vaswani et al. 2017 give 213, with "about" 37,000 tokens.
    "dlrm": "541",  # Naumov et al. 2019 give "about 540".
    "wide-and-deep": "185",  # Cheng et al. 2016 give the layers only. This is theirs over a million ids a category.
    "vae-cf": "24.511308",  # from the layers of Liang et al. 2018
    "efficientnet-widese-b0": "8.42",  # These are NVIDIA's, but where docs/models.md says why they differ.
    "efficientnet-widese-b4": "34.93",
    "jasper": "332.6",
    "quartznet": "18.9",
    "fastpitch": "46.3",
    "fastspeech": "51.2",
    "tacotron2": "28.19",
    "waveglow": "268",
    "waveglow channels=256": "87.9",
    "tft": "2.26",
    "se3-transformer": "9",
    "transformer-xl": "192",
    "gnmt": "160.7",
    "electra": "119",
    "bert-tagger": "109",
    "nnunet": "31",
    "vnet": "45.6",
    "unet-industrial": "1.85",
}
# The others wait for `make test-slow`. test_families.py trains several of them on two ranks.
QUICK = ("efficientnet-b0", "ssd", "bert", "dlrm", "vae-cf")
UNEXPORTABLE = {"mask-rcnn": "do not have one entry for each row", "tacotron2": "until it decides to stop"}
SHORT = {"jasper": {"max_seconds": 2}, "quartznet": {"max_seconds": 2}}  # of the published size's synthetic rows
ONE_ROW = ("unet dims=3", "bart", "nnunet", "vnet")

EACH = pytest.mark.parametrize("case", PUBLISHED)


def named(case):
    name, *options = case.split()
    return name, {key: int(value) for key, value in (each.split("=") for each in options)}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in QUICK else pytest.mark.slow) for case in PUBLISHED]
)
def test_the_tiny_size_trains_on_two_ranks_and_synthetic_rows_give_no_score(train, case):
    name, options = named(case)
    result = train(f"={name}", size="tiny", devices=2, max_steps=2, **options)
    assert result["status"] == "completed"
    assert result["steps"] == 2
    assert result["skipped_steps"] == 0
    assert result["metrics"] == {}
    assert result["data_label"].startswith("synthetic")


@pytest.mark.slow
@EACH
def test_the_published_size_has_its_parameter_count(case):
    name, options = named(case)
    model = entry_points(group="rampup.workloads")[name].load()(rows=64, **options).model()
    count = sum(each.numel() for each in model.parameters() if each.requires_grad)
    print(f"{case}: {count:,} parameters")
    assert f"{count / 1e6:.{len(PUBLISHED[case].partition('.')[2])}f}" == PUBLISHED[case]


@pytest.mark.slow
@EACH
def test_the_published_size_takes_steps(train, case):
    name, options = named(case)
    result = train(f"={name}", max_steps=2, batch_size=1 if case in ONE_ROW else 2, **options | SHORT.get(case, {}))
    assert result["steps"] == 2
    assert result["skipped_steps"] == 0
    assert all(math.isfinite(event["loss"]) for event in result.events("train"))
    for path in result.path.rglob("*.safetensors"):
        path.unlink()


@pytest.mark.slow
@pytest.mark.usefixtures("shared_launcher")
@EACH
def test_the_tiny_size_trains_in_half_precision_predicts_and_is_exported(train, case):
    name, options = named(case)
    for precision in ("fp16", "bf16"):
        result = train(f"={name}", size="tiny", precision=precision, fused=True, rows=16, batch_size=8, **options)
        assert result["status"] == "completed"
    assert rampup.predict(result.path, devices=2)["rows"] == 16
    if case in UNEXPORTABLE:
        with pytest.raises(rampup.InputError, match=UNEXPORTABLE[case]):
            rampup.export(result.path)
    else:
        assert rampup.export(result.path)["differences"].keys() == {"torch", "onnx"}


@pytest.mark.slow
@pytest.mark.usefixtures("shared_launcher")
@pytest.mark.parametrize("name", ["ncf", "sessions", "mnist", "mnist-keras", "mnist-jax"])
def test_the_other_workloads_do_the_same(train, name):
    for precision in ("fp16", "bf16"):
        result = train(f"={name}", precision=precision, devices=2, max_steps=3, batch_size=16)
        assert result["status"] == "completed"
    assert rampup.predict(result.path, devices=2)["rows"] > 0
    assert name == "sessions" or rampup.export(result.path)["differences"]


def test_image_models_are_channels_last_and_decode_in_workers(tmp_path):
    import pictures

    from rampup.workloads.classification import resnet50
    from rampup.workloads.pictures import normalised

    pictures.save_folders(tmp_path)
    workload = resnet50(tmp_path, "tiny")
    inputs, weight = normalised(torch.stack([workload.train[0]["image"]] * 2)), workload.model().conv1.weight
    assert [each.is_contiguous(memory_format=torch.channels_last) for each in (inputs, weight)] == [True, True]
    assert workload.recipe.workers > 0


@pytest.mark.slow
@pytest.mark.usefixtures("shared_launcher")
@pytest.mark.parametrize("case", list(PUBLISHED)[17:])
def test_two_ranks_train_as_one_does(case, tmp_path):
    name, options = named(case)
    assert rampup.check(name, size="tiny", devices=2, out=tmp_path, quiet=True, **options)["status"] == "passed"
