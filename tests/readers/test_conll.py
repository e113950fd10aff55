import pytest

from rampup import InputError
from rampup.readers.conll import read_conll, spans_of


@pytest.mark.parametrize("tags", ["B-A I-A B-A O B-Z", "I-A I-A B-A O I-Z", "B-A E-A S-A O S-Z", "B-A L-A U-A O U-Z"])
def test_every_scheme_gives_the_same_spans(tags):
    assert spans_of(tags.split()) == [("A", 0, 2), ("A", 2, 3), ("Z", 4, 5)]


def test_conll_2003s_files_are_its_splits(tmp_path):
    for name in ("eng.train", "eng.testa", "eng.testb"):
        (tmp_path / name).write_text("-DOCSTART- -X- O O\n\n# a comment\nEU NNP I-NP I-ORG\n# # O O\n\n\nNew York\tB\n")
    sentences, _ = read_conll(tmp_path, None)
    wanted = [(["EU", "#"], [("ORG", 0, 1)]), (["New York"], [("", 0, 1)])]
    assert sentences == dict.fromkeys(("train", "valid", "test"), wanted)


def test_a_line_without_a_tag_is_named(tmp_path):
    (tmp_path / "a.conll").write_text("EU B-ORG\nrejects\n")
    with pytest.raises(InputError, match=r"a\.conll, line 2: 'rejects' is not a word and then a tag"):
        read_conll(tmp_path, None)


def test_neither_a_words_number_nor_a_comment_is_a_word(tmp_path):
    (tmp_path / "a.conll").write_text("# text = So do I\n1\tSo\tO\n2\t7\tO\n")
    assert read_conll(tmp_path, None)[0] == {"train": [(["So", "7"], [])]}
