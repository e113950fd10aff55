"""Speech to text with Jasper or QuartzNet, trained by CTC (Graves et al. 2006)."""

import json
import unicodedata
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby, pairwise
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.extras import require
from rampup.readers.options import TableOptions, options_of, require_known
from rampup.readers.sound.corpora import Corpus, Utterance, read_corpus, unlabelled_clips
from rampup.readers.sound.files import Clip
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count, Positive
from rampup.workload import Pooled, Workload
from rampup.workloads.catalogue import Batch, Decoded, Size, on_synthetic, synthetic_rows
from rampup.workloads.speech import jasper as networks
from rampup.workloads.speech.corpus import WORKERS, Alphabet, on_corpus, usable
from rampup.workloads.speech.frames import padded_batch
from rampup.workloads.speech.jasper import Recogniser, Shape, output_frames

_RATE, _WINDOW, _HOP = 16_000, 320, 160  # Windows of 20 ms, every 10 ms
_MEL = {"sample_rate": _RATE, "n_fft": 512, "win_length": _WINDOW, "hop_length": _HOP, "n_mels": 64}
_MEL_FORM = {"norm": "slaney", "mel_scale": "slaney", "pad_mode": "constant"}
_EMPHASIS, _LOG_FLOOR = 0.97, 2**-24  # NVIDIA's
_ENGLISH = f" {ascii_lowercase}'"
_SECONDS, _LETTERS_A_SECOND = 16.7, 14  # of synthetic clips: NVIDIA's longest, and about LibriSpeech's pace
_NOVOGRAD = Recipe(
    optimizer="novograd", lr=0.01, weight_decay=0.001, batch_size=64, micro_batch_size=16, batch_norm="local"
)
_TINY = Recipe(optimizer="adamw", lr=0.003, batch_size=32, epochs=15)


def _recogniser(shape: Shape, tiny: Shape, published: Recipe, about: str) -> Callable[..., Workload]:
    def workload(
        data: Path | None = None,
        size: Size = "published",
        augment: bool = True,
        max_seconds: Positive | None = None,
        rows: Count | None = None,
        **reading: Any,
    ) -> Workload:
        require_known(reading, TableOptions, workload=workload)
        options, alphabet = options_of(TableOptions, reading), Alphabet(_ENGLISH)
        recipe = (_TINY if size == "tiny" else published).replace(warmup=0.05, decay="cosine", workers=WORKERS)
        count = synthetic_rows(data, rows, size, recipe)
        if data:
            corpus = _prepared(read_corpus(data, options), max_seconds, options.skip_bad_rows)
            alphabet = Alphabet.of((each.text for some in corpus.utterances.values() for each in some), _ENGLISH)
            members = on_corpus(data, corpus, partial(_row, alphabet, augment), recipe)
        else:
            members = _synthetic(max_seconds or (1 if size == "tiny" else _SECONDS), count, recipe)
        steps = f"pre-emphasis of {_EMPHASIS}; torchaudio's MelSpectrogram; log(x + 2**-24); each band to mean 0, std 1"
        preprocessing = {"steps": steps, "mel": _MEL | _MEL_FORM, "letters": ["", *alphabet.characters]}
        return Workload(
            model=partial(Recogniser, tiny if size == "tiny" else shape, _MEL["n_mels"], len(alphabet)),
            collate=padded_batch,
            loss=loss,
            metrics=partial(_error_rates, alphabet),
            predict=lambda model, batch: {"file": batch["file"], "text": _transcribed(alphabet, model, batch)},
            open_rows=lambda path: path and _unlabelled(unlabelled_clips(path, options)),
            export_files=lambda: {"preprocessing.json": json.dumps(preprocessing, indent=2)},
            eval_batch_size=32,
            **members,
        )

    workload.__doc__ = about
    return workload


jasper = _recogniser(
    networks.JASPER,
    networks.TINY_JASPER,
    _NOVOGRAD.replace(betas=(0.95, 0), epochs=400),
    "Jasper 10x5, from speech to text.",
)
quartznet = _recogniser(
    networks.QUARTZNET,
    networks.TINY_QUARTZNET,
    _NOVOGRAD.replace(betas=(0.8, 0.5), epochs=260),
    "QuartzNet 15x5, from speech to text.",
)


# Data


