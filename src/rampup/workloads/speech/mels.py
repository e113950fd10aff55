"""The voices' view of sound, as in NVIDIA's Tacotron 2: 80 log-mel bands at 22,050 Hz, and the pitch of each frame."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rampup.extras import require

RATE, WINDOW, HOP, MELS = 22_050, 1024, 256, 80
SETTINGS = {"sample_rate": RATE, "n_fft": WINDOW, "hop_length": HOP, "n_mels": MELS, "f_max": 8000, "power": 1}
FORM = {"norm": "slaney", "mel_scale": "slaney", "pad_mode": "constant"}

_FLOOR = 1e-5
_LOWEST_HZ, _HIGHEST_HZ = 65, 800
_APERIODIC = 0.15  # YIN's threshold. Its paper has 0.1, for clean recordings.


@cache
def _spectrogram() -> Any:
    return require("torchaudio").transforms.MelSpectrogram(**SETTINGS, **FORM)


def frames_of(samples: int) -> int:
    return 1 + samples // HOP


def log_mel(samples: Tensor) -> Tensor:
    mel: Tensor = _spectrogram()(samples).clamp(min=_FLOOR).log()
    return mel


def pitch_hz(samples: Tensor) -> Tensor:
    """Gives each frame's by YIN (de Cheveigné and Kawahara 2002), or 0 where it is not voiced."""
    longest, shortest = RATE // _LOWEST_HZ, RATE // _HIGHEST_HZ
    frames = F.pad(samples.double(), (WINDOW // 2, WINDOW // 2)).unfold(0, WINDOW, HOP)
    compared = WINDOW - longest - 1
    spectra = torch.fft.rfft(frames), torch.fft.rfft(frames[:, :compared], WINDOW)
    products = torch.fft.irfft(spectra[0] * spectra[1].conj())[:, : longest + 2]
    energies = F.pad(frames.square().cumsum(1), (1, 0))
    shifted = energies[:, compared : compared + longest + 2] - energies[:, : longest + 2]
    differences = (shifted[:, :1] + shifted - 2 * products)[:, 1:]  # by lag, from 1
    relative = (differences * torch.arange(1, longest + 2) + 1e-9) / (differences.cumsum(1) + 1e-9)
    dips = ((relative[:, :-1] < _APERIODIC) & (relative[:, :-1] <= relative[:, 1:]))[:, shortest - 1 :]
    hertz: Tensor = dips.any(1) * RATE / (shortest + dips.int().argmax(1))
    return hertz


def by_griffin_lim(mel: Tensor) -> Tensor:
    """Gives samples whose spectrogram is about that. It needs no training, and sounds metallic."""
    filters = _spectrogram().mel_scale.fb
    magnitudes = (torch.linalg.pinv(filters.T) @ mel.float().cpu().clamp(max=10).exp()).clamp(min=0)
    magnitudes = F.pad(magnitudes, (0, WINDOW // HOP))  # The transform needs more than a window.
    samples: Tensor = require("torchaudio").transforms.GriffinLim(WINDOW, 32, hop_length=HOP, power=1, rand_init=False)(
        magnitudes
    )
    return samples[: mel.shape[1] * HOP]
