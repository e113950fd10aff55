"""Turning a small file's bytes into text."""

import codecs


def decoded(content: bytes) -> str:
    """Reads what editors save: UTF-16 with its byte order mark, UTF-8, or failing that Windows-1252.

    It does not guess by statistics, which take a short UTF-8 file with one `°` for Windows-1252.
    Raises `UnicodeError` for broken UTF-16.
    """
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    content = content.removeprefix(codecs.BOM_UTF8)
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")  # A comment in another encoding spoils only itself.
