"""Image classifiers from timm, on a folder for each class."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.images.decoding import Pixels, decode, find_pictures
from rampup.readers.images.images import Images
from rampup.readers.images.levels import Levels
from rampup.readers.images.reading import read_images
from rampup.readers.splits import sizes_text, with_held_out
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count, Fraction
from rampup.workload import Workload
from rampup.workloads import pictures
from rampup.workloads.catalogue import Batch, Decoded, Size, on_data, on_synthetic, synthetic_rows

_IMAGENET_CLASSES = 1000
_CROP_SHARE = 0.875  # ImageNet's usual 224 of 256
_TINY_SIDE = 32
_SGD = Recipe(optimizer="sgd", lr=0.032, momentum=0.875, weight_decay=3e-5, batch_size=32, epochs=90)
_ADAMW = Recipe(optimizer="adamw", lr=0.001, weight_decay=0.05, batch_size=32, epochs=90)
_NARROW = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32), "stem_width": 16}
_SMALL = {"model_name": "test_efficientnet"}


def _classifier(
    name: str, published_side: int | None, published: Recipe, tiny: dict[str, Any], about: str, **changes: Any
) -> Callable[..., Workload]:
    """The workload of timm's model `name`. For size=tiny, `tiny` adds to the `changes` for `create_model`."""

    def workload(
        data: Path | None = None,
        size: Size = "published",
        model: str = name,
        pretrained: bool = False,
        image_size: Count | None = None,
        label_smoothing: Fraction = 0.1,
        augment: bool = True,
        top_k: Count = 5,
        rows: Count | None = None,
    ) -> Workload:
        timm = require("timm")
        if not timm.is_model(model):
            near = ", ".join(timm.list_models(f"*{model[:5]}*")[:5]) or "resnet18, convnext_tiny"
            raise InputError(f"timm has no model {model!r}. timm.list_models() gives its names, such as {near}.")
        if pretrained and size == "tiny":
            raise InputError("There are no pretrained weights for size=tiny. Leave one of the two out.")
        if pretrained and changes:
            raise InputError("timm has no pretrained weights for this variant. Leave pretrained out.")
        usual = timm.get_pretrained_cfg(model) or timm.models.PretrainedCfg()
        full_side = published_side if model == name and published_side else usual.input_size[-1]
        side = image_size or (_TINY_SIDE if size == "tiny" else full_side)
        arguments: dict[str, Any] = {"model_name": model, "pretrained": pretrained, **changes}
        if usual.fixed_input_size:
            arguments["img_size"] = side
        if size == "tiny" and model == name:
            arguments |= tiny
        recipe = _recipe(published, size, pretrained)
        count, view = synthetic_rows(data, rows, size, recipe), _Views(side, augment)
        classes, levels, members = _real(data, view, recipe) if data else _synthetic(side, count, recipe)

        if size == "published" and not pretrained:
            members["fast"] = _at_four_times_the_batch(members["fast"])

        def build() -> Any:
            return timm.create_model(**arguments, num_classes=len(classes)).to(memory_format=torch.channels_last)

        def logits(model: nn.Module, batch: Batch) -> Any:
            return model(pictures.normalised(batch["image"], tuple(usual.mean), tuple(usual.std)))

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            scores = logits(model, batch)
            return F.cross_entropy(scores, batch["label"], reduction="none", label_smoothing=label_smoothing)

        def predict(model: nn.Module, batch: Batch) -> dict[str, Any]:
            chances, labels = logits(model, batch).softmax(1).topk(min(top_k, len(classes)))
            names = [[classes[label] for label in row] for row in labels.tolist()]
            best = [row[0] for row in names]
            return {"file": batch["file"], "class": best, "classes": names, "probabilities": chances}

        resize = f"the shorter side to side / {_CROP_SHARE}, then the centre" if augment else "stretched to a square"
        files = pictures.preprocessing_file(resize, side, levels, usual.mean, usual.std)
        files["classes.json"] = json.dumps(classes)
        return Workload(
            model=build,
            loss=loss,
            metrics=lambda model, batch: accuracies(logits(model, batch), batch["label"]),
            predict=predict,
            open_rows=lambda path: path and _unlabelled(path, view, levels),
            export_files=lambda: files,
            **members,
        )

    workload.__doc__ = about
    return workload


def _wide_excitation(channels: int, **settings: Any) -> Any:
    """Its width is a quarter of the block's expanded channels, and not of those that enter the block."""
    return require("timm.models._efficientnet_blocks").SqueezeExcite(channels, **settings | {"rd_ratio": 0.25})


