"""FastPitch (Łańcucki 2021), and without pitch FastSpeech (Ren et al. 2019): all frames of an utterance at once."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.workloads.catalogue import Batch
from rampup.workloads.speech.alignment import Aligner, best_durations, forward_sum, path_of
from rampup.workloads.speech.mels import MELS

_MOST_FRAMES = 75  # of one character, as in NVIDIA's
_PREDICTORS_WEIGHT = 0.1  # in the loss, likewise
_USUAL_HZ, _OCTAVES_SPREAD = 200, 0.4  # Guesses, which bring a speaker's pitch to about 0 and 1.


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    head_width: int
    inner: int
    predictor_width: int
    dropout: float
    has_pitch: bool = True  # and energy


class FastPitch(nn.Module):
    def __init__(self, shape: Shape, symbols: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(symbols, shape.width, padding_idx=0)
        self.encoder, self.decoder = _Transformer(shape), _Transformer(shape)
        self.durations = _Predictor(shape)
        traits = ("pitch", "energy") if shape.has_pitch else ()
        self.predictors = nn.ModuleDict({name: _Predictor(shape) for name in traits})
        self.embeddings = nn.ModuleDict({name: nn.Conv1d(1, shape.width, 3, padding=1) for name in traits})
        self.head, self.aligner = nn.Linear(shape.width, MELS), Aligner(shape.width, MELS)
        self.binarisation_weight = 0.0  # It is raised as the alignment settles.

    def forward(self, symbols: Tensor) -> dict[str, Tensor]:
        """Speaks rows of symbols that are padded with 0. Gives rows x mels x frames, and each row's frames."""
        present = symbols > 0
        states = self.encoder(self.symbols(symbols), present)
        durations = self.durations(states, present).float().expm1().round().clamp(1, _MOST_FRAMES).long() * present
        for name, predictor in self.predictors.items():
            states = self._with(name, predictor(states, present), states)
        frames = durations.sum(1)
        longest: Any = (frames.max() + 1).item()  # With a frame to spare, an exporter can rule out the odd size of 1.
        torch._check(longest > 1)
        return {"mel": self._decoded(states, path_of(durations, longest)), "frames": frames}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Gives each row's, with the durations of the alignment and the true pitch and energy."""
        present, mel, counts = batch["symbols"] > 0, batch["mel"], batch["symbols_lengths"]
        sizes = batch["symbols_counts"], batch["mel_counts"]
        embedded = self.symbols(batch["symbols"])
        scores = self.aligner(embedded, counts, mel, batch["mel_lengths"])
        durations = best_durations(scores, *sizes)
        path = path_of(durations, mel.shape[2])
        states = self.encoder(embedded, present)
        errors = (self.durations(states, present) - durations.log1p()).square()
        for name, predictor in self.predictors.items():
            wanted = _by_character(name, batch, path)
            errors = errors + (predictor(states, present) - wanted).square()
            states = self._with(name, wanted, states)
        squares = (self._decoded(states, path) - mel).square() * path.any(2)[:, None]
        binarisation = -(scores.log_softmax(2).clamp(min=-30) * path).sum((1, 2)) / batch["mel_lengths"]
        return {
            "mel": squares.mean(1).sum(1) / batch["mel_lengths"],
            "predictors": _PREDICTORS_WEIGHT * errors.sum(1) / counts,
            "alignment": forward_sum(scores, *sizes) / counts + self.binarisation_weight * binarisation,
        }

    def _with(self, trait: str, values: Tensor, states: Tensor) -> Tensor:
        shifted: Tensor = states + self.embeddings[trait](values[:, None]).mT
        return shifted

    def _decoded(self, states: Tensor, path: Tensor) -> Tensor:
        present = path.any(2)
        mel: Tensor = (self.head(self.decoder(path.to(states.dtype) @ states, present)) * present[..., None]).mT
        return mel


def _by_character(trait: str, batch: Batch, path: Tensor) -> Tensor:
    """The mean over a character's frames; for the pitch, over those that are voiced. With none it is 0."""
    if trait == "energy":
        values = batch["mel"].norm(dim=1).log1p()
    else:
        values = (batch["pitch"].clamp(min=1) / _USUAL_HZ).log2() / _OCTAVES_SPREAD
        path = path & (batch["pitch"] > 0)[..., None]
    means: Tensor = (path * values[..., None]).sum(1) / path.sum(1).clamp(min=1)
    return means


class _Transformer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(shape) for _ in range(shape.layers))
        self.frequencies = nn.Buffer(10_000 ** -(torch.arange(0, shape.width, 2) / shape.width), persistent=False)

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        angles = torch.arange(states.shape[1], device=states.device)[:, None] * self.frequencies
        states = states + torch.cat([angles.sin(), angles.cos()], dim=1)
        for layer in self.layers:
            states = layer(states, present)
        return states


class _Layer(nn.Module):
    """Attention, and then two convolutions over time."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.dropout = shape.heads, shape.dropout
        self.project = nn.Linear(shape.width, 3 * shape.heads * shape.head_width)
        self.merge = nn.Linear(shape.heads * shape.head_width, shape.width, bias=False)
        self.widen = nn.Conv1d(shape.width, shape.inner, 3, padding=1)
        self.narrow = nn.Conv1d(shape.inner, shape.width, 3, padding=1)
        self.attended_norm, self.norm = nn.LayerNorm(shape.width), nn.LayerNorm(shape.width)

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        dropout, real = self.dropout * self.training, present[..., None]
        query, key, value = self.project(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, present[:, None, None], dropout)
        states = self.attended_norm(states + F.dropout(self.merge(attended.transpose(1, 2).flatten(2)), dropout)) * real
        hidden = self.widen(states.mT).relu() * real.mT
        output: Tensor = self.norm(states + F.dropout(self.narrow(hidden).mT, dropout)) * real
        return output


class _Predictor(nn.Module):
    """One number for each character."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        widths = shape.width, shape.predictor_width
        self.convolutions = nn.ModuleList(nn.Conv1d(width, shape.predictor_width, 3, padding=1) for width in widths)
        self.norms = nn.ModuleList(nn.LayerNorm(shape.predictor_width) for _ in widths)
        self.dropout, self.head = nn.Dropout(shape.dropout), nn.Linear(shape.predictor_width, 1)

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            states = self.dropout(norm(convolution((states * present[..., None]).mT).relu().mT))
        values: Tensor = self.head(states)[..., 0] * present
        return values
