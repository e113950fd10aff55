import pytest

from rampup.text import UNDECODED, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["", "lr: 0.1\n", "# 90°\nlr: 0.1\n", "folder: /data/Jülich\n"])
def test_unicode_reads_as_it_was_written(tmp_path, text, encoding):
    (tmp_path / "a").write_text(text, encoding)
    assert read_text(tmp_path / "a") == text


def test_a_comment_in_a_code_page_spoils_only_itself(tmp_path):
    (tmp_path / "a").write_text("# 90°\nlr: 0.1\n", "cp1252")
    assert read_text(tmp_path / "a") == f"# 90{UNDECODED}\nlr: 0.1\n"
