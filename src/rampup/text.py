"""Turning a small file's bytes into text."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE


def decoded(content: bytes) -> str:
    """Reads what editors save: Unicode with a byte order mark, UTF-8, or failing that Windows-1252."""
    from bs4 import UnicodeDammit  # It tries them in order. A guess by statistics misreads a short file with one `°`.

    if content in (b"", BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE):  # Of an empty file it would log a warning.
        return ""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
