"""Seeded, synthetic images that a classifier can learn."""

import numpy as np

from rampup.readers.images.images import Images, in_memory


def synthetic_digits(train: int = 6000, test: int = 1000) -> dict[str, Images]:
    """Ten blocky patterns of 28 x 28 pixels, under enough noise that a model has something to learn."""
    rng = np.random.default_rng(0)
    patterns = np.kron(rng.random((10, 7, 7)) < 0.3, np.ones((4, 4)))
    splits = {}
    for split, count in {"train": train, "test": test}.items():
        labels = rng.integers(10, size=count)
        pixels = 60 * patterns[labels] + rng.normal(30, 90, (count, 28, 28))
        splits[split] = in_memory(pixels.clip(0, 255).astype(np.uint8), labels, "the synthetic images")
    return splits
