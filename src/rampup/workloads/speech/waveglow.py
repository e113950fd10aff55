"""WaveGlow (Prenger et al. 2019): an invertible map from sound to noise, given the sound's mel frames."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from rampup.workloads.speech.mels import HOP, MELS, WINDOW

GROUP = 8  # samples, which are taken as the channels of one step
_EARLY_EVERY, _EARLY_CHANNELS = 4, 2  # After so many flows, so many channels leave for the output.
_NEWTON_STEPS = 30  # enough for a condition number of a thousand


class Shape(NamedTuple):
    flows: int
    layers: int
    channels: int


class WaveGlow(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose1d(MELS, MELS, WINDOW, HOP)
        widths = [GROUP - _EARLY_CHANNELS * (number // _EARLY_EVERY) for number in range(shape.flows)]
        self.flows: Any = nn.ModuleList(_Flow(width, shape) for width in widths)

    def forward(self, mel: Tensor, noise: Tensor) -> Tensor:
        """Gives the sound whose noise that is. A row of noise is a multiple of 8, and up to 256 for each frame."""
        noise, condition = _grouped(noise[:, None]), self._condition(mel, noise.shape[1])
        state = noise[:, :0]
        for flow in reversed(self.flows):
            state = torch.cat([noise[:, GROUP - flow.width : GROUP - state.shape[1]], state], dim=1)
            state = flow(state, condition, backwards=True)[0]
        return state.mT.flatten(1)

    def noise_of(self, mel: Tensor, sound: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives, for each row, the logarithm of the determinant of that map."""
        state, condition = _grouped(sound[:, None]), self._condition(mel, sound.shape[1])
        early, log_determinant = [], sound.new_zeros(len(sound))
        for flow in self.flows:
            leaving, state = state.split([state.shape[1] - flow.width, flow.width], dim=1)
            early.append(leaving)
            state, own = flow(state, condition)
            log_determinant = log_determinant + own
        return torch.cat([*early, state], dim=1).mT.flatten(1), log_determinant

    def _condition(self, mel: Tensor, samples: int) -> Tensor:
        return _grouped(self.upsample(mel).narrow(2, 0, samples))


def _grouped(values: Tensor) -> Tensor:
    """From rows x channels x samples to rows x (channels x 8) x steps."""
    return torch.unflatten(values, 2, (-1, GROUP)).mT.flatten(1, 2)


class _Flow(nn.Module):
    """Mixes the channels, and then scales and shifts one half of them by a function of the other."""

    def __init__(self, width: int, shape: Shape) -> None:
        super().__init__()
        self.width, self.mixing = width, nn.Parameter(torch.linalg.qr(torch.randn(width, width))[0].contiguous())
        self.coupling = _WaveNet(width // 2, shape)

    def forward(self, state: Tensor, condition: Tensor, backwards: bool = False) -> tuple[Tensor, Tensor]:
        kept, changed = (state if backwards else self.mixing @ state).chunk(2, dim=1)
        shift, log_scale = self.coupling(kept, condition).to(self.mixing.dtype).chunk(2, dim=1)
        changed = (changed - shift) * (-log_scale).exp() if backwards else changed * log_scale.exp() + shift
        state = torch.cat([kept, changed], dim=1)
        if backwards:
            return _inverse(self.mixing) @ state, -log_scale.sum((1, 2))
        return state, log_scale.sum((1, 2)) + state.shape[2] * torch.linalg.slogdet(self.mixing)[1]


def _inverse(matrix: Tensor) -> Tensor:
    """ONNX has no inverse, so there it is found by Newton's method."""
    if not torch.compiler.is_exporting():
        return matrix.inverse()
    inverse = matrix.T / matrix.square().sum()
    for _ in range(_NEWTON_STEPS):
        inverse = 2 * inverse - inverse @ matrix @ inverse
    return inverse


class _WaveNet(nn.Module):
    """Its last layer starts at zero, so that a new flow only rotates."""

    def __init__(self, width: int, shape: Shape) -> None:
        super().__init__()
        channels, numbers = shape.channels, range(shape.layers)
        self.first = weight_norm(nn.Conv1d(width, channels, 1))
        self.dilated = nn.ModuleList(
            weight_norm(nn.Conv1d(channels, 2 * channels, 3, dilation=2**n, padding=2**n)) for n in numbers
        )
        self.conditions = nn.ModuleList(weight_norm(nn.Conv1d(MELS * GROUP, 2 * channels, 1)) for _ in numbers)
        self.outputs = nn.ModuleList(
            weight_norm(nn.Conv1d(channels, channels if n == numbers[-1] else 2 * channels, 1)) for n in numbers
        )
        self.last = nn.Conv1d(channels, 2 * width, 1)
        for weight in self.last.parameters():
            nn.init.zeros_(weight)

    def forward(self, half: Tensor, condition: Tensor) -> Tensor:
        state, skipped = self.first(half), 0
        for dilated, conditioned, output in zip(self.dilated, self.conditions, self.outputs, strict=True):
            content, gate = (dilated(state) + conditioned(condition)).chunk(2, dim=1)
            *residual, skip = output(content.tanh() * gate.sigmoid()).split(state.shape[1], dim=1)
            state, skipped = state + residual[0] if residual else state, skipped + skip
        shift_and_scale: Tensor = self.last(skipped)
        return shift_and_scale
