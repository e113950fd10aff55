"""One small set of synthetic images, stored in each form."""

import gzip
import io
import struct

import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

LABELS = np.arange(102) * 3 // 102
PIXELS = (np.random.default_rng(0).integers(60, size=(102, 12, 10)) + 80 * LABELS[:, None, None]).astype(np.uint8)
SPLITS = {"train": slice(None), "test": slice(40, 90, 7)}
TURNS = {  # By EXIF's orientation, from the upright pixels to the stored ones
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def save_turned(upright, path, turn):
    """Saves the pixels that a viewer shows as `upright`, given the EXIF tag `turn`."""
    (exif := Image.Exif())[274] = turn
    Image.fromarray(TURNS[turn](upright)).save(path, exif=exif)


def save_idx(root):
    for name, rows in zip(("train", "t10k"), SPLITS.values(), strict=True):
        for kind, array in {"images-idx3": PIXELS[rows], "labels-idx1": LABELS[rows].astype(np.uint8)}.items():
            content = struct.pack(f">3xB{array.ndim}I", array.ndim, *array.shape).replace(b"\0\0\0", b"\0\0\x08", 1)
            (root / f"{name}-{kind}-ubyte.gz").write_bytes(gzip.compress(content + array.tobytes()))


def save_npz(root):
    arrays = {
        f"{name}_{split}": array[rows]
        for split, rows in SPLITS.items()
        for name, array in {"x": PIXELS, "y": LABELS}.items()
    }
    np.savez(root / "mnist.npz", **arrays)


def save_folders(root):
    for split, rows in SPLITS.items():
        for row in range(102)[rows]:
            (folder := root / split / "abc"[LABELS[row]]).mkdir(parents=True, exist_ok=True)
            (folder / f"{row:03}.PNG").write_bytes(png(PIXELS[row]))
            (folder / ".DS_Store").touch()


def save_parquet(root):
    (root / "data").mkdir()
    for split, rows in SPLITS.items():
        table = pa.table(
            {"image": [{"bytes": png(each), "path": None} for each in PIXELS[rows]], "label": LABELS[rows]}
        )
        pq.write_table(table, root / "data" / f"{split}-00000-of-00001.parquet")


def save_lmdb(root):
    def field(number, content):
        size = len(content)
        return bytes([number << 3 | 2, *([size] if size < 128 else [size & 127 | 128, size >> 7])]) + content

    for split, rows in SPLITS.items():
        with lmdb.open(str(root / f"{split}ing")) as database, database.begin(write=True) as writing:
            for row in range(102)[rows]:
                image, label = b"\x10\x04" + field(6, png(PIXELS[row])), b"\x10\x02" + field(4, bytes([LABELS[row]]))
                writing.put(f"{row:08}".encode(), field(1, image) + field(1, label))
