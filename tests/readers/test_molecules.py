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