resnet50 = _classifier("resnet50", 224, _SGD, _NARROW, "ResNet-50 v1.5, on a folder for each class.")
resnext101 = _classifier("resnext101_32x4d", 224, _SGD, _NARROW, "ResNeXt-101 with 32 groups of width 4.")
se_resnext101 = _classifier("seresnext101_32x4d", 224, _SGD, _NARROW, "ResNeXt-101 with squeeze and excitation.")
efficientnet_b0 = _classifier("efficientnet_b0", 224, _ADAMW, _SMALL, "EfficientNet-B0.")
efficientnet_b4 = _classifier("efficientnet_b4", 380, _ADAMW.replace(batch_size=16), _SMALL, "EfficientNet-B4.")
efficientnet_widese_b0 = _classifier(
    "efficientnet_b0",
    224,
    _ADAMW,
    _SMALL,
    "EfficientNet-B0 with wider squeeze and excitation.",
    se_layer=_wide_excitation,
)
efficientnet_widese_b4 = _classifier(
    "efficientnet_b4",
    380,
    _ADAMW.replace(batch_size=16),
    _SMALL,
    "EfficientNet-B4 with the same.",
    se_layer=_wide_excitation,
)
any_timm = _classifier("resnet18", None, _ADAMW, _NARROW, "Any classifier in timm, by --set model=NAME.")


def _recipe(published: Recipe, size: Size, pretrained: bool) -> Recipe:
    recipe = _ADAMW.replace(lr=0.003, epochs=10) if size == "tiny" else published
    if pretrained:
        recipe = _ADAMW.replace(lr=0.0003, epochs=10)
    return recipe.replace(warmup=0.05, decay="cosine", workers=pictures.WORKERS)


def _at_four_times_the_batch(recipe: Recipe) -> Recipe:
    """The prototype's is one GPU's. With SGD the rate grows linearly (Goyal et al. 2017), with Adam by the root."""
    return recipe.replace(batch_size=4 * recipe.batch_size, lr=recipe.lr * (4 if recipe.optimizer == "sgd" else 2))


def accuracies(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Gives top-1 and top-5 for each row. A tie or a NaN counts against the right class."""
    own = logits.gather(1, labels[:, None])
    rank = (~(logits < own)).sum(1)
    return {f"top{k}": (rank <= k) & ~own[:, 0].isnan() for k in (1, 5)}


class _Views:
    """ImageNet's usual views: a random crop and flip to train on, and the centre to score."""

    def __init__(self, side: int, augment: bool) -> None:
        v2 = require("torchvision.transforms.v2")
        self._training = self._scoring = v2.Resize((side, side))
        if augment:
            self._training = v2.Compose([v2.RandomResizedCrop(side), v2.RandomHorizontalFlip()])
            self._scoring = v2.Compose([v2.Resize(round(side / _CROP_SHARE)), v2.CenterCrop(side)])

    def __call__(self, pixels: Pixels, training: bool) -> Tensor:
        view: Tensor = (self._training if training else self._scoring)(torch.from_numpy(pixels).permute(2, 0, 1))
        return view.expand(3, -1, -1).permute(1, 2, 0)


def _real(data: Path, view: _Views, recipe: Recipe) -> tuple[list[str], Levels | None, dict[str, Any]]:
    images = read_images(data)
    parts = with_held_out({split: len(each) for split, each in images.items()}, data)
    if len(classes := list(images["train"].classes)) < 2:
        raise InputError(f"{data} has one class, {classes[0]!r}. Give the folder that holds a folder for each class.")

    def read(some: Images, training: bool, row: int) -> dict[str, Any]:
        if (channels := (pixels := some.pixels(row)).shape[-1]) not in (1, 3):
            raise InputError(f"{some.where(row)} has {channels} channels. Save it with 1 for grey or 3 for colour.")
        return {"image": view(pixels, training), "label": some.labels[row], "file": some.where(row)}

    sources = {}
    for split, (origin, rows) in parts.items():
        identity = (classes, images[origin].labels.tobytes())
        sources[split] = Decoded(partial(read, images[origin], split == "train"), rows, identity)
    label = "; ".join([f"{data.name}, {len(classes):,} classes: {sizes_text(parts)}", *images["train"].remarks()])
    return classes, images["train"].levels, on_data(label, sources, recipe)


def _synthetic(side: int, count: int, recipe: Recipe) -> tuple[list[str], Levels | None, dict[str, Any]]:
    pixels = pictures.random_pixels(side)

    def read(row: int) -> dict[str, Any]:
        return {"image": pixels[row % len(pixels)], "label": row % _IMAGENET_CLASSES, "file": "synthetic"}

    source = Decoded(read, range(count))
    return list(map(str, range(_IMAGENET_CLASSES))), None, on_synthetic(f"images of {side} x {side}", source, recipe)


def _unlabelled(path: Path, view: _Views, levels: Levels | None) -> Decoded:
    files = find_pictures(path)

    def read(row: int) -> dict[str, Any]:
        return {"image": view(decode(files[row], files[row], levels=levels), False), "file": str(files[row])}

    return Decoded(read, range(len(files)))
