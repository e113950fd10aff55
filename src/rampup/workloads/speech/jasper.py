"""Jasper (Li et al. 2019) and QuartzNet (Kriman et al. 2020): blocks of 1-D convolutions from mel frames to letters."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from rampup.workloads.speech.frames import Frames


class Layer(NamedTuple):
    width: int
    kernel: int
    dropout: float = 0


class Shape(NamedTuple):
    first: Layer
    blocks: tuple[Layer, ...]
    repeats: int  # of the layer in a block
    last: tuple[Layer, Layer]
    is_separable: bool  # as in QuartzNet. Jasper's blocks get a residual from every earlier one instead.


def _each(times: int, *layers: Layer) -> tuple[Layer, ...]:
    return tuple(layer for layer in layers for _ in range(times))


JASPER = Shape(
    Layer(256, 11, 0.2),
    _each(2, Layer(256, 11, 0.2), Layer(384, 13, 0.2), Layer(512, 17, 0.2), Layer(640, 21, 0.3), Layer(768, 25, 0.3)),
    5,
    (Layer(896, 29, 0.4), Layer(1024, 1, 0.4)),
    is_separable=False,
)
QUARTZNET = Shape(
    Layer(256, 33),
    _each(3, Layer(256, 33), Layer(256, 39), Layer(512, 51), Layer(512, 63), Layer(512, 75)),
    5,
    (Layer(512, 87), Layer(1024, 1)),
    is_separable=True,
)
TINY_JASPER = Shape(Layer(64, 5), _each(2, Layer(64, 7)), 2, (Layer(64, 7), Layer(128, 1)), is_separable=False)
TINY_QUARTZNET = Shape(Layer(96, 11), _each(2, Layer(96, 13)), 2, (Layer(96, 15), Layer(128, 1)), is_separable=True)


def output_frames(frames: int) -> int:
    return (frames + 1) // 2


class Recogniser(nn.Module):
    def __init__(self, shape: Shape, mels: int, letters: int) -> None:
        super().__init__()
        self.is_dense = not shape.is_separable
        self.first = _Convolution(mels, shape.first, shape.is_separable, stride=2)
        self.blocks, widths = nn.ModuleList(), [shape.first.width]
        for layer in shape.blocks:
            self.blocks.append(_Block(widths if self.is_dense else widths[-1:], layer, shape))
            widths.append(layer.width)
        wide, pointwise = shape.last
        self.last: Any = nn.ModuleList(
            [_Convolution(widths[-1], wide, shape.is_separable, dilation=2), _Convolution(wide.width, pointwise)]
        )
        self.head = nn.Conv1d(pointwise.width, letters, 1)

    def forward(self, mel: Tensor, lengths: Tensor, real_outputs: int | None = None) -> dict[str, Tensor]:
        """From rows x mels x frames to the letters' log-probabilities, as rows x half the frames x letters."""
        mel = mel * Frames.of(lengths, mel.shape[2], training=False).mask
        lengths = (lengths + 1) // 2
        frames = Frames.of(lengths, output_frames(mel.shape[2]), self.training, real_outputs)
        states = [self.first.activated(self.first(mel, frames))]
        for block in self.blocks:
            states = [*(states if self.is_dense else []), block(states, frames)]
        state = states[-1]
        for layer in self.last:
            state = layer.activated(layer(state, frames))
        return {"log_probabilities": self.head(state).mT.float().log_softmax(2), "frames": lengths}


class _Block(nn.Module):
    def __init__(self, inputs: list[int], layer: Layer, shape: Shape) -> None:
        super().__init__()
        widths = [inputs[-1]] + [layer.width] * (shape.repeats - 1)
        self.layers: Any = nn.ModuleList(_Convolution(width, layer, shape.is_separable) for width in widths)
        self.residuals = nn.ModuleList(_Convolution(width, Layer(layer.width, 1)) for width in inputs)

    def forward(self, inputs: list[Tensor], frames: Frames) -> Tensor:
        state = inputs[-1]
        for layer in self.layers:
            state = layer(state, frames)
            if layer is self.layers[-1]:
                state = sum(
                    (residual(each, frames) for residual, each in zip(self.residuals, inputs, strict=True)), state
                )
            state = layer.activated(state)
        return state


class _Convolution(nn.Module):
    """With its batch norm. The padding is zero before and after it."""

    def __init__(self, before: int, layer: Layer, separable: bool = False, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        over_time = layer.kernel, stride, dilation * (layer.kernel // 2), dilation
        if separable:
            layers = nn.Conv1d(before, before, *over_time, before, False), nn.Conv1d(before, layer.width, 1, bias=False)
            self.convolution = nn.Sequential(*layers)
        else:
            self.convolution = nn.Sequential(nn.Conv1d(before, layer.width, *over_time, bias=False))
        self.norm, self._dropout = nn.BatchNorm1d(layer.width, eps=1e-3), layer.dropout

    def forward(self, state: Tensor, frames: Frames) -> Tensor:
        return frames.normalised(self.norm, self.convolution(state))

    def activated(self, state: Tensor) -> Tensor:
        return F.dropout(state.relu(), self._dropout, self.training)
