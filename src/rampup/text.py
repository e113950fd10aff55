"""Turning a small file's bytes into text."""

from charset_normalizer import from_bytes

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # what editors and spreadsheets save


def decoded(content: bytes) -> str:
    """Raises `UnicodeError` for bytes that are text in none of the usual encodings."""
    match = from_bytes(content, cp_isolation=_ENCODINGS, threshold=float("inf"), preemptive_behaviour=False).best()
    if match is None:
        raise UnicodeError("it is not text")
    return str(match)
