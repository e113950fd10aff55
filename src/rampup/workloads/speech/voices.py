"""Text to speech: from characters to mel frames, which Griffin-Lim or a trained WaveGlow turns into sound."""

import json
import unicodedata
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.options import TableOptions, options_of, require_known
from rampup.readers.sound.corpora import Corpus, Utterance, read_corpus
from rampup.readers.sound.files import as_wav
from rampup.readers.texts import read_rows
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count, Positive
from rampup.workload import File, Moment, Workload
from rampup.workloads.catalogue import Batch, Decoded, Size, on_synthetic, synthetic_rows
from rampup.workloads.speech import mels
from rampup.workloads.speech.corpus import WORKERS, Alphabet, on_corpus, usable
from rampup.workloads.speech.fastpitch import FastPitch, Shape
from rampup.workloads.speech.frames import padded_batch
from rampup.workloads.speech.vocoding import trained_vocoder

_ENGLISH = f" {ascii_lowercase}!\"'(),-.:;?"
_LEAST_SYMBOLS = 148  # NVIDIA's table has room for phonemes too.
_SECONDS, _SYMBOLS_A_SECOND = 6.6, 15  # LJSpeech's means
_MOST_CHARACTERS = 1000  # of a line to speak. A guess: attention over its frames then takes 150 MB.
_SETTLING = 0.1  # the share of a run over which the alignment is pushed to be hard, as in NVIDIA's


class _Voice(NamedTuple):
    build: Callable[[bool, int], nn.Module]  # given whether it is tiny, and the number of symbols
    recipe: Recipe
    about: str
    before_step: Callable[[Any, Moment], None] | None = None
    hears_pitch: bool = False
    unexportable: str | None = None


def _fast(shape: Shape, tiny: bool, symbols: int) -> nn.Module:
    small = shape._replace(layers=1, width=64, head_width=32, inner=128, predictor_width=32, dropout=0)
    return FastPitch(small if tiny else shape, symbols)


def _harden_the_alignment(model: Any, moment: Moment) -> None:
    model.binarisation_weight = min(1, moment.progress / _SETTLING)


def _tacotron(tiny: bool, symbols: int) -> nn.Module:
    require("torchaudio")
    from rampup.workloads.speech.tacotron import TINY, Tacotron

    return Tacotron(n_symbol=symbols, **TINY if tiny else {})


def _speaker(voice: _Voice) -> Callable[..., Workload]:
    def workload(
        data: Path | None = None,
        size: Size = "published",
        vocoder: Path | None = None,
        seconds: Positive | None = None,
        rows: Count | None = None,
        **reading: Any,
    ) -> Workload:
        require_known(reading, TableOptions, workload=workload)
        options, alphabet, tiny = options_of(TableOptions, reading), Alphabet(_ENGLISH), size == "tiny"
        recipe = (
            Recipe(lr=0.005, batch_size=8, epochs=30, clip_norm=1, warmup=0.05, decay="cosine")
            if tiny
            else voice.recipe
        )
        count = synthetic_rows(data, rows, size, recipe := recipe.replace(workers=WORKERS))
        if data and seconds:
            raise InputError("seconds is the length of the synthetic clips. Leave it out with --data.")
        if data:
            found = read_corpus(data, options)
            texts = {
                split: [each._replace(text=_plain(each.text)) for each in some]
                for split, some in found.utterances.items()
            }
            corpus = usable(Corpus(texts, found.remarks), _flaw_of, options.skip_bad_rows)
            alphabet = Alphabet.of((each.text for some in texts.values() for each in some), _ENGLISH)
            members = on_corpus(data, corpus, partial(_row, alphabet, voice.hears_pitch), recipe)
        else:
            members = _synthetic(seconds or (0.3 if tiny else _SECONDS), count, recipe)
        to_sound = cache(lambda device: trained_vocoder(vocoder, device) if vocoder else mels.by_griffin_lim)
        preprocessing = {
            "symbols": ["", *alphabet.characters],
            "text": "in lower case",
            "mel": mels.SETTINGS | mels.FORM,
        }
        return Workload(
            model=partial(voice.build, tiny, max(_LEAST_SYMBOLS, len(alphabet))),
            collate=padded_batch,
            loss=loss,
            metrics=lambda model, batch: {"mel_loss": model.losses(batch)["mel"]},
            before_step=voice.before_step,
            predict=partial(_spoken, to_sound),
            open_rows=lambda path: path and _lines_to_speak(alphabet, path, options.encoding),
            export_files=lambda: {"preprocessing.json": json.dumps(preprocessing, indent=2)},
            unexportable=voice.unexportable,
            eval_batch_size=16,
            **members,
        )

    workload.__doc__ = voice.about
    return workload


