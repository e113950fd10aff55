"""Which frames belong to which character, learnt beside the voice (Badlani et al. 2021, "One TTS Alignment")."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.workloads.speech.frames import mask_of

_TEMPERATURE = 0.0005  # NVIDIA's
_NEVER = -1e4  # Unlike minus infinity, it leaves gradients finite.
_BLANK_SCORE = -1


class Aligner(nn.Module):
    def __init__(self, width: int, mels: int) -> None:
        super().__init__()
        self.keys = nn.Sequential(nn.Conv1d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.Conv1d(2 * width, mels, 1))
        self.queries = nn.Sequential(
            *(nn.Conv1d(mels, 2 * mels, 3, padding=1), nn.ReLU()),
            *(nn.Conv1d(2 * mels, mels, 1), nn.ReLU(), nn.Conv1d(mels, mels, 1)),
        )

    def forward(self, characters: Tensor, counts: Tensor, mel: Tensor, frames: Tensor) -> Tensor:
        """Gives rows x frames x characters of log-scores, from how near the two are and a prior on the diagonal."""
        present = mask_of(counts, characters.shape[1])[:, None]
        keys = self.keys(characters.mT * present).to(mel.dtype)
        queries = self.queries(mel * mask_of(frames, mel.shape[2])[:, None]).to(mel.dtype)
        distances = keys.square().sum(1, keepdim=True) - 2 * (queries.mT @ keys)  # less what all characters share
        scores: Tensor = (-_TEMPERATURE * distances).masked_fill(~present, _NEVER).log_softmax(2)
        return (scores + _prior(counts, frames, scores)).masked_fill(~present, _NEVER)


def _prior(counts: Tensor, frames: Tensor, like: Tensor) -> Tensor:
    """The logarithm of a beta-binomial distribution over the characters, whose mean moves along with the frame."""
    last, total = counts.double()[:, None, None] - 1, frames.double()[:, None, None]
    character = torch.arange(like.shape[2], device=like.device).double().minimum(last)
    before = torch.arange(1, like.shape[1] + 1, device=like.device).double()[:, None].minimum(total)
    after = total + 1 - before

    def log_beta(first: Tensor, second: Tensor) -> Tensor:
        return first.lgamma() + second.lgamma() - (first + second).lgamma()

    choices = -(last + 1).log() - log_beta(last - character + 1, character + 1)
    prior = choices + log_beta(character + before, last - character + after) - log_beta(before, after)
    return (prior.exp() + 1e-8).log().to(like.dtype)


def forward_sum(scores: Tensor, counts: list[int], frames: list[int]) -> Tensor:
    """For each row, how unlikely it is that the frames pass through all characters in order."""
    with_blank = F.pad(scores, (1, 0), value=_BLANK_SCORE).log_softmax(2).transpose(0, 1)
    in_order = torch.arange(1, scores.shape[2] + 1, device=scores.device).expand(len(scores), -1)
    return F.ctc_loss(with_blank, in_order, frames, counts, reduction="none")  # type: ignore[arg-type]


def best_durations(scores: Tensor, counts: list[int], frames: list[int]) -> Tensor:
    """Gives the frames of each character on the likeliest such path, by Viterbi's algorithm on the host."""
    by_frame = scores.detach().double().transpose(0, 1).cpu().numpy()
    best = np.full(by_frame.shape[1:], -np.inf)
    best[:, 0] = 0
    advanced = np.zeros(by_frame.shape, bool)
    for frame in range(1, len(by_frame)):
        advanced[frame, :, 1:] = best[:, :-1] > best[:, 1:]
        best[:, 1:] = np.maximum(best[:, :-1], best[:, 1:])
        best += by_frame[frame]
    durations, rows, character = np.zeros(best.shape, np.int64), np.arange(len(best)), np.array(counts) - 1
    for frame in reversed(range(len(by_frame))):
        is_real = frame < np.array(frames)
        durations[rows, character] += is_real
        character -= advanced[frame, rows, character] & is_real
    return torch.from_numpy(durations).to(scores.device)


def path_of(durations: Tensor, frames: int) -> Tensor:
    """Gives rows x frames x characters, true where the frame belongs to the character."""
    ends, times = durations.cumsum(1)[:, None], torch.arange(frames, device=durations.device)[:, None]
    return (ends - durations[:, None] <= times) & (times < ends)