def spelt(text: str) -> str:
    """Keeps what is spoken: letters, digits and apostrophes, in lower case."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    return " ".join(
        "".join(each if unicodedata.category(each)[0] in "LMN" or each == "'" else " " for each in text).split()
    )


def _prepared(corpus: Corpus, max_seconds: float | None, skips: bool) -> Corpus:
    utterances = {
        split: [Utterance(clip, spelt(text)) for clip, text in some if clip.seconds <= (max_seconds or clip.seconds)]
        for split, some in corpus.utterances.items()
    }
    too_long = sum(map(len, corpus.utterances.values())) - sum(map(len, utterances.values()))
    remarks = [f"{too_long:,} clip(s) of over {max_seconds} s left out"] * bool(too_long)
    return usable(Corpus(utterances, corpus.remarks + remarks), _flaw_of, skips)


def _flaw_of(utterance: Utterance) -> str | None:
    """CTC needs a frame for each letter, and one more between two that are the same."""
    needed = len(utterance.text) + sum(first == second for first, second in pairwise(utterance.text))
    frames = output_frames(1 + utterance.clip.samples_at(_RATE) // _HOP)
    if not needed:
        return "has an empty transcript"
    return f"has {frames} frames of 20 ms, and its transcript needs {needed}" if needed > frames else None


@cache
def _spectrogram() -> Any:
    return require("torchaudio").transforms.MelSpectrogram(**_MEL, **_MEL_FORM)


def features(clip: Clip) -> Tensor:
    samples = require("torchaudio").functional.preemphasis(torch.from_numpy(clip.read(_RATE)), _EMPHASIS)
    mel: Tensor = (_spectrogram()(samples) + _LOG_FLOOR).log()
    return (mel - mel.mean(1, keepdim=True)) / (mel.std(1, correction=0, keepdim=True) + 1e-5)


def _row(alphabet: Alphabet, augment: bool, utterance: Utterance, training: bool) -> dict[str, Any]:
    mel = features(utterance.clip)
    if augment and training:  # SpecAugment (Park et al. 2019): two bands and two stretches are blanked out.
        blanked = require("torchaudio").functional.mask_along_axis
        for axis, most in [(0, len(mel) // 8), (1, mel.shape[1] // 20)] * 2:
            mel = blanked(mel, most, 0.0, axis)
    return {
        "mel": mel,
        "letters": alphabet.encode(utterance.text),
        "text": utterance.text,
        "file": str(utterance.clip.path),
    }


def _unlabelled(clips: list[Clip]) -> Decoded:
    return Decoded(lambda number: {"mel": features(clips[number]), "file": str(clips[number].path)}, range(len(clips)))


def _synthetic(seconds: float, count: int, recipe: Recipe) -> dict[str, Any]:
    mel = torch.randn(_MEL["n_mels"], 1 + int(seconds * _RATE / _HOP))
    letters = torch.randint(1, len(_ENGLISH), (1 + int(seconds * _LETTERS_A_SECOND),))
    row = {"mel": mel, "letters": letters, "file": "synthetic"}
    return on_synthetic(f"mel frames of {seconds:g} s", Decoded(lambda _: row, range(count)), recipe)


# Loss and metrics


def loss(model: nn.Module, batch: Batch) -> Tensor:
    frames = [output_frames(count) for count in batch["mel_counts"]]
    found = model(batch["mel"], batch["mel_lengths"], sum(frames))["log_probabilities"].transpose(0, 1)
    return F.ctc_loss(found, batch["letters"], frames, batch["letters_counts"], reduction="none")  # type: ignore[arg-type]


def _transcribed(alphabet: Alphabet, model: nn.Module, batch: Batch) -> list[str]:
    """Takes each frame's likeliest letter, and drops repeats and blanks."""
    found = model(batch["mel"], batch["mel_lengths"])
    rows = zip(found["log_probabilities"].argmax(2).tolist(), found["frames"].tolist(), strict=True)
    return [" ".join(alphabet.decode(letter for letter, _ in groupby(row[:frames])).split()) for row, frames in rows]


def _error_rates(alphabet: Alphabet, model: nn.Module, batch: Batch) -> dict[str, Pooled]:
    jiwer, found = require("jiwer"), _transcribed(alphabet, model, batch)
    return {
        name: Pooled(lambda wanted, heard, rate=rate: rate(list(wanted), list(heard)), batch["text"], found)
        for name, rate in {"wer": jiwer.wer, "cer": jiwer.cer}.items()
    }
