import pytest

from rampup.text import decoded


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["lr: 0.1\n", "# 90°\nlr: 0.1\n", "# °\nlr: 0.1\n", "€", "folder: /data/Jülich\n"])
def test_text_reads_as_it_was_written(text, encoding):
    assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize("padding", ["", " "])
def test_a_comment_in_another_legacy_encoding_spoils_only_itself(padding):
    content = f"# 学習率、{padding}\nlr: 0.1\n".encode("shift_jis")
    assert decoded(content).endswith("\nlr: 0.1\n")
