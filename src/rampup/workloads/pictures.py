"""Images travel as bytes, and become floats on the device."""

import json
from functools import cache

import torch
from torch import Tensor

from rampup.readers.images.levels import Levels

Colour = tuple[float, ...]

MEAN, SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet
WORKERS = 4


def normalised(pixels: Tensor, mean: Colour = MEAN, spread: Colour = SPREAD) -> Tensor:
    """From rows x height x width x channels. Only the axes are renamed, so the result is channels-last."""
    scale, shift = _factors(mean, spread, pixels.device)
    return torch.addcmul(shift, pixels.float(), scale).permute(0, 3, 1, 2)


@cache
def _factors(mean: Colour, spread: Colour, device: torch.device) -> tuple[Tensor, Tensor]:
    scale = 1 / torch.tensor(spread, device=device)
    return scale / 255, -torch.tensor(mean, device=device) * scale


def random_pixels(side: int) -> Tensor:
    """A few synthetic images, which rows take in turn."""
    return torch.randint(256, (16, side, side, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def preprocessing_file(
    resize: str, side: int, levels: Levels | None, mean: Colour = MEAN, spread: Colour = SPREAD
) -> dict[str, str]:
    about = {"colours": "RGB, from 0 to 1", "resize": resize, "side": side, "mean": mean, "std": spread}
    if levels:
        about["images of over 8 bits"] = levels._asdict()
    return {"preprocessing.json": json.dumps(about, indent=2) + "\n"}
