"""From mel frames to sound with WaveGlow, trained by the likelihood of short segments."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rampup.errors import InputError
from rampup.readers.options import TableOptions, options_of, require_known
from rampup.readers.sound.corpora import Utterance, read_clips, unlabelled_clips
from rampup.readers.sound.files import Clip, as_wav
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import File, Workload
from rampup.workloads.catalogue import Batch, Decoded, Size, on_synthetic, synthetic_rows
from rampup.workloads.speech import mels
from rampup.workloads.speech.corpus import WORKERS, on_corpus
from rampup.workloads.speech.frames import padded_batch
from rampup.workloads.speech.waveglow import GROUP, Shape, WaveGlow

_SPEAKING_SIGMA = 0.6  # the paper's, below the 1 of training


def waveglow(
    data: Path | None = None,
    size: Size = "published",
    channels: Count | None = None,
    segment: Count | None = None,
    rows: Count | None = None,
    **reading: Any,
) -> Workload:
    """WaveGlow, from mel frames to sound."""
    require_known(reading, TableOptions, workload=waveglow)
    options, tiny = options_of(TableOptions, reading), size == "tiny"
    shape = Shape(6, 2, channels or 16) if tiny else Shape(12, 8, channels or 512)
    if (segment := segment or (2048 if tiny else 8000)) % GROUP:
        raise InputError(f"segment={segment} must be a multiple of {GROUP} samples.")
    recipe = (
        Recipe(lr=0.002, batch_size=8, epochs=30, clip_norm=1, decay="cosine")
        if tiny
        else Recipe(lr=1e-4, batch_size=4, epochs=1000)
    )
    count = synthetic_rows(data, rows, size, recipe := recipe.replace(workers=WORKERS))
    if data:
        members = on_corpus(data, read_clips(data, options), partial(_segment, segment), recipe)
    else:
        sound = 0.1 * torch.randn(segment)
        row = {"sound": sound, "mel": mels.log_mel(sound), "file": "synthetic"}
        members = on_synthetic(
            f"noise in segments of {segment:,} samples", Decoded(lambda _: row, range(count)), recipe
        )
    noise = f"normal, with a std of {_SPEAKING_SIGMA} and {mels.HOP} values for each frame"
    preprocessing = {"mel": mels.SETTINGS | mels.FORM, "noise": noise}
    return Workload(
        model=partial(WaveGlow, shape),
        collate=padded_batch,
        loss=loss,
        metrics=lambda model, batch: {"log_likelihood": -loss(model, batch)},
        higher_is_better=True,
        predict=_resynthesised,
        open_rows=lambda path: path and _whole_clips(unlabelled_clips(path, options)),
        export_files=lambda: {"preprocessing.json": json.dumps(preprocessing, indent=2)},
        **members,
    )


def trained_vocoder(run: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Gives the function from one row of mel frames to its sound, by the weights of a finished run."""
    try:
        weights = load_file(run / "model.safetensors")
        flows, layers = ({name.split(".")[place] for name in weights if ".dilated." in name} for place in (1, 4))
        model = WaveGlow(Shape(len(flows), len(layers), len(weights["flows.0.coupling.first.bias"])))
        model.load_state_dict(weights)
    except (OSError, SafetensorError, LookupError, RuntimeError):
        raise InputError(f"vocoder={run} is not the folder of a finished run of waveglow. Check the path.") from None
    model.to(device).eval()
    return lambda mel: _sounds(model, mel[None].float())[0]


def _segment(samples: int, utterance: Utterance, training: bool) -> dict[str, Any]:
    """Takes a random one to train on, and the middle one to score."""
    sound = torch.from_numpy(utterance.clip.read(mels.RATE))
    room = max(0, len(sound) - samples)
    start = int(torch.randint(room + 1, ())) if training else room // 2
    sound = F.pad(sound, (0, max(0, samples - len(sound))))[start : start + samples]
    return {"sound": sound, "mel": mels.log_mel(sound), "file": str(utterance.clip.path)}


def _whole_clips(clips: list[Clip]) -> Decoded:
    def read(number: int) -> dict[str, Any]:
        return {"mel": mels.log_mel(torch.from_numpy(clips[number].read(mels.RATE))), "file": str(clips[number].path)}

    return Decoded(read, range(len(clips)))


def loss(model: WaveGlow, batch: Batch) -> Tensor:
    """Gives each row's negative log-likelihood, in nats a sample."""
    noise, log_determinant = model.noise_of(batch["mel"], batch["sound"])
    return (noise.square().sum(1) / 2 - log_determinant) / noise.shape[1] + math.log(math.tau) / 2


def _sounds(model: WaveGlow, mel: Tensor) -> Tensor:
    noise = _SPEAKING_SIGMA * torch.randn(len(mel), mel.shape[2] * mels.HOP, device=mel.device)
    sounds: Tensor = model(mel, noise)
    return sounds


def _resynthesised(model: WaveGlow, batch: Batch) -> dict[str, Any]:
    rows = zip(batch["file"], _sounds(model, batch["mel"]).cpu().numpy(), batch["mel_counts"], strict=True)
    files = [
        File(f"{Path(file).stem}.wav", as_wav(sound[: frames * mels.HOP], mels.RATE)) for file, sound, frames in rows
    ]
    return {"file": batch["file"], "sound": files}
