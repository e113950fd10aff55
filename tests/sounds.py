"""Synthetic sound: each letter of a transcript is a tone of its own. And manifests for real spoken digits."""

import json
import tarfile

import numpy as np
import soundfile


def spoken(text, rate=16_000, seconds_a_letter=0.08):
    hertz = np.repeat([120 + 20 * (ord(letter) % 32) for letter in text], int(rate * seconds_a_letter))
    return 0.3 * np.sin(2 * np.pi * np.cumsum(hertz) / rate)


def save_corpus(folder, texts=("ab", "ba c", "cab", "a bc", "bb a", "ca", "abc", "c a", "bac", "cc")):
    """Gives its manifest."""
    folder.mkdir(exist_ok=True)
    with (folder / "manifest.json").open("w") as manifest:
        for number, text in enumerate(texts):
            soundfile.write(folder / f"{number}.wav", spoken(text), 16_000)
            print(json.dumps({"audio_filepath": f"{number}.wav", "text": text}), file=manifest)
    return folder / "manifest.json"


def spoken_digits(real_data, folder):
    """Unpacks the Free Spoken Digit Dataset, whose takes 0 to 4 are its test, and gives the folder."""
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    with tarfile.open(real_data / "fsdd/recordings.tar.gz") as archive:
        archive.extractall(folder := folder / "digits", filter="data")
    for path in sorted(folder.glob("recordings/*.wav")):
        digit, _, take = path.stem.split("_")
        with (folder / ("test.json" if int(take) < 5 else "train.json")).open("a") as manifest:
            print(json.dumps({"audio_filepath": f"recordings/{path.name}", "text": words[int(digit)]}), file=manifest)
    return folder
