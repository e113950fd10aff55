"""The data sets that `rampup data fetch` knows."""

from typing import NamedTuple


class Download(NamedTuple):
    """One file. The checksum is of the file itself, or of the unpacked `content`, which survives repacking."""

    name: str
    md5: str | None
    content: str | None = None


class Published(NamedTuple):
    address: str  # of the folder that holds the downloads
    downloads: tuple[Download, ...]
    terms: str


def _movielens(name: str, md5: str | None, content: str | None = None) -> Published:
    return Published(
        "https://files.grouplens.org/datasets/movielens/",
        (Download(f"{name}.zip", md5, content),),
        "MovieLens is by GroupLens at the University of Minnesota, for research. Commercial use needs their "
        "permission, and publications must cite Harper and Konstan (2015). Its README has the full terms.",
    )


_IDX = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_MNIST = (
    "6bbc9ace898e44ae57da46a324031adb",
    "a25bea736e30d166cdddb491f175f624",
    "2646ac647ad5339dbf082846283269ea",
    "27ae3e4e09519cfbb04c329615203637",
)
_FASHION = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)

PUBLISHED = {
    "ml-100k": _movielens("ml-100k", "6e47046882bad158b0efbb84cd5cb987", "u.data"),
    "ml-1m": _movielens("ml-1m", "a89aa3591bc97d6d4e0c89459ff39362", "ratings.dat"),
    "ml-20m": _movielens("ml-20m", "cd245b17a1ae2cc31bb14903e1204af3"),
    "ml-latest-small": _movielens("ml-latest-small", None),  # GroupLens changes it from time to time.
    "mnist": Published(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        tuple(Download(f"{name}.gz", md5, name) for name, md5 in zip(_IDX, _MNIST, strict=True)),
        "MNIST is by Yann LeCun and Corinna Cortes, under CC BY-SA 3.0. This is the CVDF's mirror of it.",
    ),
    "fashion-mnist": Published(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        tuple(Download(f"{name}.gz", md5) for name, md5 in zip(_IDX, _FASHION, strict=True)),
        "Fashion-MNIST is by Zalando Research (Xiao, Rasul and Vollgraf 2017), under the MIT licence.",
    ),
}
