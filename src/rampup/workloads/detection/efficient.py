"""EfficientDet (Tan et al. 2020), from effdet."""

from typing import Any

from effdet import EfficientDet, get_efficientdet_config
from effdet.anchors import AnchorLabeler, Anchors
from effdet.bench import _batch_detection, _post_process
from effdet.loss import DetectionLoss
from torch import Tensor

from rampup.workloads.detection.photos import Batch, Detector
from rampup.workloads.pictures import normalised

_TINY = {
    "backbone_name": "test_efficientnet",
    "image_size": (128, 128),
    "fpn_channels": 32,
    "fpn_cell_repeats": 1,
    "box_class_repeats": 1,
    "anchor_scale": 2.0,
}
_YX = [1, 0, 3, 2]  # effdet's targets have the top before the left.


def detector(scale: int, label_smoothing: float, tiny: bool, pretrained: bool) -> Detector:
    def configured(categories: int) -> Any:
        config = get_efficientdet_config(f"efficientdet_d{scale}")
        config.update({"num_classes": categories, "label_smoothing": label_smoothing} | (_TINY if tiny else {}))
        return config

    side = configured(1).image_size[0]
    return Detector(lambda categories: Efficient(configured(categories), pretrained), _loss, _detect, side, 90)


class Efficient(EfficientDet):  # type: ignore[misc]
    def __init__(self, config: Any, pretrained: bool) -> None:
        super().__init__(config, pretrained_backbone=pretrained)
        self.anchors, self.losses = Anchors.from_config(config), DetectionLoss(config)
        self.labeler = AnchorLabeler(self.anchors, config.num_classes)


def _loss(model: Efficient, batch: Batch) -> tuple[Tensor, Tensor]:
    """A mean over the anchors that match an object, and one more for each image, so that an empty one counts too."""
    boxes = [each["boxes"][:, _YX] for each in batch["targets"]]
    labels = [each["labels"] for each in batch["targets"]]
    *wanted, counts = model.labeler.batch_label_anchors(boxes, labels)
    mean = model.losses(*model(normalised(batch["image"])), *wanted, counts)[0]
    return (mean * (counts.sum() + 1) / len(counts)).expand(len(counts)), counts + 1


def _detect(model: Efficient, images: Tensor) -> list[dict[str, Tensor]]:
    config = model.config
    points = min(config.max_detection_points, len(model.anchors.boxes) * config.num_classes)
    scores, offsets, places, classes = _post_process(*model(images), config.num_levels, config.num_classes, points)
    found = _batch_detection(len(images), scores, offsets, model.anchors.boxes, places, classes)
    kept = [each[each[:, 4] > 0] for each in found]
    return [{"boxes": each[:, :4], "scores": each[:, 4], "labels": each[:, 5]} for each in kept]
