"""SSD300 (Liu et al. 2016) in NVIDIA's form: torchvision's head, matching and loss, over three stages of a ResNet."""

from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_iou

from rampup.workloads.detection.photos import Batch, Detector
from rampup.workloads.pictures import normalised

_SIDE = 300
_MAP_SIDES = (38, 19, 10, 5, 3, 1)
_ASPECT_RATIOS = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
_BOX_SIDES = (21, 45, 99, 153, 207, 261, 315)
_NARROW: dict[str, Any] = {"layers": (1, 1, 1, 1), "channels": (16, 32, 48, 48), "stem_width": 16}


def detector(backbone: str, tiny: bool, pretrained: bool) -> Detector:
    return Detector(partial(SingleShot, backbone, tiny, pretrained), _loss, _detect, _SIDE, 80, stretches=True)


class Features(nn.Module):
    """Maps of six sizes. The ResNet's third stage loses its stride, so that the first is 38 x 38."""

    def __init__(self, backbone: str, tiny: bool, pretrained: bool) -> None:
        super().__init__()
        name = "resnet18" if tiny else backbone
        narrow = _NARROW if tiny else {}
        self.resnet: Any = timm.create_model(name, pretrained, features_only=True, out_indices=[3], **narrow)
        for layer in self.resnet.layer3[0].modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
        widths = [48] * 5 if tiny else [512, 512, 256, 256, 128 if backbone == "resnet18" else 256]
        middles = [24] * 5 if tiny else [256, 256, 128, 128, 128]
        self.out_channels = [*self.resnet.feature_info.channels(), *widths]
        self.extra = nn.ModuleList(
            nn.Sequential(*_convolution(before, middle, 1), *_convolution(middle, after, 3, *((2, 1) if n < 3 else ())))
            for n, (before, middle, after) in enumerate(zip(self.out_channels, middles, widths, strict=False))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = list(self.resnet(images))
        for block in self.extra:
            maps.append(block(maps[-1]))
        return maps


def _convolution(before: int, after: int, *shape: int) -> tuple[nn.Module, ...]:
    """`shape` is the kernel's side, the stride and the padding."""
    return nn.Conv2d(before, after, *shape, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)  # type: ignore[misc,arg-type]


class SingleShot(SSD):  # type: ignore[misc]
    def __init__(self, backbone: str, tiny: bool, pretrained: bool, categories: int) -> None:
        features = Features(backbone, tiny, pretrained)
        scales = [side / _SIDE for side in _BOX_SIDES]
        generator = DefaultBoxGenerator(_ASPECT_RATIOS, scales=scales, steps=[8, 16, 32, 64, 100, 300])
        super().__init__(features, generator, (_SIDE, _SIDE), categories + 1, nms_thresh=0.5, score_thresh=0.05)
        canvas = ImageList(torch.empty(1, 3, _SIDE, _SIDE), [(_SIDE, _SIDE)])
        (anchors,) = generator(canvas, [torch.empty(1, 1, side, side) for side in _MAP_SIDES])
        self.register_buffer("anchors", anchors, persistent=False)

    def forward(self, images: Tensor) -> Any:
        """For each of the 8,732 default boxes, its offsets and its logits."""
        return self.head(self.backbone(images))


def _loss(model: SingleShot, batch: Batch) -> tuple[Tensor, Tensor]:
    """A mean over the default boxes that match an object. Only the sums count, so the total is shared out evenly."""
    outputs, targets = model(normalised(batch["image"])), batch["targets"]
    unmatched = torch.full_like(model.anchors[:, 0], -1, dtype=torch.int64)
    matches = [
        model.proposal_matcher(box_iou(each["boxes"], model.anchors)) if len(each["boxes"]) else unmatched
        for each in targets
    ]
    exact = {name: value.float() for name, value in outputs.items()}
    mean = sum(model.compute_loss(targets, exact, [model.anchors] * len(targets), matches).values())
    counts = (torch.stack(matches) >= 0).sum(1)
    # torchvision takes three hard negatives for each match, so an image with no object would teach it nothing.
    background = -exact["cls_logits"][counts == 0].log_softmax(2)[..., 0].topk(3, largest=False).values.sum()
    return ((mean * counts.sum() + background) / len(counts)).expand(len(counts)), counts.clamp(min=1)


def _detect(model: SingleShot, images: Tensor) -> Any:
    return model.postprocess_detections(model(images), [model.anchors] * len(images), [(_SIDE, _SIDE)] * len(images))
