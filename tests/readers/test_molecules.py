import shutil

import pytest

from rampup import InputError
from rampup.readers.molecules import read_molecules
from rampup.readers.options import TableOptions

ATOMS = "O 0 0 0.1\nH 0 0.76 -4.7*^-1\n1 0 -0.76 -0.47 0.3\n"


def read(path, target=None):
    return read_molecules(path, target, TableOptions())


@pytest.mark.parametrize(
    ("comment", "table", "target"),
    [
        ("-76.4", None, None),
        ('Properties=species:S:1:pos:R:3 energy=-76.4 pbc="F F F"', None, None),
        ("gdb 3\t1 2 3 4 5 -76.4 7 8 9 10 11 12 13 14 15", None, "homo"),
        ("charge = 0", "set/water.xyz -76.4 -70\n", None),
        ("", "gap,name,u0\n1,water,-76.4\n", None),
        ("", "water 1 -76.4\n", "3"),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_the_target_is_found_in_the_comment_or_in_a_table(tmp_path, comment, table, target, packed):
    (folder := tmp_path / "set").mkdir()
    (folder / "water.xyz").write_text(f"3\n{comment}\n{ATOMS}")
    if packed:
        shutil.make_archive(folder, "gztar", tmp_path, "set")
        shutil.rmtree(folder)
    if table:
        (tmp_path / "values.txt").write_text(table)
    found = read(tmp_path, target)
    assert found.targets["train"].tolist() == [-76.4]
    assert found.by_split["train"][0].elements.tolist() == [8, 1, 1]
    assert found.by_split["train"][0].positions[1].tolist() == [0, 0.76, -0.47]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("1\n2.0\nXx 0 0 0\n", "line 8: 'Xx' is no element"),
        ("1\n2.0\nC 0 0\n", "line 8: 'C 0 0' is not an element with three coordinates"),
        ("2\n2.0\nC 0 0 0\n", "line 6: the file ends before"),
        ("1\nno value\nC 0 0 0\n", "line 6 has no energy"),
        ('1\nLattice="1 0 0" energy=1\nC 0 0 0\n', "line 7: it is periodic"),
    ],
)
def test_what_is_wrong_is_named_with_its_file_and_line(tmp_path, second, message):
    (tmp_path / "two.xyz").write_text(f"3\n1.0\n{ATOMS}{second}")
    with pytest.raises(InputError, match=f"two.xyz, {message}"):
        read(tmp_path)


def test_an_archives_name_says_its_split_and_joined_qm9_files_lose_nothing(tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / "a.xyz").write_text(f"3\ngdb 3\t{'1 ' * 15}\n{ATOMS}1.0 2.0\nO O\nInChI=1S\n" * 2)
    for split in ("train", "test"):
        shutil.make_archive(tmp_path / "packed" / split, "gztar", folder)
    assert {split: len(each) for split, each in read(tmp_path / "packed").by_split.items()} == {"train": 2, "test": 2}


def test_a_table_wins_over_a_bare_number(tmp_path):
    (tmp_path / "water.xyz").write_text(f"3\n1000\n{ATOMS}")
    (tmp_path / "energies.csv").write_text("name,energy\nwater,-76.4\n")
    assert read(tmp_path).targets["train"].tolist() == [-76.4]


def test_an_element_that_is_only_held_out_is_refused(tmp_path):
    from rampup.workloads.molecules import se3_transformer

    (tmp_path / "train.xyz").write_text(f"3\n-76\n{ATOMS}" * 30)
    (tmp_path / "test.xyz").write_text(f"3\n-399\n{ATOMS.replace('O', 'S')}")
    with pytest.raises(InputError, match=r"test\.xyz has S, an element that the model has never seen"):
        se3_transformer(tmp_path, "tiny")
