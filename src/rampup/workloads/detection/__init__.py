"""Object detectors on COCO JSON. Each model's library is imported only when it is asked for."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count, Fraction
from rampup.workload import Workload
from rampup.workloads import pictures
from rampup.workloads.catalogue import Size, synthetic_rows

ResNet = Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]

_TINY = Recipe(optimizer="adamw", lr=0.003, weight_decay=0.05, batch_size=8, epochs=40, clip_norm=10)


def ssd(
    data: Path | None = None,
    size: Size = "published",
    backbone: ResNet = "resnet50",
    pretrained: bool = False,
    rows: Count | None = None,
) -> Workload:
    """SSD300 on a ResNet, as NVIDIA benchmarks it."""
    from rampup.workloads.detection.single_shot import detector

    recipe = Recipe(optimizer="sgd", lr=0.0013, momentum=0.9, weight_decay=5e-4, batch_size=16, epochs=65)
    return _workload(detector(backbone, size == "tiny", pretrained), data, size, pretrained, rows, recipe)


def efficientdet(
    data: Path | None = None,
    size: Size = "published",
    scale: Annotated[int, Field(ge=0, le=5)] = 0,
    label_smoothing: Fraction = 0,
    pretrained: bool = False,
    rows: Count | None = None,
) -> Workload:
    """EfficientDet, by default D0."""
    from rampup.workloads.detection.efficient import detector

    recipe = Recipe(optimizer="sgd", lr=0.01, momentum=0.9, weight_decay=4e-5, batch_size=8, epochs=300, clip_norm=10)
    return _workload(detector(scale, label_smoothing, size == "tiny", pretrained), data, size, pretrained, rows, recipe)


def mask_rcnn(
    data: Path | None = None,
    size: Size = "published",
    backbone: ResNet = "resnet50",
    pretrained: bool = False,
    image_size: Annotated[int, Field(ge=64, multiple_of=32)] | None = None,
    rows: Count | None = None,
) -> Workload:
    """Mask R-CNN with a feature pyramid, for boxes and masks."""
    from rampup.workloads.detection.two_stage import detector

    recipe = Recipe(optimizer="sgd", lr=0.0025, momentum=0.9, weight_decay=1e-4, batch_size=2, epochs=26, clip_norm=35)
    return _workload(detector(backbone, image_size, size == "tiny", pretrained), data, size, pretrained, rows, recipe)


def _workload(
    detector: Any, data: Path | None, size: Size, pretrained: bool, rows: int | None, recipe: Recipe
) -> Workload:
    from rampup.workloads.detection import photos, scoring

    if pretrained and size == "tiny":
        raise InputError("There are no pretrained weights for size=tiny. Leave one of the two out.")
    recipe = (_TINY if size == "tiny" else recipe).replace(warmup=0.05, decay="cosine", workers=pictures.WORKERS)
    count = synthetic_rows(data, rows, size, recipe)
    coco, members = photos.real(data, detector, recipe) if data else photos.synthetic(detector, count, recipe)
    categories, levels = coco.categories, coco.levels
    resize = "stretched to a square" if detector.stretches else "the longer side to side, padded below and right"
    classes = json.dumps([{"id": number, "name": name} for number, name in categories.items()])
    return Workload(
        model=lambda: detector.build(len(categories)).to(memory_format=torch.channels_last),
        collate=photos.collate,
        loss=detector.loss,
        metrics=lambda model, batch: scoring.metrics(detector, model, batch, ("map",)),
        final_metrics=lambda model, batch: scoring.metrics(detector, model, batch, ("map50", "map75")),
        predict=lambda model, batch: scoring.predictions(detector, categories, model, batch),
        open_rows=lambda path: path and photos.unlabelled(path, detector, levels),
        export_files=lambda: pictures.preprocessing_file(resize, detector.side, levels) | {"classes.json": classes},
        **members,
    )
