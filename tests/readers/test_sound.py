import json

import numpy as np
import pytest
import soundfile
from sounds import save_corpus, spoken

from rampup import InputError
from rampup.readers.options import TableOptions
from rampup.readers.sound.corpora import read_clips, read_corpus
from rampup.readers.sound.files import clip_of

TEXT = 'He said "no, 5.0'


def texts(path):
    return {
        split: [(each.clip.path.name, each.text) for each in some]
        for split, some in read_corpus(path, TableOptions()).utterances.items()
    }


@pytest.mark.parametrize(
    ("rate", "channels", "name"), [(8000, 1, "a.flac"), (44_100, 2, "a.wav"), (48_000, 6, "a.aiff")]
)
def test_any_rate_and_channel_count_gives_the_same_sound(tmp_path, rate, channels, name):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / name, np.column_stack([tone(rate)] * channels), rate)
    clip = clip_of(tmp_path / name)
    assert clip.samples_at(16_000) == 16_000
    np.testing.assert_allclose(clip.read(16_000)[100:-100], tone(16_000)[100:-100], atol=2e-3)


@pytest.mark.parametrize("name", ["cut.wav", "cut.flac", "noise.wav"])
def test_a_broken_sound_file_is_named(tmp_path, name):
    soundfile.write(path := tmp_path / name, spoken("a long one"), 16_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] if "cut" in name else b"no sound")
    with pytest.raises(InputError, match=f"{name} cannot be read as sound"):
        clip_of(path).read(16_000)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", f"a|raw|{TEXT}\n"),
        ("list.txt", f"wavs/a.wav|{TEXT}|3\n"),
        ("all.tsv", f"client_id\tpath\tsentence\nx\ta.wav\t{TEXT}\n"),
        ("all.csv", 'file_name,transcription\nwavs\\a.wav,"He said ""no, 5.0"\n'),
        ("all.jsonl", json.dumps({"audio_filepath": "wavs/a.wav", "duration": 0.2, "text": TEXT})),
        ("all.json", json.dumps([{"files": [{"fname": "wavs/a.wav"}], "transcript": TEXT}])),
        ("wavs/1-2.trans.txt", f"a {TEXT}\n"),
        ("wavs/a.lab", TEXT),
    ],
)
def test_each_kind_of_list_gives_the_same_transcript(tmp_path, name, content):
    (tmp_path / "wavs").mkdir()
    soundfile.write(tmp_path / "wavs/a.wav", spoken("abc"), 16_000)
    (tmp_path / name).write_text(content)
    assert texts(tmp_path) == {"train": [("a.wav", TEXT)]}


def test_an_offset_picks_a_stretch_and_other_sounds_are_counted(tmp_path):
    save_corpus(tmp_path).write_text(
        json.dumps({"audio_filepath": "1.wav", "offset": 0.1, "duration": 0.2, "text": "a"})
    )
    corpus = read_corpus(tmp_path, TableOptions())
    assert corpus.utterances["train"][0].clip[1:] == (1600, 3200, 16_000)
    assert corpus.remarks[0].startswith("9 other file(s) passed over")


def test_a_missing_sound_and_one_in_two_splits_are_named(tmp_path):
    manifest = save_corpus(tmp_path).rename(tmp_path / "train.json")
    (tmp_path / "dev.json").write_text(manifest.read_text())
    with pytest.raises(InputError, match=r"0\.wav is listed for training and for valid"):
        texts(tmp_path)
    (tmp_path / "3.wav").unlink()
    with pytest.raises(InputError, match=r"dev\.json lists the sound '3\.wav'"):
        texts(tmp_path)


def test_manifests_keep_their_splits_without_texts_and_a_speaker_is_no_transcript(tmp_path):
    for name, split in {"a": "train", "b": "test"}.items():
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(800), 8000)
        (tmp_path / f"{split}.json").write_text(json.dumps({"audio_filepath": f"{name}.wav"}))
    found = read_clips(tmp_path, TableOptions()).utterances
    assert {split: [each.clip.path.stem for each in some] for split, some in found.items()} == {
        "train": ["a"],
        "test": ["b"],
    }
    (tmp_path / "list.txt").write_text("a.wav|Call Stella.|p220\nb.wav|No.|p221\n")
    assert texts(tmp_path / "list.txt") == {"train": [("a.wav", "Call Stella."), ("b.wav", "No.")]}
    (tmp_path / "odd.json").write_text('{"audio_filepath": "a.wav", "text": "a", "offset": NaN}')
    with pytest.raises(InputError, match=r"odd\.json"):
        texts(tmp_path / "odd.json")
