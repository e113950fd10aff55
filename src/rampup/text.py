"""Turning a small file's bytes into text."""


def decoded(content: bytes) -> str:
    """Reads what editors save: Unicode with a byte order mark, UTF-8, or failing that Windows-1252."""
    from bs4 import UnicodeDammit  # It tries them in order. A guess by statistics misreads a short file with one `°`.

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