_FASTPITCH = Shape(layers=6, width=384, heads=1, head_width=64, inner=1536, predictor_width=256, dropout=0.1)
_FASTSPEECH = _FASTPITCH._replace(heads=2, head_width=192, has_pitch=False)
_DECAYING = Recipe(betas=(0.9, 0.98), eps=1e-9, weight_decay=1e-6, warmup=0.02, decay="cosine", epochs=1000)
# NVIDIA's rate of 0.1 is divided by the root of the step, and so peaks at this after 1,000 steps of warm-up.
_LAMB = _DECAYING.replace(optimizer="lamb", lr=0.0032, batch_size=256, micro_batch_size=16, clip_norm=1000)

fastpitch = _speaker(
    _Voice(
        partial(_fast, _FASTPITCH), _LAMB, "FastPitch, from text to speech.", _harden_the_alignment, hears_pitch=True
    )
)
fastspeech = _speaker(
    _Voice(
        partial(_fast, _FASTSPEECH),
        _DECAYING.replace(lr=0.001, batch_size=16, clip_norm=1),
        "FastSpeech, from text to speech.",
        _harden_the_alignment,
    )
)
tacotron2 = _speaker(
    _Voice(
        _tacotron,
        Recipe(lr=0.001, weight_decay=1e-6, batch_size=48, epochs=1500, clip_norm=1),
        "Tacotron 2, from text to speech.",
        unexportable="it makes one frame after another until it decides to stop, and such a loop cannot be traced",
    )
)


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def _flaw_of(utterance: Utterance) -> str | None:
    frames, needed = mels.frames_of(utterance.clip.samples_at(mels.RATE)), len(utterance.text)
    if not needed:
        return "has an empty transcript"
    return f"has {frames} frames, and its transcript needs {needed}" if needed > frames else None


def _row(alphabet: Alphabet, hears_pitch: bool, utterance: Utterance, training: bool) -> dict[str, Any]:
    samples = torch.from_numpy(utterance.clip.read(mels.RATE))
    row = {"symbols": alphabet.encode(utterance.text), "text": utterance.text, "name": utterance.clip.path.stem}
    return row | {"mel": mels.log_mel(samples)} | ({"pitch": mels.pitch_hz(samples)} if hears_pitch else {})


def _synthetic(seconds: float, count: int, recipe: Recipe) -> dict[str, Any]:
    frames = mels.frames_of(int(seconds * mels.RATE))
    symbols = torch.randint(1, len(_ENGLISH), (1 + int(seconds * _SYMBOLS_A_SECOND),))
    sound = {"mel": torch.randn(mels.MELS, frames) - 5, "pitch": 100 + 200 * torch.rand(frames)}
    row = {"symbols": symbols, "text": "", "name": "synthetic", **sound}
    return on_synthetic(f"text and mel frames of {seconds:g} s", Decoded(lambda _: row, range(count)), recipe)


def _lines_to_speak(alphabet: Alphabet, path: Path, encoding: str | None) -> list[dict[str, Any]]:
    rows = []
    for number, text in enumerate(map(_plain, read_rows(path, "text", encoding)), 1):
        if unknown := sorted(set(text) - set(alphabet.characters)):
            raise InputError(f"{path}, line {number}: the voice has never seen {unknown[0]!r}. Spell it out.")
        if len(text) > _MOST_CHARACTERS:
            raise InputError(f"{path}, line {number} has over {_MOST_CHARACTERS:,} characters. Put a sentence on each.")
        if text:
            rows.append({"symbols": alphabet.encode(text), "text": text, "name": f"line-{number}"})
    if not rows:
        raise InputError(f"{path} has no text to speak. Put a sentence on each line.")
    return rows


def loss(model: Any, batch: Batch) -> Tensor:
    return torch.stack(list(model.losses(batch).values())).sum(0)


def _spoken(to_sound: Callable[[Any], Callable[[Tensor], Tensor]], model: nn.Module, batch: Batch) -> dict[str, Any]:
    found, vocode = model(batch["symbols"]), to_sound(batch["symbols"].device)
    sounds = [
        vocode(mel[:, :frames]).cpu().numpy()
        for mel, frames in zip(found["mel"], found["frames"].tolist(), strict=True)
    ]
    files = [File(f"{name}.wav", as_wav(sound, mels.RATE)) for name, sound in zip(batch["name"], sounds, strict=True)]
    return {"text": batch["text"], "sound": files, "seconds": [len(sound) / mels.RATE for sound in sounds]}
