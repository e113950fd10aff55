"""Mask R-CNN (He et al. 2017), from torchvision."""

from collections import OrderedDict
from functools import partial
from typing import Any

import timm
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN, resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from rampup.workloads.detection.photos import Batch, Detector
from rampup.workloads.pictures import normalised

_TINY_WIDTH = 32


def detector(backbone: str, side: int | None, tiny: bool, pretrained: bool) -> Detector:
    side = side or (128 if tiny else 1024)
    build = partial(_build, backbone, side, tiny, pretrained)
    return Detector(build, _loss, lambda model, images: model(list(images)), side, 90, masks=True)


def _build(backbone: str, side: int, tiny: bool, pretrained: bool, categories: int) -> Any:
    """The canvas is scaled and normalised already, so the model's own transform is set to do nothing."""
    classes = categories + 1  # with the background
    parts = _tiny_parts(classes) if tiny else {"backbone": _resnet(backbone, pretrained), "num_classes": classes}
    return MaskRCNN(**parts, min_size=side, max_size=side, image_mean=[0.0] * 3, image_std=[1.0] * 3)


def _resnet(name: str, pretrained: bool) -> Any:
    """Pretrained weights keep their batch statistics and their first stage, as in the paper."""
    norm, stages = (FrozenBatchNorm2d, 3) if pretrained else (nn.BatchNorm2d, 5)
    backbone = resnet_fpn_backbone(backbone_name=name, weights=None, norm_layer=norm, trainable_layers=stages)
    if pretrained:
        backbone.body.load_state_dict(timm.create_model(name, pretrained=True, num_classes=0).state_dict())
    return backbone


def _tiny_parts(classes: int) -> dict[str, Any]:
    width = _TINY_WIDTH
    stages = OrderedDict((f"stage{n}", Conv2dNormActivation(width if n else 3, width, stride=2)) for n in range(5))
    levels = {f"stage{n + 1}": str(n) for n in range(4)}
    return {
        "backbone": BackboneWithFPN(nn.Sequential(stages), levels, [width] * 4, width),
        "box_head": TwoMLPHead(width * 7 * 7, 4 * width),
        "box_predictor": FastRCNNPredictor(4 * width, classes),
        "mask_head": MaskRCNNHeads(width, [width], 1),
        "mask_predictor": MaskRCNNPredictor(width, width, classes),
        "box_batch_size_per_image": 64,
        **{f"rpn_{when}_nms_top_n_{mode}": 200 for when in ("pre", "post") for mode in ("train", "test")},
    }


def _loss(model: Any, batch: Batch) -> Tensor:
    """torchvision gives means over proposals that it samples, so this loss depends on how a batch is shared out."""
    images = normalised(batch["image"])
    losses = model(list(images), batch["targets"])
    total: Any = sum(losses.values()) if model.training else images.new_zeros(())  # In inference it only detects.
    per_row: Tensor = total.expand(len(images))
    return per_row
