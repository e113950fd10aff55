"""The sizes past which every reader refuses a file. docs/data.md states them."""

from rampup.errors import InputError
from rampup.loader.parquet.files import MAX_COLUMNS

LINE_BYTES = 2**24  # A whole book on one line of JSON takes a quarter of this.
UNPACKED_RATIO = 200  # Tables and images pack 3 to 30 times, and a file of one repeated byte about 1,000 times.
UNPACKED_FREELY_BYTES = 2**28  # Up to this size any ratio is allowed.
IN_MEMORY_BYTES = 2**31  # of a file that is read whole, such as text, annotations or IDX
LINES = 2**25  # of such a file of text. Each takes about 90 bytes besides its characters.
IMAGE_SET_BYTES = 2**33  # of a split's images, where they are held in memory. A guess.
COLUMNS = MAX_COLUMNS
PIXELS = 2**28  # of one image or volume. A phone's largest photo has 200 million.


def require_usual_ratio(where: object, unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > max(UNPACKED_FREELY_BYTES, UNPACKED_RATIO * packed_bytes):
        raise InputError(
            f"{where} unpacks to over {UNPACKED_RATIO} times its size, the limit. If that is as it should be, save it "
            "without compression."
        )
