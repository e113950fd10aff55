import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampup import InputError
from rampup.readers.splits import with_held_out
from rampup.readers.texts import read_pairs, read_texts

ENGLISH, GERMAN = ["A café.", "", "Two\u2028lines"], ["Ein Café.", "Leer", "Zwei"]
PAIRS = {"train": ["A café.", "Two\u2028lines"]}, {"train": ["Ein Café.", "Zwei"]}, ("en", "de"), 1


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_parallel_files_pair_up_however_they_were_saved(tmp_path, encoding, newline):
    (tmp_path / "corpus.en").write_bytes(newline.join(ENGLISH).encode(encoding))
    (tmp_path / "corpus.de.gz").write_bytes(gzip.compress(newline.join([*GERMAN, "", ""]).encode()))
    (tmp_path / "README.txt").write_text("About")
    assert read_pairs(tmp_path, None, None)[:4] == read_pairs(tmp_path / "corpus.en", None, None)[:4] == PAIRS
    assert read_pairs(tmp_path, "de", None).sources == PAIRS[1]


def test_a_code_page_must_be_named(tmp_path):
    (tmp_path / "a.txt").write_text("Tee\nCafé\n", "cp1252")
    with pytest.raises(InputError, match="line 2 is not UTF-8"):
        read_texts(tmp_path, "text")
    assert read_texts(tmp_path, "text", "cp1252")[0] == {"train": ["Tee", "Café"]}


def test_each_file_is_read_once_or_counted_and_camel_case_names_a_split(tmp_path):
    for name in ("newsTrain.txt", "newsTest.txt", "more.md"):
        (tmp_path / name).write_text(name)
    texts, (remark,) = read_texts(tmp_path, "text")
    assert texts == {"train": ["newsTrain.txt"], "test": ["newsTest.txt"]}
    assert remark.startswith("1 other file(s) passed over")
    (tmp_path / "newsTest.txt.gz").write_bytes(gzip.compress(b"newsTest.txt"))
    with pytest.raises(InputError, match="packed copy"):
        read_texts(tmp_path, "text")


def test_only_a_newline_ends_a_line_and_the_last_may_be_empty(tmp_path):
    for name, text in {"a.en.txt": "x\ry\nz\n\n", "a.de.txt": "u\nv\rw\nt\n", "dataset_info.json": "{\n}"}.items():
        (tmp_path / name).write_bytes(text.encode())
    assert read_pairs(tmp_path, None, None)[:4] == ({"train": ["x\ry", "z"]}, {"train": ["u", "v\rw"]}, ("en", "de"), 1)


def test_json_lines_give_the_same(tmp_path):
    records = [{"translation": {"de": de, "en": en}} for en, de in zip(ENGLISH, GERMAN, strict=True)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(each, ensure_ascii=False) for each in records))
    assert read_pairs(tmp_path, None, None)[:4] == PAIRS
    assert read_texts(tmp_path, "en") == (PAIRS[0], [])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.en": "a\nb\nc", "train.de": "a\nb"}, r"train\.en has 3 lines and .*train\.de has 2"),
        ({"train.fr": "a", "train.de": "a"}, "are: de, fr. Say which two"),
        ({"train.en": "a", "train.de": "a", "val.en": "a"}, r"one .*val\.de"),
        (
            {"a.jsonl": '{"text": "a", "summary": "b"}\n{"text": "a"}'},
            r"a\.jsonl, line 2: there is no text in 'summary'",
        ),
        ({"a.jsonl": '{"text": "a", "summary": "b"}\n[1'}, r"a\.jsonl, line 2: this is not a JSON object"),
    ],
)
def test_a_fault_names_its_file(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_pairs(tmp_path, None, None)


@given(st.integers(3, 70_000), st.booleans())
def test_each_row_is_in_one_split(count, in_order):
    parts = with_held_out({"train": count}, "here", in_order)
    assert sorted(row for part in parts.values() for row in part.rows.tolist()) == list(range(count))
    assert len(parts["valid"].rows) == len(parts["test"].rows) == max(1, min(5000, count // 10))
